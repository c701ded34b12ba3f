"""The record that holds a quantised tensor, in any format."""

import inspect
import json
from dataclasses import KW_ONLY, dataclass
from typing import Any, final

import torch
from torch import Tensor

from fused_vendor.core import checks, torch_private
from fused_vendor.core.formats import FORMATS, Format

DEFAULT_FORMAT = "fp8"


@final
@dataclass(frozen=True, eq=False)
class Quantized:
    """The values `(codes - zeros) * scale`, of shape [..., N, K]. `format` says how `data` holds the codes.

    `scale` is [] or [...] for the scheme "tensor", [..., N, 1] for "row", [..., N, groups] for "group" and
    [..., ⌈N/128⌉, groups] for "block". `dtype` is what the values count as: an op's result takes it from x.
    """

    data: Tensor
    scale: Tensor
    dtype: torch.dtype = torch.bfloat16
    _: KW_ONLY
    format: str = DEFAULT_FORMAT
    zeros: Tensor | None = None  # shaped as the scale is
    order: Tensor | None = None  # [..., K]: for each column of the codes, which of the values' it is

    def __post_init__(self) -> None:
        checks.check_choice("format", self.format, (*FORMATS,))
        FORMATS[self.format].check(None, self.data, self.scale, self.zeros, self.order)
        check_value_dtype(self.dtype)

    def __getstate__(self) -> dict[str, Any]:
        layout = FORMATS[self.format].layout
        return vars(self) if layout is None else vars(self) | {"layout": layout}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_saved(state.get("format", DEFAULT_FORMAT), state.get("layout"))
        vars(self).update({name: value for name, value in state.items() if name != "layout"})

    @property
    def shape(self) -> torch.Size:
        return FORMATS[self.format].shape_of(self.data)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def scheme(self) -> str:
        return FORMATS[self.format].scheme_of(self.data, self.scale)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as an ordinary tensor, of `dtype` or else the record's own."""
        dtype = self.dtype if dtype is None else dtype
        wide = torch.promote_types(dtype, torch.float32)
        return FORMATS[self.format].dequantize(wide, *parts_of(self)).to(dtype)


def _check_saved(format: str, layout: int | None) -> None:
    checks.check_choice("a saved weight's format", format, (*FORMATS,))
    FORMATS[format].check_layout(layout)


def parts_of(record: Quantized) -> list[Any]:
    """As a format's methods take them. Only the zero points before an order can be None."""
    if record.order is not None:
        return [record.data, record.scale, record.zeros, record.order]
    return [record.data, record.scale] if record.zeros is None else [record.data, record.scale, record.zeros]


def quantize(
    tensor: Tensor, scheme: str, *, format: str = DEFAULT_FORMAT, group_size: Any = None, **options: Any
) -> Quantized:
    """`tensor` rounded to a format. An infinity counts as the dtype's largest number."""
    checks.check_tensor("tensor", tensor, checks.DTYPES)
    checks.check_choice("format", format, (*FORMATS,))
    chosen = FORMATS[format]
    checks.check_choice("scheme", scheme, chosen.schemes)
    group_size = chosen.group_sizes[0] if group_size is None else group_size
    if type(group_size) is not int or group_size not in chosen.group_sizes:
        raise ValueError(f"group_size must be one of {chosen.group_sizes} for {format}, got {group_size!r}")
    if tensor.dim() == 0:
        raise ValueError("tensor must have at least one dimension, got a scalar")
    chosen.check_columns("tensor", tensor.shape[-1])
    if options and (unknown := options.keys() - (known := _options_of(chosen))):
        raise TypeError(f"{format} takes the options {['group_size', *known]}, got {min(unknown)!r}")
    most = torch.finfo(tensor.dtype).max
    parts = chosen.quantize(tensor.detach().clamp(-most, most), scheme, group_size, **options)
    return Quantized(parts[0], parts[1], tensor.dtype, format=format, zeros=parts[2] if parts[2:] else None)


def _options_of(format: Format) -> list[str]:
    return [*inspect.signature(format.quantize).parameters][3:]


def check_value_dtype(dtype: Any) -> None:
    if dtype not in checks.DTYPES:
        raise TypeError(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, got {dtype!r}")


def unchecked(
    data: Any,
    scale: Any,
    dtype: torch.dtype,
    format: str = DEFAULT_FORMAT,
    zeros: Any = None,
    order: Any = None,
) -> Quantized:
    """Also for tracers, which put other things than tensors in a record, such as marks of dynamic sizes."""
    record = object.__new__(Quantized)
    object.__setattr__(record, "data", data)
    object.__setattr__(record, "scale", scale)
    object.__setattr__(record, "dtype", dtype)
    if format != DEFAULT_FORMAT:  # or else the class's own values serve, which saves time on every call
        object.__setattr__(record, "format", format)
        object.__setattr__(record, "zeros", zeros)
        object.__setattr__(record, "order", order)
    return record


def _fields(record: Quantized) -> list[str]:
    return ["data", "scale", *[name for name in ("zeros", "order") if getattr(record, name) is not None]]


def _label(record: Quantized) -> str:
    """What an exported program stores of a record beside its tensors, such as "float16 int4 1 zeros"."""
    dtype, format = checks.dtype_name(record.dtype), record.format
    if format == DEFAULT_FORMAT:
        return dtype
    return " ".join([dtype, format, str(FORMATS[format].layout or 0), *_fields(record)[2:]])


def _from_parts(parts: Any, label: str) -> Quantized:
    (data, scale, *others), (dtype, *words) = parts, label.split()
    given = dict(zip(words[2:], others, strict=True))
    return unchecked(data, scale, getattr(torch, dtype), *words[:1], **given)


def _read_label(stored: str) -> str:
    _, *words = (label := json.loads(stored)).split()
    if words:
        _check_saved(words[0], int(words[1]) or None)
    return label


# These let a record be an input or a result of an exported program, and let torch.load open one.
torch_private.register_pytree_node(
    Quantized,
    lambda each: ([getattr(each, name) for name in _fields(each)], _label(each)),
    _from_parts,
    serialized_type_name="fused_vendor.Quantized",
    to_dumpable_context=json.dumps,
    from_dumpable_context=_read_label,
    flatten_with_keys_fn=lambda each: (
        [(torch_private.GetAttrKey(name), getattr(each, name)) for name in _fields(each)],
        _label(each),
    ),
)
Quantized.__module__ = "fused_vendor"  # so that a pickle holds the public name
torch.serialization.add_safe_globals([Quantized])
