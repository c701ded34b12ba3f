"""The problem that `linear`, `gated_linear` and each half of `mlp` pose."""

import math
from dataclasses import dataclass
from typing import get_type_hints

import torch

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.formats import WeightFormat
from fused_vendor.core.layouts import Layout
from fused_vendor.core.problems import power_of_two_at_least

FP8_SCALES = ("x_scale", "weight_scale", "up_weight_scale")


@dataclass(frozen=True)
class GemmProblem:
    """out = residual + scale * activation(x @ weight.T + bias), or with an up weight,
    out = activation(x @ weight.T + bias) * (x @ up_weight.T + up_bias).

    Each Layout here is an operand, and kernels know it by this name. An FP8 matrix stands for its values
    times its scale, which has a stride of 0 along each dimension that it lacks.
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
    x_scale: Layout | None = None  # a row for each of x's; None if x is not FP8
    weight_scale: Layout | None = None  # a row for each of the weight's, or for each of its blocks
    up_weight_scale: Layout | None = None
    x_scheme: str | None = None  # "row" or "group": how x is quantised, or would be
    weight_scheme: str | None = None  # of both weights
    value_dtype: torch.dtype | None = None  # what an FP8 x counts as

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
        scales = FP8_SCALES[: 2 + self.gated] if self.weight_scale else ()
        return ("x", "weight", *rest, *scales)

    @property
    def weight_format(self) -> WeightFormat:
        return WeightFormat.of(self.weight, self.weight_scheme)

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

    product: GemmProblem
    centred: bool  # LayerNorm, as against RMSNorm
    eps: float
    vectors: tuple[Layout, ...]  # the norm's weight and bias, as far as it has them

    @property
    def device(self) -> DeviceFacts:
        return self.product.device

    @property
    def dtype(self) -> torch.dtype:
        return self.product.dtype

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
