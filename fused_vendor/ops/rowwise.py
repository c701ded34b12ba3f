"""What the ops that work along the last dimension share."""

from __future__ import annotations

from collections.abc import Sequence

from fused_vendor.problems.rows import RowProblem
from fused_vendor.registry import Op


class RowOp(Op[RowProblem]):
    def widest_for_triton(self, problem: RowProblem) -> int:
        """A wider row crowds a Triton program's registers, and the cluster kernels win."""
        return 24576

    def rank(self, problem: RowProblem) -> Sequence[str]:
        if problem.device.is_hopper and self.implementation("native"):
            is_wide = problem.width > self.widest_for_triton(problem)
            return ("native", "triton") if is_wide else ("triton", "native")
        return ("triton",)
