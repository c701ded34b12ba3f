"""What the Triton implementations of the extras share."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.triton.calls import (
    Caller,
    Integer,
    caller,
    extent,
    stride_arguments,
)
from fused_vendor.backends.triton.gemm import matrix_strides
from fused_vendor.backends.triton.launch import TritonImplementation, decline_erf
from fused_vendor.backends.triton.rows import Tile
from fused_vendor.core.layouts import Layout, Strided
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.tensors import TensorProblem
from fused_vendor.core.reasons import Decline


def strides(problem: TensorProblem, name: str, shape: Sequence[int] | None = None) -> tuple[Any, ...] | None:
    operand = problem.operands.get(name)
    return stride_arguments(*operand.broadcast(shape or operand.shape)) if operand else None


def extents(*sizes: int) -> tuple[Integer, ...]:
    return tuple(map(extent, sizes))


def coefficients(problem: TensorProblem, *names: str) -> tuple[Any, ...]:
    """As `coefficient` in triton_kernels/coefficients.py takes them."""
    return tuple(
        stride_arguments(operand.broadcast((0, 0, 0))[-1])[0]
        if (operand := problem.operands.get(name))
        else number
        for name, number in zip(names, problem.options["numbers"], strict=True)
    )


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """The numbers of positions and of channels in [N, C, ...]."""
    return shape[0] * math.prod(shape[2:]), shape[1]


def by_position(tensor: Strided, shape: Sequence[int]) -> Layout:
    """[N, C, ...] as a matrix with a row for each position, and a column for each channel."""
    return tensor.viewed(lambda each: each.expand(shape).movedim(1, -1)).matrix()


def position_strides(tensor: Strided | None, shape: Sequence[int]) -> Any:
    return matrix_strides(None if tensor is None else by_position(tensor, shape))


def position_tile(tensor: Strided, elements: int) -> Tile:
    """A block of that matrix, long where it is contiguous."""
    layout, channels = by_position(tensor, tensor.shape), tensor.shape[1]
    cols = min(power_of_two_at_least(channels), 64 if layout.col_stride == 1 else 2)
    while cols > 32 and -channels % cols > channels // 8:
        cols //= 2
    return Tile(elements // cols, cols, 4)


def tile_count(tile: Tile, rows: int, cols: int) -> int:
    return math.ceil(rows / tile.rows) * math.ceil(cols / tile.cols)


class TritonTensors(TritonImplementation[TensorProblem]):
    """Unless a subclass says more, its one configuration is a Tile."""

    tile: Callable[[TensorProblem], Tile]
    counts: Callable[[TensorProblem], Sequence[int]]  # the numbers that its kernels hold in 32 bits

    def decline(self, problem: TensorProblem) -> Decline | None:
        activation = problem.options.get("activation")
        return decline_erf(activation, problem.dtype) or decline_extents(*self.counts(problem))

    def configs(self, problem: TensorProblem) -> Sequence[str]:
        return [self.tile(problem).name]

    def launch(self, problem: TensorProblem, kernel: str, programs: int, options: Tile | Any) -> Caller:
        """A `caller` that also takes the op's tensors by name, and whose outputs are the op's by default."""
        (module,) = [Path(file).stem for file, name in self.entries if name == kernel]
        defaults: dict[str, Any] = {"outputs": problem.results}
        if isinstance(options, Tile):
            defaults |= {"ROWS": options.rows, "COLS": options.cols}
            options = {"num_warps": options.warps}
        call = partial(caller(module, kernel, programs, problem.device, **options), **defaults)
        return lambda *inputs, **scalars: call(
            *[problem.operands.get(each) if isinstance(each, str) else each for each in inputs], **scalars
        )

    def matrix_launch(self, problem: TensorProblem, kernel: str, tile: Tile, shape: Sequence[int]) -> Caller:
        """With a program for each tile of a tensor of this shape, taken as m positions by n channels."""
        m, n = matrix_shape(shape)
        return partial(self.launch(problem, kernel, tile_count(tile, m, n), tile), m=extent(m), n=extent(n))
