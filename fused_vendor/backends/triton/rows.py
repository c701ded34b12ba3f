"""`bias_act`, the norms and softmax as Triton kernels. A configuration depends on the width alone."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.triton.calls import Integer, KernelCall, caller, dependent_launch, extent
from fused_vendor.backends.triton.launch import Run, TritonImplementation, activation_constants, decline_erf
from fused_vendor.core.layouts import Layout, Output, dense_strides
from fused_vendor.core.op import Resize, Sizes, Tensors
from fused_vendor.core.problems import power_of_two_at_least
from fused_vendor.core.problems.rows import RowOperand, RowProblem
from fused_vendor.core.reasons import Decline

MAX_ROW_IN_REGISTERS = 32768
MAX_CHUNKS = 8


@dataclass(frozen=True)
class Tile:
    """What one program holds at a time. A reduction loops if the row is wider."""

    rows: int
    cols: int
    warps: int

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.cols}_w{self.warps}"

    @classmethod
    def named(cls, name: str) -> Tile:
        return cls(*map(int, re.findall(r"\d+", name)))

    @classmethod
    def of(cls, cols: int, least_elements: int, per_thread: int) -> Tile:
        rows = max(1, least_elements // cols)
        return cls(rows, cols, min(16, max(1, rows * cols // (32 * per_thread))))


def _strides(operand: RowOperand | None) -> tuple[Any, ...] | None:
    if operand is None:
        return None
    if operand.col_stride == 1:
        return 1, *map(Integer.aligned, operand.row_strides)
    # These strides may follow the row count, so only a unit one is worth a kernel of its own.
    return Integer(operand.col_stride), *[1 if each == 1 else Integer(each) for each in operand.row_strides]


def _vector_stride(vector: Layout | None) -> Any:
    return 1 if vector is None or vector.col_stride == 1 else Integer(vector.col_stride)


class TritonRows(TritonImplementation[RowProblem]):
    holds_rows = True  # as against working on tiles of any width

    def decline(self, problem: RowProblem) -> Decline | None:
        return decline_erf(problem.activation, problem.dtype) or decline_extents(problem.rows, problem.width)

    def tile_widths(self, problem: RowProblem) -> list[int]:
        """The preferred one first. Idle lanes cost bandwidth, so 5120 is held as 5 × 1024, not as 8192."""
        width, whole = problem.width, power_of_two_at_least(problem.width)
        if width > MAX_ROW_IN_REGISTERS:
            return [8192, 2048]
        spare = width // 3 if whole in (1024, 2048) else width // 7
        splits = [whole >> halvings for halvings in range(4) if whole >> halvings >= 128]
        snug = next((cols for cols in splits if -width % cols <= spare), splits[-1] if splits else whole)
        return [snug] + [whole] * (snug != whole)

    def default_config(self, problem: RowProblem) -> str:
        cols = self.tile_widths(problem)[0]
        if 2 * cols < problem.width <= MAX_ROW_IN_REGISTERS and self.holds_rows:
            return Tile.of(cols, 1024 if cols == 128 else cols, 8).name
        return Tile.of(cols, 2048, 32 if cols == problem.width == 8192 and problem.other else 16).name

    def configs(self, problem: RowProblem) -> Sequence[str]:
        tiles = [
            Tile.of(cols, least_elements, per_thread)
            for cols in self.tile_widths(problem)
            for least_elements in (1024, 2048, 4096)
            for per_thread in (8, 16, 32)
        ]
        return list(dict.fromkeys([self.default_config(problem), *[tile.name for tile in tiles]]))

    def call(
        self, kernel: str, problem: RowProblem, config: str, inputs: Any, dtypes: Any, **scalars: Any
    ) -> Sequence[KernelCall]:
        """From the layouts of the kernel's inputs, and the dtypes of its outputs."""
        tile = Tile.named(config)
        chunks = math.ceil(problem.width / tile.cols)
        dependent = dependent_launch(problem.device)
        scalars |= {
            "row_count": Integer(problem.rows, bits=32),
            "width": extent(problem.width),
            "sizes": tuple(Integer(size, bits=32) for size in problem.row_sizes[:-1]),
            "x_strides": _strides(problem.x),
            "other_strides": _strides(problem.other),
            "weight_stride": _vector_stride(problem.weight),
            "bias_stride": _vector_stride(problem.bias),
            "eps": problem.eps,
            "scale": problem.scale,
            **activation_constants(problem.activation, problem.dtype, problem.device),
            "DEPENDENT": bool(dependent),
            "ROWS": tile.rows,
            "COLS": tile.cols,
            "CHUNKS": chunks if chunks <= MAX_CHUNKS and problem.width <= MAX_ROW_IN_REGISTERS else None,
        }
        programs = math.ceil(problem.rows / tile.rows) * (1 if self.holds_rows else chunks)
        call = caller(kernel, kernel, programs, problem.device, num_warps=tile.warps, **dependent)
        outputs = [Output(problem.shape, dtype) for dtype in dtypes]
        return [call(*inputs, outputs=outputs, varying=("row_count",), **scalars)]

    def resizer(self, problem: RowProblem, config: str, runs: Sequence[partial[Any]]) -> Resize | None:
        tile, width, run = Tile.named(config), problem.width, runs[0].func
        tiles_per_row = 1 if self.holds_rows else math.ceil(width / tile.cols)
        dtypes = [dtype for _, _, dtype in runs[0].args[-1]]

        def resized(sizes: Sizes, tensors: Tensors) -> Run:
            _, rows, leading, _ = sizes
            shape = (*leading, width)
            strides = (leading[1] * width, width, 1) if len(leading) == 2 else dense_strides(shape)
            outputs = [(shape, strides, dtype) for dtype in dtypes]
            return partial(run, -(-rows // tile.rows) * tiles_per_row, (rows,), (), outputs)

        return resized if len(problem.row_sizes) == 1 else None


class TritonBiasAct(TritonRows):
    entries = (("triton_kernels/bias_act.py", "bias_act"),)
    holds_rows = False

    def tile_widths(self, problem: RowProblem) -> list[int]:
        whole = power_of_two_at_least(problem.width)
        # The widest tile among those that waste the fewest lanes.
        return [min((min(whole, cols) for cols in (1024, 512, 256)), key=lambda cols: -problem.width % cols)]

    def kernel_calls(self, problem: RowProblem, config: str) -> Sequence[KernelCall]:
        return self.call(
            "bias_act", problem, config, [problem.x, problem.bias, problem.other], [problem.sum_dtype]
        )


class TritonNorm(TritonRows):
    entries = (("triton_kernels/norm.py", "norm"),)

    def kernel_calls(self, problem: RowProblem, config: str) -> Sequence[KernelCall]:
        adds, centred = problem.other is not None, problem.centred
        inputs = [problem.x, *[problem.other] * adds, problem.weight, *[problem.bias] * centred]
        outputs = [problem.dtype, problem.sum_dtype][: 1 + adds]
        absent = ["residual", "sums"] * (not adds) + ["bias"] * (not centred)
        flags = {"CENTRED": centred, "REFINED": problem.sum_dtype == torch.float32}
        return self.call("norm", problem, config, inputs, outputs, **flags, **dict.fromkeys(absent))


class TritonSoftmax(TritonRows):
    entries = (("triton_kernels/softmax.py", "softmax"),)

    def kernel_calls(self, problem: RowProblem, config: str) -> Sequence[KernelCall]:
        if problem.log:
            return self.call("softmax", problem, config, [problem.x], [problem.dtype], LOG=True, mask=None)
        return self.call("softmax", problem, config, [problem.x, problem.other], [problem.dtype], LOG=False)
