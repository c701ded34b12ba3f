"""The configurations of the two native GEMM kernels, and how each is built."""

import ctypes
import functools
import re
from dataclasses import dataclass
from typing import Any

from fused_vendor.backends.abi import extended, fields, gemm_defines
from fused_vendor.build import BuildSpec
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.problems.gemm import GemmProblem

BLOCK_K = 64
ROW_BYTES = 2 * BLOCK_K
# With more sums than this, a thread has no registers left to move a result that TMA cannot.
MOST_SUMS_TO_MOVE = 192
# How many teams take tiles in turn, and how many warpgroups each has.
SCHEDULES = {"pingpong": (2, 1), "cooperative": (1, 2), "doubles": (2, 2)}
# FP8 weights are widened for the warps' own matrix instruction, which keeps up with DRAM up to here.
MOST_FP8_TOKENS = 32
# Over this, the tiled kernel is faster if x is quantised at no cost: by the caller, or by the norm before it.
MOST_QUANTIZED_TOKENS = 16


def is_fp8(problem: GemmProblem) -> bool:
    return problem.weight_format.name == "fp8"


def scales_by_step(problem: GemmProblem) -> bool:
    """Whether the sums of an FP8 x are scaled after each step of K, and not only at the end."""
    return problem.x_scheme == "group" or problem.weight_scheme == "block"


def _fp8_words_and_macros(problem: GemmProblem) -> tuple[list[str], dict[str, object]]:
    by_block, is_fp8_x = problem.weight_scheme == "block", problem.x_scale is not None
    x_by_step = is_fp8_x and scales_by_step(problem)
    words = ["fp8", "block" if by_block else "row", *["xgroup" if x_by_step else "xrow"] * is_fp8_x]
    return words, {
        "scaled": True,
        "x_dtype": problem.x.dtype,
        "x_by_step": x_by_step,
        "weights_by_step": by_block,
    }


def _spec(problem: GemmProblem, name: str, source: str, **values: object) -> BuildSpec:
    weight = problem.weight_format
    format_words, scaling = _fp8_words_and_macros(problem) if is_fp8(problem) else (weight.words, {})
    words = ["native", name, dtype_name(problem.dtype), *format_words, *["gated"] * problem.gated]
    macros = gemm_defines(
        input_dtype=weight.dtype,
        dtype=problem.dtype,
        transposed_weight=weight.transposed,
        gated=problem.gated,
        **scaling,
        **values,
    )
    return BuildSpec("_".join(words), f"native_fused/gemm/{source}", "sm_90a", macros)


