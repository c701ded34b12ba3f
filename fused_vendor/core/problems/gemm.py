"""The problem that `linear`, `gated_linear` and each half of `mlp` pose."""

import math
from dataclasses import dataclass
from typing import NamedTuple, get_type_hints

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.formats import Format
from fused_vendor.core.layouts import Layout
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.schemes import SPAN

# The operands that only quantised matrices have.
SCALE_OPERANDS = ("x_scale", "weight_scale", "up_weight_scale")
ZERO_OPERANDS = ("weight_zeros", "up_weight_zeros")
ORDER_OPERANDS = ("weight_order", "up_weight_order")


class WeightFormat(NamedTuple):
    """How a GEMM's weights lie in memory. Tuning buckets, builds and back ends all read this one record."""

    name: str | None  # of their Format, if they are quantised
    dtype: torch.dtype  # of their elements
    bits: int  # of one value. An element may hold several.
    transposed: bool  # stored as [K, N], as GPT-2 has it, and not as [N, K]
    scheme: str | None

    @property
    def words(self) -> list[str]:
        """What sets it apart from the usual format, in the names of builds and of tuning buckets."""
        return ["kn"] * self.transposed + ([self.scheme] if self.scheme else [])

    def as_stored(self, weight: Layout, n: int, k: int) -> tuple[Layout, int, int]:
        """An [N, K] weight with its rows and columns of elements as they lie in memory."""
        k = k * self.bits // (8 * self.dtype.itemsize)
        return (weight.transposed(), k, n) if self.transposed else (weight, n, k)


@dataclass(frozen=True)
class GemmProblem:
    """out = residual + scale * activation(x @ weight.T + bias), or with an up weight,
    out = activation(x @ weight.T + bias) * (x @ up_weight.T + up_bias).

    Each Layout here is an operand, and kernels know it by this name. A quantised matrix's Layout is
    that of its data. Its scale and zero points have a stride of 0 along each dimension that they lack.
    """

    device: DeviceFacts
    out_shape: tuple[int, ...]
    k: int
    activation: str | None
    x: Layout
    weight: Layout  # as [N, K]
    out: Layout
    bias: Layout | None = None
    up_weight: Layout | None = None
    up_bias: Layout | None = None
    scale: Layout | None = None
    residual: Layout | None = None  # it has the output's dtype
    in_place: bool = False  # out is the residual
    tf32: bool = False
    format: Format | None = None  # of the weights, and of x if that has a scale
    x_scale: Layout | None = None  # a row for each of x's
    weight_scale: Layout | None = None  # a row for each of the weight's, or for each of its blocks
    up_weight_scale: Layout | None = None
    weight_zeros: Layout | None = None
    up_weight_zeros: Layout | None = None
    weight_order: Layout | None = None  # one row
    up_weight_order: Layout | None = None
    group_size: int | None = None
    x_scheme: str | None = None  # "row" or "group": how x is quantised, or would be
    weight_scheme: str | None = None  # of both weights
    value_dtype: torch.dtype | None = None  # what a quantised x counts as

    @property
    def m(self) -> int:
        return math.prod(self.out_shape[:-1])

    @property
    def n(self) -> int:
        return self.out_shape[-1]

    @property
    def dtype(self) -> torch.dtype:
        return self.value_dtype or self.x.dtype

    @property
    def gated(self) -> bool:
        return self.up_weight is not None

    @property
    def weights(self) -> list[Layout]:
        return [self.weight, self.up_weight] if self.up_weight else [self.weight]

    @property
    def operands(self) -> dict[str, Layout]:
        return {name: layout for name in OPERANDS if (layout := getattr(self, name))}

    @property
    def inputs(self) -> tuple[str, ...]:
        """The operand that each of the op's tensors is."""
        rest = ("up_weight", "bias", "up_bias") if self.gated else ("bias", "scale", "residual")
        if not self.format:
            return ("x", "weight", *rest)
        parts = self.format.part_names(*("weight", "up_weight")[: 1 + self.gated])
        return ("x", "weight", *rest, *["x_scale"] * self.format.quantizes_x, *parts)

    @property
    def weight_format(self) -> WeightFormat:
        weight, format = self.weight, self.format
        name, bits = (format.name, format.bits) if format else (None, 8 * weight.dtype.itemsize)
        transposed = weight.col_stride != 1 and weight.row_stride == 1
        return WeightFormat(name, weight.dtype, bits, transposed, self.weight_scheme)

    @property
    def has_fp32_out(self) -> bool:
        """Whether 16-bit operands give an fp32 result."""
        return self.out.dtype != self.dtype

    @property
    def has_aligned_inputs(self) -> bool:
        """Whether x and the weights can be read in 16-byte pieces, the weights all the same way."""
        stored = [self.weight_format.as_stored(weight, self.n, self.k) for weight in self.weights]
        are_weights = all(layout.is_aligned_row_major(cols) for layout, _, cols in stored)
        return are_weights and self.x.is_aligned_row_major(self.k)

    @property
    def has_aligned_output(self) -> bool:
        return self.out.is_aligned_row_major(self.n) and self.n * self.out.dtype.itemsize % 16 == 0

    @property
    def is_unaligned_decode(self) -> bool:
        """Few unaligned rows, and enough columns to fill the GPU. There Triton beats cuBLAS."""
        return not self.has_aligned_inputs and self.m <= 32 and self.n >= 2048

    @property
    def batch_rows(self) -> int:
        """The rows in each batch of a batched GEMM: all, unless the scale or residual is in batches."""
        sizes = [layout.batch_rows for layout in (self.scale, self.residual) if layout and layout.batch_rows]
        if self.scale and not self.scale.batch_rows and self.scale.row_stride and self.m > 1:
            sizes.append(1)
        return min(sizes, default=self.m)

    def bucket(self) -> str:
        features = {
            self.activation: self.activation is not None,
            "scale": self.scale is not None,
            "residual": self.residual is not None,
            "fp32out": self.has_fp32_out,
            "tf32": self.tf32,
            "unaligned": not (self.has_aligned_inputs and self.has_aligned_output),
            f"x{self.x_scheme}": self.x_scale is not None,
            f"g{self.group_size}": self.weight_scheme == "group" and self.group_size != SPAN,
            "zeros": self.weight_zeros is not None,
            "order": self.weight_order is not None,
        }
        shape = f"{rows_bucket(self.m)}x{self.n}x{self.k}"
        present = [str(name) for name, is_present in features.items() if is_present]
        return ",".join([shape, *self.weight_format.words, *present])


@dataclass(frozen=True)
class MlpProblem:
    device: DeviceFacts
    dtype: torch.dtype
    up: GemmProblem
    down: GemmProblem

    def bucket(self) -> str:
        return f"{self.up.bucket()}+{self.down.bucket()}"


@dataclass(frozen=True)
class NormedGemmProblem:
    """A product, and a norm of each row of its result."""

    device: DeviceFacts
    dtype: torch.dtype
    product: GemmProblem
    centred: bool  # LayerNorm, as against RMSNorm
    eps: float
    vectors: tuple[Layout, ...]  # the norm's weight and bias, as far as it has them

    def bucket(self) -> str:
        return self.product.bucket()


OPERANDS = tuple(
    name for name, kind in get_type_hints(GemmProblem).items() if kind in (Layout, Layout | None)
)


def rows_bucket(m: int) -> int:
    """Rounds up to a power of two as far as 256, and beyond that to one of four steps per doubling."""
    power = power_of_two_at_least(m)
    step = power if m <= 256 else max(128, power // 8)
    return -(-m // step) * step


def tf32_is_allowed(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
