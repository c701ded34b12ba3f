"""Attention's q, k and v projections, with the norm of each head, the rotary embedding and the KV cache.

Only `optimize` and the compile back end call these ops, so their names and arguments may change.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_vendor.backends.decoders import DECODERS
from fused_vendor.backends.native.qkv import NativeQkv
from fused_vendor.core import checks
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import FamiliesByRows, Member, Signatures
from fused_vendor.core.formats import FORMATS, Format
from fused_vendor.core.layouts import Output, Strided, layout_of
from fused_vendor.core.op import MakeTensor, Op, Options, Rewrite, Sample, Tensors
from fused_vendor.core.problems.qkv import QkvProblem
from fused_vendor.core.quantized import DEFAULT_FORMAT, quantize
from fused_vendor.core.traits import CopiesOperands, DeclaresResults
from fused_vendor.ops.common import PrivateOp, dense_copies, widened
from fused_vendor.ops.linear import LINEAR
from fused_vendor.ops.norm import RMS_NORM
from fused_vendor.ops.rotary import turned

SECTIONS = ("q", "k", "v")
CACHE = ("k_cache", "v_cache", "position")


class Arguments(NamedTuple):
    """x is [batch, token, K] wherever there are tables or caches."""

    x: Any
    q_weight: Any
    k_weight: Any
    v_weight: Any
    q_bias: Any = None
    k_bias: Any = None
    v_bias: Any = None
    q_norm: Any = None  # the weights of an RMSNorm over each head
    k_norm: Any = None
    cos: Any = None  # these broadcast to [batch, token, head size]
    sin: Any = None
    x_scale: Any = None  # these are for quantised weights
    q_scale: Any = None
    k_scale: Any = None
    v_scale: Any = None
    k_cache: Any = None  # [batch, head, slot, head size]
    v_cache: Any = None
    position: Any = None  # each token's slot, or with no dimensions, the first token's
    q_zeros: Any = None
    k_zeros: Any = None
    v_zeros: Any = None
    q_order: Any = None
    k_order: Any = None
    v_order: Any = None

    def with_parts(self, format: Format, parts: Sequence[Sequence[Any]]) -> "Arguments":
        """From those of each of the three weights."""
        flat = [part for each in parts for part in each]
        return self._replace(**dict(zip(format.part_names(*SECTIONS), flat, strict=True)))


class QkvLinear(PrivateOp[QkvProblem], CopiesOperands, DeclaresResults, FamiliesByRows):
    """Its results are q, k and v, each shaped as a linear layer's. With no steps, the head size is 0.

    One instance takes plain weights and those of the default format. Each other format has its own.
    """

    name = "_qkv_linear"
    tensor_names: tuple[str, ...] = Arguments._fields[: Arguments._fields.index("k_cache")]
    option_schema = ("int head_size", "float eps", "bool interleaved", "ScalarType? dtype")
    outputs = 3
    implementations: Sequence[Any] = (NativeQkv(),)
    result_shape = LINEAR.result_shape

    def __init__(self, format: Format | None = None) -> None:
        self.format = format
        if format is None:
            self.in_format = {
                name: self if name == DEFAULT_FORMAT else type(self)(each) for name, each in FORMATS.items()
            }
        else:
            self.name = f"_{format.name}{self.name}"
            self.implementations = DECODERS.get(f"_{format.name}_qkv_linear", ())
            self.tensor_names = (
                *self.tensor_names[: self.tensor_names.index("x_scale")],
                *format.part_names(*SECTIONS),
            )
        self.tensor_names += CACHE * bool(self.overwrites)
        by_row = ("x", "cos", "sin", "x_scale")
        self.row_tensors = (*[at for at, name in enumerate(self.tensor_names) if name in by_row],)
        super().__init__()

    def of(self, format: Format | None) -> Any:
        return self.in_format[format.name] if format else self

    def named(self, arguments: Sequence[Any]) -> Arguments:
        return Arguments(**dict(zip(self.tensor_names, arguments, strict=False)))

    def tensors(self, given: Arguments) -> Tensors:
        return (*[getattr(given, name) for name in self.tensor_names],)

    def products(self, given: Arguments, dtype: Any) -> Iterator[tuple[Op[Any], Tensors, Options]]:
        for section, weight, bias in zip(SECTIONS, given[1:4], given[4:7], strict=True):
            tensors = given.x, weight, bias, None, None
            if self.format:
                parts = [getattr(given, name) for name in self.format.part_names(section)]
                yield LINEAR.of(self.format), (*tensors, *parts), (None,)
            elif (scale := getattr(given, f"{section}_scale")) is None:
                yield LINEAR, tensors, (None,)
            else:
                yield LINEAR.in_format[DEFAULT_FORMAT], (*tensors, given.x_scale, scale), (None, dtype)

    def check(self, *arguments: Any) -> None:
        given, (head_size, eps, _, dtype) = self.named(arguments), arguments[-4:]
        for op, tensors, options in self.products(given, dtype):
            op.check(*tensors, *options)
        if dtype is not None and given.x_scale is None:
            raise ValueError(f"dtype must be None unless x has a scale, got {dtype}")
        checks.check_number("eps", eps, least=0)
        shape, dtypes = (*given.x.shape[:-1], head_size), (dtype or given.x.dtype, torch.float32)
        for first, second in (("q_norm", "k_norm"), ("cos", "sin")):
            pair = getattr(given, first), getattr(given, second)
            if pair[0] is None and pair[1] is None:
                continue
            checks.check_tensor(first, pair[0], dtypes)
            checks.check_tensor(second, pair[1], (pair[0].dtype,))
            for name, each in zip((first, second), pair, strict=True):
                checks.check_broadcast(
                    name, each, given.x, shape if first == "cos" else shape[-1:], each.dtype
                )
            if head_size < 2 or head_size % 2 or any(each.shape[0] % head_size for each in given[1:3]):
                raise ValueError(f"head_size must be even, and divide the weights' rows, got {head_size}")

    def reference(self, *arguments: Any) -> Any:
        given, (head_size, eps, interleaved, dtype) = self.named(arguments), arguments[-4:]
        q, k, v = [op.reference(*tensors, *options) for op, tensors, options in self.products(given, dtype)]

        def by_head(rows: Tensor, norm_weight: Tensor | None) -> Tensor:
            if norm_weight is None and given.cos is None:
                return rows
            heads = widened(rows).unflatten(-1, (-1, head_size))
            if norm_weight is not None:
                heads = RMS_NORM.reference(heads, norm_weight, eps)
            if given.cos is not None:
                cos, sin = [torch.atleast_1d(each).unsqueeze(-2) for each in (given.cos, given.sin)]
                heads = turned(heads, cos, sin, interleaved)
            return heads.flatten(-2).to(rows.dtype).contiguous()

        return by_head(q, given.q_norm), by_head(k, given.k_norm), v

    def results(self, x: Tensor, *others: Any) -> Sequence[Output]:
        return [Output(self.result_shape(x, each), others[-1] or x.dtype) for each in others[: self.outputs]]

    def rewrites(self, tensors: Tensors, options: Options) -> dict[int, Rewrite]:
        x, (_, cos, sin, *_) = tensors[0], self.row_tensors
        return dense_copies(
            tensors, {0: (x.shape, 1), **dict.fromkeys((cos, sin), ((*x.shape[:-1], options[0]), 2))}
        )

    def describe(self, device: DeviceFacts, tensors: Tensors, options: Options) -> QkvProblem:
        given, (head_size, eps, interleaved, dtype) = self.named(tensors), options
        products = [op.describe(device, *call) for op, *call in self.products(given, dtype)]
        shape = (*given.x.shape[:-1], head_size)
        return QkvProblem(
            device,
            products[0].dtype,
            tuple(products),
            head_size,
            eps,
            interleaved,
            tuple(
                layout_of(each, (2, head_size)) for each in (given.q_norm, given.k_norm) if each is not None
            ),
            tuple(layout_of(each, shape) for each in (given.cos, given.sin) if each is not None),
            tuple(Strided.of(each) for each in (given.k_cache, given.v_cache) if each is not None),
            None if given.position is None else Strided.of(given.position),
        )

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        k = LINEAR.of(self.format).depth(136)

        def sample(name: str, widths: Sequence[int], *options: Any, **others: Tensor) -> Sample:
            x, weights, parts = make(3, 70, k), [make(width, k, scale=0.1) for width in widths], {}
            if self.format:
                records = [quantize(each, "group", format=self.format.name) for each in weights]
                weights = [each.data for each in records]
                parts = {
                    f"{section}_scale": each.scale for section, each in zip(SECTIONS, records, strict=True)
                }
            return Sample(
                name, (*self.tensors(Arguments(x, *weights)._replace(**others, **parts)), *options, None)
            )

        yield sample("plain", (200, 72, 136), 0, 0.0, False, q_bias=make(200), v_bias=make(136))
        (cos, sin), norms = make(2, 1, 70, 128), {"q_norm": make(128), "k_norm": make(128)}
        yield sample("halves", (384, 128, 128), 128, 1e-6, False, cos=cos, sin=sin, **norms)
        cos, sin = make(2, 3, 70, 64).float()
        yield sample("interleaved", (192, 64, 64), 64, 0.0, True, cos=cos, sin=sin)


class QkvLinearIntoCache(QkvLinear):
    """It writes k and v into the caches, and returns q. A position outside them is a device-side error."""

    name = "_qkv_linear_into_cache"
    overwrites = ("k_cache", "v_cache")
    outputs = 1

    def check(self, *arguments: Any) -> None:
        super().check(*arguments)
        given, (head_size, _, _, dtype) = self.named(arguments), arguments[-4:]
        checks.check_dims("x", given.x, "B, S, K")
        batch, length, _ = given.x.shape
        for name, weight in (("k_cache", given.k_weight), ("v_cache", given.v_weight)):
            checks.check_tensor(name, cache := getattr(given, name), (dtype or given.x.dtype,))
            checks.check_device(name, cache, given.x)
            checks.check_dims(name, cache, "B, H, slots, D")
            checks.check_shape(
                name, cache, (batch, weight.shape[0] / max(1, head_size), given.k_cache.shape[2], head_size)
            )
        checks.check_tensor("position", given.position, (torch.int64,))
        checks.check_device("position", given.position, given.x)
        checks.check_shape("position", given.position, (length,)[: given.position.dim()])

    def reference(self, *arguments: Any) -> Tensor:
        given, (q, *others) = self.named(arguments), super().reference(*arguments)
        slots = given.position
        if slots.dim() == 0:
            slots = slots + torch.arange(given.x.shape[1], device=slots.device)
        for cache, rows in zip((given.k_cache, given.v_cache), others, strict=True):
            cache.index_copy_(2, slots, rows.unflatten(-1, (cache.shape[1], -1)).transpose(1, 2))
        return q

    def family(self, tensors: Tensors, signatures: Signatures) -> Member | None:
        """The caches are part of the key, so x must have their batch size. Positions follow its length."""
        x, cache, position = signatures[0], signatures[-3], signatures[-1]
        if not (cache and position and len(x[0]) == 3):
            return None
        if x[0][:1] != cache[0][:1] or position[0] not in ((), x[0][1:2]):
            return None
        signatures[-1] = position[1:]
        return super().family(tensors, signatures)

    def samples(self, make: MakeTensor) -> Iterator[Sample]:
        for sample, position in zip(
            [*super().samples(make)][1:], (torch.tensor(9), torch.arange(70) * 7 % 81), strict=True
        ):
            given, options = self.named(sample.args), sample.args[-4:]
            k_cache, v_cache = make(2, 3, given.k_weight.shape[0] // options[0], 81, options[0])
            given = given._replace(k_cache=k_cache, v_cache=v_cache, position=position.to(k_cache.device))
            yield Sample(sample.name, (*self.tensors(given), *options))


QKV_LINEAR, QKV_LINEAR_INTO_CACHE = QkvLinear(), QkvLinearIntoCache()
