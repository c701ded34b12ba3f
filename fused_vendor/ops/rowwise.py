"""What the ops that work along the last dimension share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import FamiliesByRows
from fused_vendor.core.problems.rows import RowProblem, describe_rows
from fused_vendor.core.traits import OpWithBackwardKernel


class _ScalarProblem(RowProblem):
    """A tensor with no dimensions is one row of one element."""

    @property
    def width(self) -> int:
        return 1


def row_problem(device: DeviceFacts, x: Tensor, other: Tensor | None, **fields: Any) -> RowProblem:
    if x.dim() == 0:
        return _ScalarProblem(device, (), *describe_rows(x[None], other), **fields)
    return RowProblem(device, tuple(x.shape), *describe_rows(x, other), **fields)


class RowOp(OpWithBackwardKernel[RowProblem], FamiliesByRows):
    def result_shape(self, x: Tensor, *_: Any) -> Sequence[int]:
        return x.shape
