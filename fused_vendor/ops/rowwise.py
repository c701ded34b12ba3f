"""What the ops that work along the last dimension share."""

from __future__ import annotations

from collections.abc import Sequence

from fused_vendor.problems.rows import RowProblem
from fused_vendor.registry import Op, Tensors

# From here on a row crowds a Triton program's registers, and the cluster kernels win.
NATIVE_FROM_WIDTH = 16385


class RowOp(Op[RowProblem]):
    def result_shape(self, tensors: Tensors) -> tuple[int, ...]:
        return tuple(tensors[0].shape)

    def rank(self, problem: RowProblem) -> Sequence[str]:
        if self.implementation("native") and problem.device.is_hopper and problem.width >= NATIVE_FROM_WIDTH:
            return ("native", "triton")
        return ("triton",)
