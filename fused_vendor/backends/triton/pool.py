"""`max_pool2d` and `avg_pool2d`."""

import math
from collections.abc import Sequence

from fused_vendor.backends.triton import tensors
from fused_vendor.backends.triton.calls import KernelCall, entries_in, stride_arguments
from fused_vendor.backends.triton.rows import Tile
from fused_vendor.backends.triton.tensors import TritonTensors, extents
from fused_vendor.core.layouts import Strided
from fused_vendor.core.problems.tensors import TensorProblem

MAX_UNROLLED_LOADS = 16


def _batched(problem: TensorProblem) -> list[Strided]:
    """The input and the result, each with a batch dimension."""
    return [each.with_dims(4) for each in (problem.first, problem.results[0].strided)]


def _phases(problem: TensorProblem) -> int:
    """The lanes for each output. With one for each column of a stride, loads can be whole vectors."""
    step, gap = problem.options["stride"][1], problem.options.get("dilation", (1, 1))[1]
    return step if problem.first.strides[-1] == 1 and gap == 1 and step in (2, 4) else 1


class TritonPool(TritonTensors):
    entries = entries_in("pool", "pool")

    def counts(self, problem: TensorProblem) -> Sequence[int]:
        x, out = _batched(problem)
        return *x.shape, math.prod(out.shape) // out.shape[1] * _phases(problem)

    def tile(self, problem: TensorProblem) -> Tile:
        _, out = _batched(problem)
        return tensors.position_tile(out, 1024)

    def kernel_calls(self, problem: TensorProblem, config: str) -> Sequence[KernelCall]:
        (x, out), options, phases = _batched(problem), problem.options, _phases(problem)
        size, padding, divisor = options["kernel_size"], options["padding"], options.get("divisor_override")
        across = math.ceil(padding[1] / phases) + math.ceil((size[1] - padding[1]) / phases)
        call = self.matrix_launch(problem, "pool", Tile.named(config), out.shape)(
            "input",
            strides=(stride_arguments(*x.broadcast(x.shape)), tensors.position_strides(out, out.shape)),
            sizes=extents(*x.shape[2:]),
            out_sizes=extents(*out.shape[2:]),
            divisor=None if divisor is None else float(divisor),
            MAX=problem.op == "max_pool2d",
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
