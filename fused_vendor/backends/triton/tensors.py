"""What the Triton implementations of a TensorProblem share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fused_vendor.backends.triton.calls import Integer, KernelCall, Pointer, stride_arguments
from fused_vendor.backends.triton.launch import TritonImplementation
from fused_vendor.backends.triton.rows import Tile
from fused_vendor.core.layouts import Layout, Output, Strided
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.tensors import TensorProblem


def pointers(problem: TensorProblem, *names: str) -> list[Pointer | None]:
    return [Pointer.to(problem.operands.get(name)) for name in names]


def strides(problem: TensorProblem, name: str, shape: Sequence[int] | None = None) -> tuple[Any, ...] | None:
    operand = problem.operands.get(name)
    return stride_arguments(*operand.broadcast(shape or operand.shape)) if operand else None


def extents(*sizes: int) -> tuple[Integer, ...]:
    return tuple(Integer.aligned(size, bits=32) for size in sizes)


def coefficients(problem: TensorProblem, *names: str) -> tuple[Any, ...]:
    """As `coefficient` in triton_kernels/coefficients.py takes them."""
    return tuple(
        stride_arguments(operand.broadcast((0, 0, 0))[-1])[0]
        if (operand := problem.operands.get(name))
        else number
        for name, number in zip(names, problem.options["numbers"], strict=True)
    )


def by_position(tensor: Strided, shape: Sequence[int]) -> Layout:
    """[N, C, ...] as a matrix with a row for each position, and a column for each channel."""
    return tensor.viewed(lambda each: each.expand(shape).movedim(1, -1)).matrix()


def position_tile(layout: Layout, channels: int, elements: int) -> Tile:
    """A block of such a matrix, long where it is contiguous."""
    cols = min(power_of_two_at_least(channels), 64 if layout.col_stride == 1 else 2)
    while cols > 32 and -channels % cols > channels // 8:
        cols //= 2
    return Tile(elements // cols, cols, 4)


def tile_count(tile: Tile, rows: int, cols: int) -> int:
    return math.ceil(rows / tile.rows) * math.ceil(cols / tile.cols)


class TritonTensors(TritonImplementation[TensorProblem]):
    """Unless a subclass says more, its one configuration is a Tile."""

    def tile(self, problem: TensorProblem) -> Tile:
        raise NotImplementedError

    def configs(self, problem: TensorProblem) -> Sequence[str]:
        return [self.tile(problem).name]

    def call(
        self,
        kernel: str,
        programs: int,
        inputs: Sequence[Pointer | Output | None],
        outputs: Sequence[Output],
        options: dict[str, Any] | Tile,
        **scalars: Any,
    ) -> KernelCall:
        """An Output among the inputs is that of an earlier kernel."""
        (module,) = [file.split("/")[-1].removesuffix(".py") for file, name in self.entries if name == kernel]
        tensors = [Pointer.to(each) if isinstance(each, Output) else each for each in (*inputs, *outputs)]
        if isinstance(options, Tile):
            scalars = {"ROWS": options.rows, "COLS": options.cols} | scalars
            options = {"num_warps": options.warps}
        return KernelCall(module, kernel, programs, tensors, outputs, scalars, options)
