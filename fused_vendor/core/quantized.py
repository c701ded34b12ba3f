"""FP8 tensors: the record that holds one, and the one rule by which values become FP8.

A scheme says which values share a scale, and the scale's shape says which scheme it is. Where two schemes
give the same shape, as "row" and "group" do for a K up to 128, they also mean the same values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_vendor.core import checks, torch_private

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# The values of one group, and the rows and the columns of one block.
SPAN = 128
SCHEMES = ("tensor", "row", "group", "block")
# That of a row of zeros. It is float32's smallest normal number, so its reciprocal is finite.
LEAST_SCALE = 2.0**-126


@final
@dataclass(frozen=True, eq=False)
class Quantized:
    """The values `data * scale`, where `data` is float8_e4m3fn of shape [..., N, K].

    `scale` is [] or [...] for the scheme "tensor", [..., N, 1] for "row", [..., N, ⌈K/128⌉] for "group" and
    [..., ⌈N/128⌉, ⌈K/128⌉] for "block". `dtype` is what the values count as: an op's result takes it from x.
    """

    data: Tensor
    scale: Tensor
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        check_quantized("data", self.data, "scale", self.scale)
        check_value_dtype(self.dtype)

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def scheme(self) -> str:
        return scheme_of(self.data.shape, self.scale.shape)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as an ordinary tensor, of `dtype` or else the record's own."""
        dtype = self.dtype if dtype is None else dtype
        return dequantized(self.data, self.scale, torch.promote_types(dtype, torch.float32)).to(dtype)


def quantize(tensor: Tensor, scheme: str) -> Quantized:
    """`tensor` in FP8, with float32 scales that take the largest magnitude under each of them to 448.

    An infinity counts as the dtype's largest number. NaN stays NaN, and leaves its neighbours alone.
    """
    checks.check_tensor("tensor", tensor, checks.DTYPES)
    checks.check_choice("scheme", scheme, SCHEMES)
    if tensor.dim() == 0:
        raise ValueError("tensor must have at least one dimension, got a scalar")
    most = torch.finfo(tensor.dtype).max
    return quantize_input(tensor.detach().clamp(-most, most), scheme)


def quantize_input(tensor: Tensor, scheme: str) -> Quantized:
    """How the ops round x. An infinity makes its scale infinite and itself NaN, so no overflow is hidden."""
    values = tensor.detach().float()
    largest = _largest(values.abs().nan_to_num(0.0, torch.inf), scheme)
    # Products and no quotients: torch divides by a number in one way on a CPU, and in another on a GPU.
    scale = (largest * (1 / FP8_MAX)).clamp(min=LEAST_SCALE)
    scaled = values * spread(scale.reciprocal(), tensor.shape)
    # The tensor cores read FP8 only along K, so the data is stored so, however `tensor` was.
    return Quantized(scaled.clamp(-FP8_MAX, FP8_MAX).contiguous().to(FP8), scale.contiguous(), tensor.dtype)


def spans(size: int) -> int:
    return (size + SPAN - 1) // SPAN


def scale_shape(shape: Sequence[int], scheme: str) -> tuple[int, ...]:
    """As `quantize` makes it. A vector counts as one row, whose block is its group."""
    if scheme == "tensor":
        return (*shape[:-2],)
    if scheme == "block" and len(shape) > 1:
        return (*shape[:-2], spans(shape[-2]), spans(shape[-1]))
    return (*shape[:-1], 1 if scheme == "row" else spans(shape[-1]))


def _scale_shapes(shape: Sequence[int], scheme: str) -> list[tuple[int, ...]]:
    """All that are taken."""
    usual = scale_shape(shape, scheme)
    if scheme != "tensor" or len(shape) == 1:
        return [usual]
    return [usual, (*usual, 1, 1), ()] if usual else [usual, (1, 1)]


def scheme_of(shape: Sequence[int], of_scale: Sequence[int], name: str = "scale") -> str:
    """The first scheme that gives data of this shape a scale of that one."""
    for scheme in SCHEMES:
        for each in _scale_shapes(shape, scheme):
            if len(each) == len(of_scale) and each == (*of_scale,):
                return scheme
    raise ValueError(f"{name} must have {_shapes_in_words(shape)}, got {list(of_scale)}")


