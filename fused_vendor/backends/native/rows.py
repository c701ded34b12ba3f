"""Norms and softmax on our own cluster kernels, which read a very wide row only once."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence

import torch

from fused_vendor import build
from fused_vendor.backends.abi import defines, fields
from fused_vendor.backends.backend import decline_extents
from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.op import Implementation, Launch
from fused_vendor.core.problems.rows import RowOperand, RowProblem
from fused_vendor.core.reasons import Decline

LEVELS = 4
STATISTICS_BYTES = 256
# A block of this size leaves room for others on its SM, whose loads fill the pause between its two passes.
PREFERRED_BLOCK_BYTES = 33 * 1024
# A row up to this size is better off whole in one block than waiting for a cluster.
LONE_BLOCK_BYTES = 65 * 1024
PREFETCHED_BYTES = 16 * 2**20  # more would leave L2 again before it is used
CONFIGS = {
    f"cluster{size}_t{threads}": (size, threads) for size in (1, 2, 4, 8) for threads in (128, 256, 512)
}


class Strides(ctypes.Structure):
    _fields_ = (("levels", ctypes.c_int64 * LEVELS), *fields(ctypes.c_int64, "col"))

    @classmethod
    def of(cls, operand: RowOperand | None) -> Strides:
        return cls() if operand is None else cls(operand.row_strides, operand.col_stride)


class RowParams(ctypes.Structure):
    """Mirrors cpp/native_fused/rows/rows.cuh."""

    _fields_ = (
        *fields(ctypes.c_int32, "rows", "width", "threads", "cluster", "pieces_per_block"),
        *fields(ctypes.c_int32, "levels", "prefetching_blocks"),
        ("sizes", ctypes.c_int32 * LEVELS),
        ("activation", ctypes.c_int32),
        *fields(ctypes.c_float, "eps", "scale"),
        *fields(ctypes.c_void_p, "x", "other", "weight", "bias", "out", "sums"),
        *fields(Strides, "x_strides", "other_strides"),
        *fields(ctypes.c_int64, "weight_stride", "bias_stride"),
    )


def _piece(problem: RowProblem) -> int:
    return 16 // problem.dtype.itemsize


def _pieces_per_block(problem: RowProblem, cluster: int) -> int:
    piece = _piece(problem)
    skew = piece - 1 if problem.width % piece else 0
    return math.ceil((problem.width + skew) / (piece * cluster))


def _is_aligned(problem: RowProblem) -> bool:
    piece = _piece(problem)
    operands = [each for each in (problem.x, problem.other, problem.weight, problem.bias) if each]
    row_strides = [stride for each in (problem.x, problem.other) if each for stride in each.row_strides]
    return all(length % piece == 0 for length in (problem.width, *row_strides)) and all(
        each.col_stride == 1 and each.alignment >= min(16, piece * each.dtype.itemsize) for each in operands
    )


class NativeRows(Implementation[RowProblem]):
    backend = "native"
    kernel: str
    inputs: Callable[[RowProblem], Sequence[str]]  # the field of RowParams that each tensor goes to
    held_dtype: Callable[[RowProblem], torch.dtype]  # what the row is kept as between the two passes

    def outputs(self, problem: RowProblem) -> dict[str, torch.dtype]:
        return {"out": problem.dtype}

    def block_bytes(self, problem: RowProblem, cluster: int) -> int:
        held = _pieces_per_block(problem, cluster) * _piece(problem) * self.held_dtype(problem).itemsize
        return STATISTICS_BYTES + held

    def decline(self, problem: RowProblem) -> Decline | None:
        if len(problem.row_sizes) > LEVELS:
            return Decline("unsupported_strides", f"at most {LEVELS} leading dimensions may be strided apart")
        if not self.configs(problem):
            return Decline("too_wide", "a row must fit in the shared memory of 8 blocks")
        return decline_extents(problem.rows, problem.width)

    def configs(self, problem: RowProblem) -> Sequence[str]:
        room = problem.device.shared_bytes
        return [name for name, (size, _) in CONFIGS.items() if self.block_bytes(problem, size) <= room]

    def default_config(self, problem: RowProblem) -> str:
        limits = {1: LONE_BLOCK_BYTES, 4: PREFERRED_BLOCK_BYTES}
        size = next((size for size, limit in limits.items() if self.block_bytes(problem, size) <= limit), 8)
        pieces = _pieces_per_block(problem, size)
        return f"cluster{size}_t{128 if pieces <= 1024 else 256 if pieces <= 3072 else 512}"

    def prepare(self, problem: RowProblem, config: str) -> Launch:
        cluster, threads = CONFIGS[config]
        params = RowParams(
            problem.rows,
            problem.width,
            threads,
            cluster,
            _pieces_per_block(problem, cluster),
            len(problem.row_sizes),
            PREFETCHED_BYTES // (16 * _pieces_per_block(problem, cluster)),
            problem.row_sizes,
            ACTIVATIONS.index(problem.activation),
            problem.eps,
            problem.scale,
            x_strides=Strides.of(problem.x),
            other_strides=Strides.of(problem.other),
            weight_stride=problem.weight.col_stride if problem.weight else 0,
            bias_stride=problem.bias.col_stride if problem.bias else 0,
        )
        shape = (..., problem.width) if problem.shape else ()  # a tensor with no dimensions is one row
        run = build.launcher(
            self.builds(problem, config)[0],
            params,
            inputs=self.inputs(problem),
            outputs={name: (shape, dtype) for name, dtype in self.outputs(problem).items()},
            rows="rows" if shape else None,
            device_index=problem.device.index,
        )
        launch = Launch(run, self.kernel)
        return launch.at_any_size() if len(problem.row_sizes) == 1 else launch


def _spec(source: str, **values: object) -> build.BuildSpec:
    values = {name: dtype_name(v) if isinstance(v, torch.dtype) else v for name, v in values.items()}
    words = [name if value is True else str(value) for name, value in values.items() if value]
    return build.BuildSpec(
        "_".join(["native", source, *words]), f"native_fused/rows/{source}.cu", "sm_90a", defines(**values)
    )


class NativeNorm(NativeRows):
    kernel = "cluster_norm"
    entries = (("cpp/native_fused/rows/norm.cu", kernel),)

    def inputs(self, problem: RowProblem) -> Sequence[str]:
        return "x", *["other"] * bool(problem.other), "weight", *["bias"] * problem.centred

    def held_dtype(self, problem: RowProblem) -> torch.dtype:
        return problem.sum_dtype

    def outputs(self, problem: RowProblem) -> dict[str, torch.dtype]:
        return super().outputs(problem) | ({"sums": problem.sum_dtype} if problem.other else {})

    def builds(self, problem: RowProblem, config: str) -> Sequence[build.BuildSpec]:
        spec = _spec(
            "norm",
            aligned=_is_aligned(problem),
            centred=problem.centred,
            has_residual=problem.other is not None,
            dtype=problem.dtype,
            sum_dtype=problem.sum_dtype,
            weight_dtype=(problem.weight or problem.x).dtype,
            bias_dtype=(problem.bias or problem.x).dtype,
        )
        return [spec]


class NativeSoftmax(NativeRows):
    kernel = "cluster_softmax"
    entries = (("cpp/native_fused/rows/softmax.cu", kernel),)

    def inputs(self, problem: RowProblem) -> Sequence[str]:
        return ("x",) if problem.log else ("x", "other")

    def holds_x(self, problem: RowProblem) -> bool:
        additive = problem.other is not None and problem.other.dtype != torch.bool
        return not additive and ctypes.c_float(problem.scale).value > 0

    def held_dtype(self, problem: RowProblem) -> torch.dtype:
        return problem.dtype if self.holds_x(problem) else torch.float32

    def builds(self, problem: RowProblem, config: str) -> Sequence[build.BuildSpec]:
        mask = problem.other
        spec = _spec(
            "softmax",
            aligned=_is_aligned(problem),
            log=problem.log,
            dtype=problem.dtype,
            holds_x=self.holds_x(problem),
            has_mask=mask is not None,
            mask_dtype=mask.dtype if mask and mask.dtype != torch.bool else "boolean",
        )
        return [spec]