def depth_of(problem: GemmProblem) -> int:
    """K in 16-bit elements. A step of FP8 has twice the elements, and the same bytes and time."""
    return -(-problem.k * problem.weight_format.bits // 16)


def straddles_lines(problem: GemmProblem) -> bool:
    """Whether a step's piece of a weight's row lies in two cache lines."""
    weight = problem.weight
    return max(weight.row_stride, weight.col_stride) * weight.dtype.itemsize % ROW_BYTES != 0


def moves_by_threads(problem: GemmProblem) -> bool:
    """Whether the tiled kernel must take its slower way with the result, the residual or the scale."""
    return not (
        problem.has_aligned_output
        and (problem.residual is None or problem.residual.is_aligned_row_major(problem.n))
        and (problem.scale is None or problem.scale.has_aligned_rows(4))
    )


def form_of(problem: GemmProblem) -> str:
    """Each form of a tile is a build of its own."""
    kind = "gated" if problem.gated else "fp32out" if problem.has_fp32_out else "plain"
    return kind if is_fp8(problem) else "_".join([kind, *problem.weight_format.words])


@dataclass(frozen=True)
class Tiled:
    """cpp/native_fused/gemm/tiled.cu. When gated, `tile_n` counts gate and up columns together."""

    schedule: str  # one of SCHEDULES
    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int

    kernel = "tiled_gemm"

    @classmethod
    def named(cls, name: str) -> "Tiled":
        return cls(name.split("_")[0], *map(int, re.findall(r"\d+", name)))

    @functools.cached_property
    def tile(self) -> str:
        """The part of the name that picks the build. The cluster is only an argument."""
        return f"{self.schedule}_{self.tile_m}x{self.tile_n}"

    @functools.cached_property
    def name(self) -> str:
        return f"{self.tile}_c{self.cluster_m}x{self.cluster_n}"

    @property
    def has_usual_cluster(self) -> bool:
        return f"{self.cluster_m}x{self.cluster_n}" in TILES[self.tile][1]

    def suits(self, problem: GemmProblem) -> bool:
        sums_per_thread = self.tile_m * self.tile_n // (128 * SCHEDULES[self.schedule][1])
        if sums_per_thread > MOST_SUMS_TO_MOVE and moves_by_threads(problem):
            return False
        form = form_of(problem)
        return form in (FP8_TILES.get(self.tile, "") if is_fp8(problem) else TILES[self.tile][0]).split()

    def spec(self, problem: GemmProblem) -> BuildSpec:
        return _spec(
            problem,
            self.tile + "_fp32out" * problem.has_fp32_out,
            "tiled.cu",
            teams=SCHEDULES[self.schedule][0],
            groups_per_team=SCHEDULES[self.schedule][1],
            tile_m=self.tile_m,
            mma_n=self.tile_n,
            out_dtype=problem.out.dtype,
        )

    def params(self, base: Any, *arguments: Any, **values: Any) -> Any:
        """`base` is the structure of the kernel's job, and the rest is for its constructor."""
        high, wide = self.cluster_m.bit_length() - 1, self.cluster_n.bit_length() - 1
        structure = extended(base, *fields(ctypes.c_int32, "cluster_log_high", "cluster_log_wide"))
        return structure(*arguments, **values, cluster_log_high=high, cluster_log_wide=wide)


@dataclass(frozen=True)
class Streaming:
    """cpp/native_fused/gemm/streaming.cu. When gated, `weight_rows` counts gate and up rows together."""

    tokens: int
    weight_rows: int
    splits: int

    kernel = "streaming_gemm"

    @functools.cached_property
    def tile(self) -> str:
        return f"streaming_{self.tokens}x{self.weight_rows}"

    @functools.cached_property
    def name(self) -> str:
        return f"{self.tile}_k{self.splits}"

    def _most_fp8_tokens(self, problem: GemmProblem) -> int:
        """Scaling by step leaves registers only for a 16-bit x and 64 columns."""
        is_lean = problem.x_scale is None and self.weight_rows == 64 * len(problem.weights)
        return MOST_FP8_TOKENS if is_lean or not scales_by_step(problem) else 16

    def suits(self, problem: GemmProblem) -> bool:
        if is_fp8(problem) and (
            self.tokens > self._most_fp8_tokens(problem) or not problem.x.is_aligned_row_major(problem.k)
        ):
            return False
        return self.weight_rows >= 64 * len(problem.weights) and self.splits <= -(
            -depth_of(problem) // BLOCK_K
        )

    def spec(self, problem: GemmProblem) -> BuildSpec:
        return _spec(problem, self.tile, "streaming.cu", mma_n=self.tokens, weight_rows=self.weight_rows)

    def params(self, base: Any, *arguments: Any, **values: Any) -> Any:
        return extended(base, ("splits", ctypes.c_int64))(*arguments, **values, splits=self.splits)


Config = Tiled | Streaming

# For each tile: the forms that it is built in, and the clusters that are worth trying at any size. A build
# takes seconds, so a form has only the tiles that would be missed on the stored timings.
TILES = {
    "pingpong_128x208": ("plain", "2x1"),
    "pingpong_128x192": ("plain gated plain_kn", "2x1 1x2"),
    "pingpong_192x128": ("plain gated fp32out plain_kn gated_kn fp32out_kn", "1x2"),
    "pingpong_128x160": ("plain", "2x1"),
    "pingpong_128x128": ("plain", "2x1"),
    "pingpong_64x128": ("plain gated fp32out plain_kn gated_kn fp32out_kn", "1x1 2x1 2x2"),
    "pingpong_64x96": ("plain gated", "1x1 2x1"),
    "pingpong_64x64": ("plain fp32out plain_kn", "1x1 2x1"),
    "doubles_128x128": ("plain", "1x2"),
    "cooperative_128x256": ("plain fp32out plain_kn", "2x1 1x2"),
    "cooperative_256x128": ("plain gated", "1x2"),
    "cooperative_256x160": ("gated", "1x2"),
    "cooperative_128x224": ("plain gated", "2x1"),
    "cooperative_128x192": ("plain", "1x1"),
    "cooperative_128x160": ("plain gated", "2x1"),
    "cooperative_128x128": ("plain gated fp32out plain_kn gated_kn fp32out_kn", "1x1 2x1"),
    "cooperative_128x96": ("plain", "1x1"),
    "cooperative_128x80": ("plain", ""),
    "cooperative_128x64": ("plain", "1x2 2x2 2x4"),
}
# The same for FP8, where every sum takes a second register while its step of K runs.
FP8_TILES = {
    "pingpong_64x128": "plain gated",
    "pingpong_64x64": "plain",
    "cooperative_256x128": "plain gated",
    "cooperative_128x128": "plain gated fp32out",
}
CLUSTERS = ("1x1", "2x1", "1x2", "2x2", "1x4", "2x4")
TILED = tuple(Tiled.named(f"{tile}_c{each}") for tile in TILES for each in CLUSTERS)
STREAMING = tuple(
    Streaming(tokens, weight_rows, splits)
    for tokens in (16, 32, 64)
    for weight_rows in (64, 128)
    for splits in (1, 2, 3, 4, 6, 8)
)
COLUMNS: tuple[Config, ...] = (*TILED, *STREAMING)
CONFIGS = {config.name: config for config in COLUMNS}
