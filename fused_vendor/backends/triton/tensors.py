"""What the Triton implementations of the extras share."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fused_vendor.backends.triton.calls import Integer, KernelCall, Pointer, stride_arguments
from fused_vendor.backends.triton.gemm import matrix_strides
from fused_vendor.backends.triton.launch import TritonImplementation
from fused_vendor.backends.triton.rows import Tile
from fused_vendor.core.layouts import Layout, Output, Strided
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.tensors import TensorProblem

# The name of one of the op's tensors, an earlier kernel's output, or any other tensor. None if it is absent.
Input = str | Output | Strided | None


def entries_in(module: str, *kernels: str) -> tuple[tuple[str, str], ...]:
    return tuple((f"triton_kernels/{module}.py", kernel) for kernel in kernels)


def strides(problem: TensorProblem, name: str, shape: Sequence[int] | None = None) -> tuple[Any, ...] | None:
    operand = problem.operands.get(name)
    return stride_arguments(*operand.broadcast(shape or operand.shape)) if operand else None


def extent(size: int) -> Integer:
    """A size that is passed at run time. The compiler learns which power of two, up to 16, divides it."""
    return Integer.aligned(size, bits=32)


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

    def tile(self, problem: TensorProblem) -> Tile:
        raise NotImplementedError

    def configs(self, problem: TensorProblem) -> Sequence[str]:
        return [self.tile(problem).name]

    def launch(
        self, problem: TensorProblem, kernel: str, programs: int, options: dict[str, Any] | Tile
    ) -> Callable[..., KernelCall]:
        """As Triton's `kernel[grid]`, this gives a function of the kernel's arguments."""
        (module,) = [Path(file).stem for file, name in self.entries if name == kernel]
        block = {}
        if isinstance(options, Tile):
            block, options = {"ROWS": options.rows, "COLS": options.cols}, {"num_warps": options.warps}

        def call(*inputs: Input, outputs: Sequence[Output] = problem.results, **scalars: Any) -> KernelCall:
            tensors = [problem.operands.get(each) if isinstance(each, str) else each for each in inputs]
            pointers = [Pointer.to(each) for each in (*tensors, *outputs)]
            return KernelCall(module, kernel, programs, pointers, outputs, block | scalars, options)

        return call

    def matrix_launch(
        self, problem: TensorProblem, kernel: str, tile: Tile, shape: Sequence[int]
    ) -> Callable[..., KernelCall]:
        """With a program for each tile of a tensor of this shape, taken as m positions by n channels."""
        m, n = matrix_shape(shape)
        return partial(self.launch(problem, kernel, tile_count(tile, m, n), tile), m=extent(m), n=extent(n))
