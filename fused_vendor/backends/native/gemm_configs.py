"""The configurations of the two native GEMM kernels, and how each is built."""

from __future__ import annotations

import ctypes
import functools
import math
from dataclasses import dataclass

from fused_vendor.backends.abi import GemmParams, defines, fields
from fused_vendor.build import BuildSpec
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.problems.gemm import GemmProblem

BLOCK_K = 64
ROW_BYTES = 2 * BLOCK_K
# About what DRAM delivers between two launches. More would evict weights before they are used.
STREAMING_PREFETCH_BYTES = 6 * 2**20


class TiledParams(ctypes.Structure):
    _fields_ = (("gemm", GemmParams), *fields(ctypes.c_int32, "fetch_ahead"))


class StreamingParams(ctypes.Structure):
    _fields_ = (
        ("gemm", GemmParams),
        *fields(ctypes.c_int32, "splits", "stages", "prefetch_steps", "trigger_lead"),
    )


def _spec(problem: GemmProblem, name: str, source: str, **values: object) -> BuildSpec:
    dtype = dtype_name(problem.dtype)
    name = f"native_{name}_{dtype}" + "_kn" * problem.transposed_weight + "_gated" * problem.gated
    values |= {"dtype": dtype, "transposed_weight": problem.transposed_weight, "gated": problem.gated}
    return BuildSpec(name, f"native_fused/{source}", "sm_90a", defines(**values))


def straddles_lines(problem: GemmProblem) -> bool:
    """Whether a step's piece of a weight's row lies in two cache lines."""
    return max(problem.weight.row_stride, problem.weight.col_stride) % BLOCK_K != 0


def needs_general_epilogue(problem: GemmProblem) -> bool:
    return not (
        problem.has_aligned_output
        and (problem.residual is None or problem.residual.is_aligned_row_major(problem.n))
        and (problem.scale is None or problem.scale.has_aligned_rows(4))
    )


@dataclass(frozen=True)
class Tiled:
    """cpp/native_fused/gemm_tiled.cu. When gated, `tile_n` counts gate and up columns together."""

    schedule: str  # "pingpong" or "cooperative"
    tile_m: int
    tile_n: int
    cluster_m: int = 1
    cluster_n: int = 1

    kernel = "tiled_gemm"

    @functools.cached_property
    def name(self) -> str:
        return f"{self.schedule}_{self.tile_m}x{self.tile_n}_c{self.cluster_m}x{self.cluster_n}"

    @property
    def tile_area(self) -> int:
        return self.tile_m * self.tile_n

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    def out_width(self, problem: GemmProblem) -> int:
        return self.tile_n // len(problem.weights)

    def suits(self, problem: GemmProblem) -> bool:
        accumulators = self.tile_area // (128 if self.schedule == "pingpong" else 256)
        general = needs_general_epilogue(problem)
        if general and accumulators > 128:
            return False  # that epilogue needs registers of its own
        if problem.has_fp32_out and self.tile_area > 128 * 256:
            return False  # a block's last results would not fit in its stages
        step = 64 if problem.transposed_weight else 32 if general or problem.has_fp32_out else 16
        return self.out_width(problem) % step == 0

    def spec(self, problem: GemmProblem) -> BuildSpec:
        general = needs_general_epilogue(problem)
        fp32_out = problem.has_fp32_out and not general
        return _spec(
            problem,
            self.name + "_general" * general + "_fp32out" * fp32_out,
            "gemm_tiled.cu",
            pingpong=self.schedule == "pingpong",
            tile_m=self.tile_m,
            mma_n=self.tile_n,
            cluster_m=self.cluster_m,
            cluster_n=self.cluster_n,
            general_epilogue=general,
            fp32_out=fp32_out,
        )

    def params(self, problem: GemmProblem) -> ctypes.Structure:
        """A short call waits on latency, and gains from fetching ahead. A long one pays in power."""
        rounds = math.ceil(self.blocks(problem) / problem.device.sm_count)
        is_short = rounds <= 2 and rounds * problem.k <= 8192
        return TiledParams(GemmParams.of(problem), problem.m > 256 and is_short)

    def blocks(self, problem: GemmProblem) -> int:
        """One for each tile, though a block takes several in turn."""
        rows = math.ceil(problem.m / (self.tile_m * self.cluster_m))
        cols = math.ceil(problem.n / (self.out_width(problem) * self.cluster_n))
        return rows * cols * self.cluster_size


