"""The problem that the elementwise, norm and softmax ops pose."""

import math
from dataclasses import dataclass

import torch

from fused_vendor.core.checks import dtype_name
from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.layouts import Layout
from fused_vendor.core.problems import power_of_two_at_least


@dataclass(frozen=True)
class RowOperand:
    dtype: torch.dtype
    alignment: int  # of the first element, in bytes
    col_stride: int
    row_strides: tuple[int, ...]  # one for each of the problem's row_sizes


@dataclass(frozen=True)
class RowProblem:
    device: DeviceFacts
    shape: tuple[int, ...]
    row_sizes: tuple[int, ...]  # the leading dimensions, innermost first, merged where all operands allow
    x: RowOperand
    other: RowOperand | None  # the residual or the mask
    weight: Layout | None = None
    bias: Layout | None = None
    activation: str | None = None
    eps: float = 0.0
    scale: float = 1.0
    centred: bool = False  # LayerNorm, as against RMSNorm
    log: bool = False  # of a softmax

    @property
    def rows(self) -> int:
        return math.prod(self.row_sizes)

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    @property
    def sum_dtype(self) -> torch.dtype:
        """Where `other` is a residual."""
        return self.other.dtype if self.other else self.dtype

    def bucket(self) -> str:
        other = f"with-{dtype_name(self.other.dtype)}" if self.other else None
        shape = f"{power_of_two_at_least(self.rows)}x{self.width}"
        return ",".join(filter(None, [shape, self.activation, other]))


@dataclass(frozen=True)
class ModulatedProblem:
    """A norm of [batch, token, feature], with a weight and a bias for each batch."""

    device: DeviceFacts
    dtype: torch.dtype
    plain: RowProblem  # a LayerNorm with the first batch's vectors
    centred: bool
    batch_strides: tuple[int, ...]  # of the weight and the bias

    def bucket(self) -> str:
        return self.plain.bucket()
