"""The configurations of the two native GEMM kernels, and how each is built."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import dataclass

from fused_vendor.backends.abi import GemmParams, defines, fields
from fused_vendor.build import BuildSpec
from fused_vendor.checks import dtype_name
from fused_vendor.problems.gemm import GemmProblem

BLOCK_K = 64


class TiledParams(ctypes.Structure):
    _fields_ = (
        ("gemm", GemmParams),
        *fields(ctypes.c_int32, "band_rows", "p", "l", "h", "pr", "mb"),
        ("trace", ctypes.c_uint64),
    )


class StreamingParams(ctypes.Structure):
    _fields_ = (
        ("gemm", GemmParams),
        *fields(
            ctypes.c_int32, "splits", "stages", "prefetch_steps", "trigger_lead", "evict_first", "lookahead"
        ),
    )


def _spec(problem: GemmProblem, name: str, source: str, **values: object) -> BuildSpec:
    dtype = dtype_name(problem.dtype)
    name = f"native_{name}_{dtype}" + "_kn" * problem.transposed_weight + "_gated" * problem.gated
    values |= {"dtype": dtype, "transposed_weight": problem.transposed_weight, "gated": problem.gated}
    return BuildSpec(name, f"native_fused/{source}", "sm_90a", defines(**values))


def needs_general_epilogue(problem: GemmProblem) -> bool:
    return not (
        problem.out.dtype == problem.dtype
        and problem.has_aligned_output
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
    band_rows: int = 2048
    prefetch_steps: int = 4
    serpentine: int = 0
    hints: int = 0
    promotion: int = 0
    max_blocks: int = 0

    kernel = "tiled_gemm"

    @functools.cached_property
    def name(self) -> str:
        return f"{self.schedule}_{self.tile_m}x{self.tile_n}_c{self.cluster_m}x{self.cluster_n}"

    @property
    def tile_area(self) -> int:
        return self.tile_m * self.tile_n

    def out_width(self, problem: GemmProblem) -> int:
        return self.tile_n // len(problem.weights)

    def suits(self, problem: GemmProblem) -> bool:
        accumulators = self.tile_area // (128 if self.schedule == "pingpong" else 256)
        if needs_general_epilogue(problem) and (accumulators > 128 or self.out_width(problem) % 32):
            return False  # that epilogue needs registers of its own
        return self.out_width(problem) % (64 if problem.transposed_weight else 16) == 0

    def spec(self, problem: GemmProblem) -> BuildSpec:
        general = needs_general_epilogue(problem)
        return _spec(
            problem,
            self.name + "_general" * general,
            "gemm_tiled.cu",
            pingpong=self.schedule == "pingpong",
            tile_m=self.tile_m,
            mma_n=self.tile_n,
            cluster_m=self.cluster_m,
            cluster_n=self.cluster_n,
            general_epilogue=general,
        )

    def params(self, problem: GemmProblem) -> ctypes.Structure:
        return TiledParams(
            GemmParams.of(problem),
            self.band_rows,
            self.prefetch_steps,
            self.serpentine,
            self.hints,
            self.promotion,
            self.max_blocks,
        )


@dataclass(frozen=True)
class Streaming:
    """cpp/native_fused/gemm_streaming.cu. When gated, `weight_rows` counts gate and up rows together."""

    tokens: int
    weight_rows: int
    splits: int
    shared_kib: int = 112
    prefetch_steps: int = 4
    trigger_lead: int = 4
    evict_first: bool = True
    promotion: int = 3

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
        stage_bytes = (self.tokens + self.weight_rows) * BLOCK_K * 2
        steps = -(-problem.k // (BLOCK_K * self.splits))
        stages = min(steps, self.shared_kib * 1024 // stage_bytes)
        tuning = (
            self.splits,
            stages,
            self.prefetch_steps,
            self.trigger_lead,
            self.evict_first,
            self.promotion,
        )
        return StreamingParams(GemmParams.of(problem), *tuning)


Config = Tiled | Streaming

TILED = (
    Tiled("pingpong", 128, 192, 2, 1),
    Tiled("pingpong", 128, 208, 2, 1),
    Tiled("pingpong", 128, 176, 2, 1),
    Tiled("pingpong", 128, 160, 2, 1),
    Tiled("pingpong", 128, 128, 2, 1),
    Tiled("pingpong", 192, 128, 1, 2),
    Tiled("pingpong", 128, 192, 1, 2),
    Tiled("pingpong", 128, 208, 1, 2),
    Tiled("pingpong", 128, 96, 2, 1),
    Tiled("cooperative", 128, 128, 1, 2),
    Tiled("cooperative", 128, 128, 1, 1),
    Tiled("pingpong", 64, 64, 2, 1),
    Tiled("pingpong", 64, 96, 2, 1),
    Tiled("cooperative", 128, 256, 1, 2),
    Tiled("cooperative", 256, 128, 2, 1),
    Tiled("pingpong", 64, 256, 2, 1),
    Tiled("pingpong", 64, 128, 2, 1),
    Tiled("pingpong", 64, 64, 1, 1),
    Tiled("cooperative", 128, 256, 2, 1),
    Tiled("cooperative", 256, 128, 1, 2),
    Tiled("cooperative", 256, 192, 1, 2),
    Tiled("cooperative", 256, 160, 1, 2),
    Tiled("cooperative", 128, 192, 2, 1),
    Tiled("cooperative", 128, 128, 2, 1),
    Tiled("cooperative", 128, 96, 1, 2),
    Tiled("cooperative", 128, 64, 1, 2),
    Tiled("cooperative", 128, 32, 1, 2),
)
STREAMING = tuple(
    Streaming(tokens, weight_rows, splits)
    for tokens in (16, 32, 64, 128)
    for weight_rows in (64, 128)
    for splits in (1, 2, 3, 4, 6, 8)
)
CONFIGS: dict[str, Config] = {config.name: config for config in (*TILED, *STREAMING)}