@dataclass(frozen=True)
class Streaming:
    """cpp/native_fused/gemm_streaming.cu. When gated, `weight_rows` counts gate and up rows together."""

    tokens: int
    weight_rows: int
    splits: int

    kernel = "streaming_gemm"

    @functools.cached_property
    def name(self) -> str:
        return f"streaming_{self.tokens}x{self.weight_rows}_k{self.splits}"

    @property
    def tile_area(self) -> int:
        return self.tokens * self.weight_rows

    def out_width(self, problem: GemmProblem) -> int:
        return self.weight_rows // len(problem.weights)

    def suits(self, problem: GemmProblem) -> bool:
        return self.out_width(problem) >= 64 and self.splits <= -(-problem.k // BLOCK_K)

    def spec(self, problem: GemmProblem) -> BuildSpec:
        name = f"streaming_{self.tokens}x{self.weight_rows}"
        return _spec(problem, name, "gemm_streaming.cu", mma_n=self.tokens, weight_rows=self.weight_rows)

    def params(self, problem: GemmProblem) -> ctypes.Structure:
        steps = math.ceil(problem.k / (BLOCK_K * self.splits))
        shared_bytes = 160 * 1024 if self.blocks_per_sm(problem) == 1 else 112 * 1024
        stages = min(steps, shared_bytes // ((self.tokens + self.weight_rows) * ROW_BYTES))
        resident = min(self.blocks(problem), problem.device.sm_count * self.blocks_per_sm(problem))
        prefetch_steps = min(
            16, max(2, STREAMING_PREFETCH_BYTES // (resident * self.weight_rows * ROW_BYTES))
        )
        trigger_lead = 12 if self.splits == 1 else 4
        return StreamingParams(GemmParams.of(problem), self.splits, stages, prefetch_steps, trigger_lead)

    def blocks_per_sm(self, problem: GemmProblem) -> int:
        """A block that takes all of K does best with a whole SM's memory for loads in flight, unless that
        would leave room for only some blocks of the next launch.
        """
        crowds_next = 0.5 < self.blocks(problem) / problem.device.sm_count <= 1
        return 1 if self.splits == 1 and not crowds_next else 2

    def blocks(self, problem: GemmProblem) -> int:
        return (
            math.ceil(problem.m / self.tokens) * math.ceil(problem.n / self.out_width(problem)) * self.splits
        )


Config = Tiled | Streaming

TILED = (
    Tiled("pingpong", 128, 208, 2, 1),
    Tiled("pingpong", 128, 192, 2, 1),
    Tiled("pingpong", 128, 192, 1, 2),
    Tiled("pingpong", 192, 128, 1, 2),
    Tiled("pingpong", 192, 96, 1, 2),
    Tiled("pingpong", 128, 176, 2, 1),
    Tiled("pingpong", 128, 160, 2, 1),
    Tiled("pingpong", 128, 128, 2, 1),
    Tiled("pingpong", 64, 192, 2, 1),
    Tiled("pingpong", 64, 128, 2, 2),
    Tiled("pingpong", 64, 128, 2, 1),
    Tiled("pingpong", 64, 128, 1, 1),
    Tiled("pingpong", 64, 96, 2, 1),
    Tiled("pingpong", 64, 96, 1, 1),
    Tiled("pingpong", 64, 64, 2, 1),
    Tiled("pingpong", 64, 64, 1, 1),
    Tiled("cooperative", 128, 256, 2, 1),
    Tiled("cooperative", 128, 256, 1, 2),
    Tiled("cooperative", 256, 128, 1, 2),
    Tiled("cooperative", 256, 160, 1, 2),
    Tiled("cooperative", 128, 224, 2, 1),
    Tiled("cooperative", 128, 192, 1, 1),
    Tiled("cooperative", 128, 160, 2, 1),
    Tiled("cooperative", 128, 128, 2, 1),
    Tiled("cooperative", 128, 128, 1, 1),
    Tiled("cooperative", 128, 96, 1, 1),
    Tiled("cooperative", 128, 64, 2, 4),
    Tiled("cooperative", 128, 64, 2, 2),
    Tiled("cooperative", 128, 64, 1, 2),
)
STREAMING = tuple(
    Streaming(tokens, weight_rows, splits)
    for tokens in (16, 32, 64)
    for weight_rows in (64, 128)
    for splits in (1, 2, 3, 4, 6, 8)
)
_ALL: tuple[Config, ...] = (*TILED, *STREAMING)
CONFIGS = {config.name: config for config in _ALL}
