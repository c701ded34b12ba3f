"""`max_pool2d` and `avg_pool2d`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.triton.calls import Integer, KernelCall, stride_arguments
from fused_vendor.backends.triton.gemm import matrix_strides
from fused_vendor.backends.triton.rows import Tile
from fused_vendor.backends.triton.tensors import (
    TritonTensors,
    by_position,
    extents,
    pointers,
    position_tile,
    tile_count,
)
from fused_vendor.core.layouts import Strided
from fused_vendor.core.problems.tensors import TensorProblem
from fused_vendor.core.reasons import Decline

MAX_UNROLLED_LOADS = 16


def _batched(problem: TensorProblem) -> list[Strided]:
    """The input and the result."""
    return [
        each.viewed(lambda x: x[(None,) * (4 - x.dim())])
        for each in (problem.first, problem.results[0].strided)
    ]


def _phases(problem: TensorProblem) -> int:
    step, gap = problem.options["stride"][1], problem.options.get("dilation", (1, 1))[1]
    return step if problem.first.strides[-1] == 1 and gap == 1 and step in (2, 4) else 1


class TritonPool(TritonTensors):
    entries = (("triton_kernels/pool.py", "pool"),)

    def __init__(self, *, takes_max: bool) -> None:
        self.takes_max = takes_max

    def decline(self, problem: TensorProblem) -> Decline | None:
        x, out = _batched(problem)
        return decline_extents(*x.shape, math.prod(out.shape) // out.shape[1] * _phases(problem))

    def tile(self, problem: TensorProblem) -> Tile:
        _, out = _batched(problem)
        return position_tile(by_position(out, out.shape), out.shape[1], 1024)

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        tile, (x, out), options, phases = (
            Tile.named(config),
            _batched(problem),
            problem.options,
            _phases(problem),
        )
        size, padding, n = options["kernel_size"], options["padding"], out.shape[1]
        m = math.prod(out.shape) // n
        across = math.ceil(padding[1] / phases) + math.ceil((size[1] - padding[1]) / phases)
        divisor = options.get("divisor_override")
        call = self.call(
            "pool",
            tile_count(tile, m, n),
            pointers(problem, "input"),
            problem.results,
            tile,
            strides=(stride_arguments(*x.broadcast(x.shape)), matrix_strides(by_position(out, out.shape))),
            m=Integer.aligned(m, bits=32),
            n=Integer.aligned(n, bits=32),
            sizes=extents(*x.shape[2:]),
            out_sizes=extents(*out.shape[2:]),
            divisor=None if divisor is None else float(divisor),
            MAX=self.takes_max,
            SIZE=size,
            STEP=options["stride"],
            PADDING=padding,
            DILATION=options.get("dilation", (1, 1)),
            BORDER=padding if options.get("count_include_pad") else (0, 0),
            PHASES=phases,
            ACROSS=across,
            UNROLLED=size[0] * across <= MAX_UNROLLED_LOADS,
        )
        return [call]
