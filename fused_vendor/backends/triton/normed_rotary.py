"""The rotary embedding with a norm before it, or of only some features, as a Triton kernel."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.triton.calls import Integer, KernelCall, caller, dependent_launch
from fused_vendor.backends.triton.launch import Run, TritonImplementation
from fused_vendor.backends.triton.rotary import BLOCK_ELEMENTS
from fused_vendor.core.layouts import dense_strides
from fused_vendor.core.op import Resize, Sizes, Tensors, Variant
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.tensors import TensorProblem
from fused_vendor.core.reasons import Decline

MOST_ELEMENTS = 16384  # that a program holds


def block_of(heads: int, width: int, is_across: bool) -> tuple[int, int]:
    rows, cols = map(power_of_two_at_least, (heads, width))
    return rows if is_across else min(rows, max(1, BLOCK_ELEMENTS // cols)), cols


def _block(problem: TensorProblem) -> tuple[int, int]:
    heads, width = problem.first.shape[2:]
    return block_of(heads, width, problem.options["across"])


def _programs_per_token(problem: TensorProblem) -> int:
    return -(-problem.first.shape[2] // _block(problem)[0])


class TritonNormedRotary(TritonImplementation[TensorProblem]):
    entries = (("triton_kernels/normed_rotary.py", "normed_rotary"),)

    def decline(self, problem: TensorProblem) -> Decline | None:
        if math.prod(_block(problem)) > MOST_ELEMENTS:
            return Decline("too_wide", f"a norm must have at most {MOST_ELEMENTS} features")
        return decline_extents(math.prod(problem.first.shape[:3]))

    def configs(self, problem: TensorProblem) -> Sequence[str]:
        return ["heads"]

    def variant_of(self, problem: TensorProblem, config: str | None) -> Variant:
        width = math.gcd(16, problem.first.shape[3], problem.operands["cos"].shape[3])
        return lambda sizes: math.gcd(width, *sizes[3])

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        x, weight, cos, sin = map(problem.operands.get, ("x", "weight", "cos", "sin"))
        assert x and cos and sin
        (batch, length, heads, width), (rows, cols) = x.shape, _block(problem)
        steps = [each.broadcast(each.shape) for each in (x, cos, sin)]
        strides = (*[stride for each in steps for stride in each[:2]], steps[0][2])
        multiple, dependent = math.gcd(16, width, cos.shape[3], *strides), dependent_launch(problem.device)
        programs, warps = batch * length * _programs_per_token(problem), min(16, max(1, rows * cols // 512))
        call = caller(
            "normed_rotary", "normed_rotary", programs, problem.device, num_warps=warps, **dependent
        )(
            *(x, weight, cos, sin),
            outputs=problem.results,
            varying=("strides", "length"),
            strides=tuple(Integer(each, multiple) for each in strides),
            length=Integer(length, bits=32),
            eps=float(problem.options["eps"]),
            HEADS=heads,
            WIDTH=width,
            TURNED=cos.shape[3],
            ACROSS=problem.options["across"],
            INTERLEAVED=problem.options["interleaved"],
            DEPENDENT=bool(dependent),
            ROWS=rows,
            COLS=cols,
        )
        return [call]

    def resizer(self, problem: TensorProblem, config: str, runs: Sequence[partial[Any]]) -> Resize:
        per_token, inner, run = _programs_per_token(problem), problem.first.shape[2:], runs[0].func

        def resized(sizes: Sizes, _: Tensors) -> Run:
            _, batch, length, strides = sizes
            outputs = [(shape := (batch, length, *inner), dense_strides(shape), problem.dtype)]
            return partial(run, batch * length * per_token, (strides, length), (), outputs)

        return resized
