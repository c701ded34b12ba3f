"""`linear` as one CUTLASS kernel. The epilogue is compiled in, so each kind of epilogue is its own build."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

from fused_vendor.backends import abi
from fused_vendor.backends.gemm import GemmImplementation
from fused_vendor.build import BuildSpec
from fused_vendor.core.activations import ACTIVATIONS
from fused_vendor.core.checks import dtype_name
from fused_vendor.core.layouts import Layout
from fused_vendor.core.op import Launch, Variant
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.reasons import Decline

MAX_GRID_YZ = 65535
# An epilogue that nothing hides takes as long as this much more K.
EPILOGUE_AS_DEPTH = 320


@dataclass(frozen=True)
class Config:
    schedule: str  # "pingpong" or "cooperative" on Hopper, or "sm80"
    tile_m: int
    tile_n: int
    cluster_m: int = 1
    cluster_n: int = 1

    @property
    def name(self) -> str:
        cluster = "" if self.schedule == "sm80" else f"_c{self.cluster_m}x{self.cluster_n}"
        return f"{self.schedule}_{self.tile_m}x{self.tile_n}{cluster}"


CONFIGS = {
    config.name: config
    for config in (
        Config("pingpong", 128, 192, 2, 1),
        Config("pingpong", 128, 128, 2, 1),
        Config("cooperative", 128, 256, 2, 1),
        Config("pingpong", 64, 64),
        Config("sm80", 128, 128),
        Config("sm80", 128, 256),
    )
}


def _in_batches(layout: Layout, problem: GemmProblem) -> Layout:
    rows = problem.batch_rows
    stride = layout.batch_stride if layout.batch_rows else rows * layout.row_stride
    return replace(layout, batch_rows=rows, batch_stride=stride)


def decline_epilogue(problem: GemmProblem) -> Decline | None:
    scale, residual = problem.scale, problem.residual
    extras = [layout for layout in (problem.bias, scale, residual) if layout]
    if not (problem.has_aligned_output and all(layout.has_aligned_rows() for layout in extras)):
        return Decline("unaligned", "the rows of every operand must be contiguous and 16-byte aligned")
    rows = problem.batch_rows
    if (
        any(layout.batch_rows not in (0, rows) for layout in extras)
        or (scale and scale.row_stride and 1 not in (rows, problem.m))
        or (residual and residual.row_stride < problem.n)
    ):
        return Decline("unsupported_broadcast", "it needs one scale per batch and one residual per row")
    return None


class CutlassGemm(GemmImplementation):
    backend = "cutlass"
    operands: ClassVar[tuple[str, ...]] = ("x", "weight", "out", "bias", "scale", "residual")
    entries: tuple[tuple[str, str], ...] = (
        ("cpp/cutlass_fused/gemm_sm90.cu", "Kernel"),
        ("cpp/cutlass_fused/gemm_sm80.cu", "Kernel"),
    )
    params: ClassVar[Any] = abi.extended(abi.GemmParams, ("batches", ctypes.c_int64))
    table: ClassVar[dict[str, Config]] = CONFIGS

    def decline_known(self, problem: GemmProblem) -> Decline | None:
        if decline := abi.decline_for_tensor_cores(problem):
            return decline
        if problem.k % 8:
            return Decline("unaligned", "K must be a multiple of 8")
        if decline := decline_epilogue(problem):
            return decline
        return None if self.configs(problem) else Decline("too_large", "the grid would be too large")

    def configs(self, problem: GemmProblem) -> Sequence[str]:
        def suits(config: Config) -> bool:
            if config.schedule != "sm80":
                return problem.device.is_hopper
            return max(problem.m // problem.batch_rows, math.ceil(problem.n / config.tile_n)) <= MAX_GRID_YZ

        return [name for name, config in self.table.items() if suits(config)]

    def default_config(self, problem: GemmProblem) -> str:
        if not problem.device.is_hopper:
            return "sm80_128x128"

        def cost(name: str) -> float:
            config = self.table[name]
            tiles = math.ceil(problem.m / (config.tile_m * config.cluster_m)) * config.cluster_m
            waves = math.ceil(tiles * math.ceil(problem.n / config.tile_n) / problem.device.sm_count)
            # A tile pays for its products and for the operands that it loads.
            tile = config.tile_m * config.tile_n + 48 * (config.tile_m + config.tile_n)
            exposed_epilogue = EPILOGUE_AS_DEPTH * (config.schedule == "cooperative")
            return waves * tile * (problem.k + exposed_epilogue)

        return min((name for name in self.table if not name.startswith("sm80")), key=cost)

    def builds(self, problem: GemmProblem, config: str) -> Sequence[BuildSpec]:
        chosen = self.table[config]
        features = {
            str(problem.activation): problem.activation,
            "scale": problem.scale,
            "residual": problem.residual,
            "fp32": problem.has_fp32_out,
        }
        weight = problem.weight_format
        stored_as = [weight.name] if weight.name else weight.words
        words = ["cutlass", config, dtype_name(problem.dtype), *stored_as, *filter(features.get, features)]
        macros = abi.gemm_defines(
            dtype=problem.dtype,
            **({weight.name: True} if weight.name else {}),
            out_dtype=problem.out.dtype,
            transposed_weight=weight.transposed,
            activation=ACTIVATIONS.index(problem.activation),
            has_scale=problem.scale is not None,
            has_residual=problem.residual is not None,
            pingpong=chosen.schedule == "pingpong",
            tile_m=chosen.tile_m,
            tile_n=chosen.tile_n,
            cluster_m=chosen.cluster_m,
            cluster_n=chosen.cluster_n,
        )
        source, arch = ("gemm_sm80.cu", "sm_80") if chosen.schedule == "sm80" else ("gemm_sm90.cu", "sm_90a")
        return [BuildSpec("_".join(words), f"cutlass_fused/{source}", arch, macros, needs=("cutlass",))]

    def variant_of(self, problem: GemmProblem, config: str | None) -> Variant | None:
        # Every tile's height is a multiple of 64.
        default = lru_cache(1024)(lambda m: self.default_config(replace(problem, out_shape=(m, problem.n))))
        return None if config is None else lambda sizes: default(-(-sizes[1] // 64) * 64)

    def prepare(self, problem: GemmProblem, config: str) -> Launch:
        batches = problem.m // problem.batch_rows
        matrices = ("x", "out", "scale", "residual", "x_scale")
        batched: dict[str, Any] = {
            name: _in_batches(layout, problem)
            for name, layout in problem.operands.items()
            if name in matrices
        }
        params = self.params(replace(problem, **batched) if batches > 1 else problem, batches=batches)
        kernel = "cutlass_sm80_evt" if self.table[config].schedule == "sm80" else "cutlass_sm90_evt"
        (spec,) = self.builds(problem, config)
        any_rows = batches == 1 and not problem.x_scale  # with one row, that scale's stride is not known
        launch = Launch(abi.gemm_launcher(spec, params, problem, any_rows=any_rows), kernel)
        return launch.at_any_size() if any_rows else launch
