"""The rotary embedding as a Triton kernel, for any strides."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.triton.calls import Integer, KernelCall, caller, dependent_launch
from fused_vendor.backends.triton.launch import Run, TritonImplementation
from fused_vendor.core.layouts import dense_strides
from fused_vendor.core.op import Resize, Sizes, Tensors
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.rotary import RotaryProblem, order_for, row_multiple
from fused_vendor.core.reasons import Decline

BLOCK_ELEMENTS = 2048
WIDEST = 1024


def _block_rows(problem: RotaryProblem) -> int:
    return BLOCK_ELEMENTS // power_of_two_at_least(problem.first.shape[3])


class TritonRotary(TritonImplementation[RotaryProblem]):
    entries = (("triton_kernels/rotary.py", "rotary"),)

    def decline(self, problem: RotaryProblem) -> Decline | None:
        if problem.first.shape[3] > WIDEST:
            return Decline("too_wide", f"the head size must be at most {WIDEST}")
        return decline_extents(problem.rows)

    def configs(self, problem: RotaryProblem) -> Sequence[str]:
        return ["rows"]

    def kernel_calls(self, problem: RotaryProblem, config: str) -> Sequence[KernelCall]:
        x, order, operands = problem.first, order_for(problem.first.strides), problem.operands.values()
        steps = [each.broadcast(x.shape) for each in operands]
        dependent, multiple = dependent_launch(problem.device), row_multiple(x.shape[3], steps)
        programs = math.ceil(problem.rows / _block_rows(problem))
        call = caller("rotary", "rotary", programs, problem.device, num_warps=4, **dependent)(
            *operands,
            outputs=problem.results,
            varying=("row_strides", "sizes"),
            row_strides=tuple(tuple(Integer(each[dim], multiple) for dim in order[:3]) for each in steps),
            col_strides=tuple(each[3] for each in steps),
            sizes=tuple(Integer(x.shape[dim], bits=32) for dim in order[:3]),
            WIDTH=x.shape[3],
            INTERLEAVED=problem.options["interleaved"],
            DEPENDENT=bool(dependent),
            ROWS=_block_rows(problem),
            COLS=power_of_two_at_least(x.shape[3]),
        )
        return [call]

    def resizer(self, problem: RotaryProblem, config: str, runs: Sequence[partial[Any]]) -> Resize:
        order, block_rows, run = order_for(problem.first.strides), _block_rows(problem), runs[0].func

        def resized(sizes: Sizes, _: Tensors) -> Run:
            _, shape, steps = sizes
            *strides, extents = [(each[0], each[order[1]], each[order[2]]) for each in (*steps, shape)]
            outputs = [(tuple(shape), dense_strides(shape, order), problem.dtype)]
            return partial(run, -(-math.prod(extents) // block_rows), (tuple(strides), extents), (), outputs)

        return resized