def _shapes_in_words(shape: Sequence[int]) -> str:
    choices = [
        f"{' or '.join([str(list(each)) for each in _scale_shapes(shape, scheme)])} ({scheme})"
        for scheme in SCHEMES
    ]
    return f"shape {', '.join(choices[:-1])} or {choices[-1]} for data of shape {list(shape)}"


def check_quantized(name: str, data: Any, scale_name: str, scale: Any) -> None:
    checks.check_tensor(name, data, (FP8,))
    if data.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")
    try:
        checks.check_tensor(scale_name, scale, checks.DTYPES)
        if scale.device != data.device:
            raise ValueError(f"{scale_name} must be on {data.device}, as {name} is, got {scale.device}")
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error}. It takes {_shapes_in_words(data.shape)}") from None
    scheme_of(data.shape, scale.shape, scale_name)


def check_value_dtype(dtype: Any) -> None:
    if dtype not in checks.DTYPES:
        raise TypeError(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, got {dtype!r}")


def dequantized(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`data` gets no gradient, since FP8 could not hold one."""
    return data.detach().to(dtype) * spread(scale.to(dtype), data.shape)


def spread(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """The scale in a form that broadcasts to data of this shape."""
    scale = along_rows(scale, shape)
    return scale if scale.dim() == 0 else _repeated(scale, -1, shape[-1])


def along_rows(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """The scale in a form whose leading dimensions broadcast to the data's. Only a block's is copied."""
    if scale.dim() < len(shape):
        return scale[..., None, None] if scale.dim() else scale
    return _repeated(scale, -2, shape[-2]) if len(shape) > 1 else scale


def _repeated(scale: Tensor, dim: int, size: int) -> Tensor:
    if scale.shape[dim] == size or scale.shape[dim] == 1:
        return scale
    return scale.index_select(dim, torch.arange(size, device=scale.device) // SPAN)


def _largest(magnitudes: Tensor, scheme: str) -> Tensor:
    if magnitudes.numel() == 0:
        return magnitudes.new_zeros(scale_shape(magnitudes.shape, scheme))
    if scheme == "tensor":
        return magnitudes.amax((-2, -1) if magnitudes.dim() > 1 else -1)
    if scheme == "row":
        return magnitudes.amax(-1, keepdim=True)
    groups = _largest_of_spans(magnitudes)
    return _largest_of_spans(groups.mT).mT if scheme == "block" and groups.dim() > 1 else groups


def _largest_of_spans(magnitudes: Tensor) -> Tensor:
    count = spans(magnitudes.shape[-1])
    return F.pad(magnitudes, (0, count * SPAN - magnitudes.shape[-1])).unflatten(-1, (count, SPAN)).amax(-1)


def unchecked(data: Any, scale: Any, dtype: torch.dtype) -> Quantized:
    """Also for tracers, which put other things than tensors in a record, such as marks of dynamic sizes."""
    record = object.__new__(Quantized)
    object.__setattr__(record, "data", data)
    object.__setattr__(record, "scale", scale)
    object.__setattr__(record, "dtype", dtype)
    return record


def _from_fields(data: Any, scale: Any, *, dtype_name: str) -> Quantized:
    return unchecked(data, scale, getattr(torch, dtype_name))


# These let a record be an input or a result of an exported program, and let torch.load open one.
torch_private.register_pytree_node(
    Quantized,
    lambda each: ([each.data, each.scale], checks.dtype_name(each.dtype)),
    lambda fields, dtype_name: _from_fields(*fields, dtype_name=dtype_name),
    serialized_type_name="fused_vendor.Quantized",
    flatten_with_keys_fn=lambda each: (
        [(torch_private.GetAttrKey(name), getattr(each, name)) for name in ("data", "scale")],
        checks.dtype_name(each.dtype),
    ),
)
Quantized.__module__ = "fused_vendor"  # so that a pickle holds the public name
torch.serialization.add_safe_globals([Quantized])
