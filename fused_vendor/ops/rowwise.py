"""What the ops that work along the last dimension share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fused_vendor.core.device import DeviceFacts
from fused_vendor.core.families import FamiliesByRows
from fused_vendor.core.layouts import alignment_of, broadcast_strides, leading_levels
from fused_vendor.core.problems.rows import RowOperand, RowProblem
from fused_vendor.core.traits import OpWithBackwardKernel


def row_problem(device: DeviceFacts, x: Tensor, other: Tensor | None, **fields: Any) -> RowProblem:
    tensors, shape = [x] if other is None else [x, other], x.shape or (1,)  # a scalar is one row of one
    strides = [broadcast_strides(tensor, shape) for tensor in tensors]
    # One row is described as many are, so that it needs no kernel of its own.
    levels = leading_levels(shape, *strides) or [(1, *[shape[-1]] * len(tensors))]
    sizes, *row_strides = zip(*levels, strict=True)
    first, *second = [
        RowOperand(tensor.dtype, alignment_of(tensor), own[-1] if shape[-1] > 1 else 1, of_rows)
        for tensor, own, of_rows in zip(tensors, strides, row_strides, strict=True)
    ]
    return RowProblem(device, tuple(x.shape), sizes, first, second[0] if second else None, **fields)


class RowOp(OpWithBackwardKernel[RowProblem], FamiliesByRows):
    def result_shape(self, x: Tensor, *_: Any) -> Sequence[int]:
        return x.shape
