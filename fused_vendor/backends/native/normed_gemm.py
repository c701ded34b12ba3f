"""A GEMM whose epilogue ends in a norm. See cpp/native_fused/gemm/tiled_normalizing.cu."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import replace

from fused_vendor import build
from fused_vendor.backends.abi import GemmParams, decline_for_tensor_cores, defines, extended, fields
from fused_vendor.backends.native.gemm_configs import CONFIGS, Tiled, moves_by_threads
from fused_vendor.core.op import Implementation, Launch
from fused_vendor.core.problems.gemm import NormedGemmProblem
from fused_vendor.core.reasons import Decline

SOURCE = "native_fused/gemm/tiled_normalizing.cu"
# Of those that keep the GPU equally busy, the earlier is faster.
NAMES = ("pingpong_128x192_c2x1", "pingpong_192x128_c1x2", "pingpong_128x192_c1x2")
# A row's blocks run at once, or else the kernel runs twice. A usual green context has at least this many SMs.
MOST_BLOCKS = 8
MOMENTS_BYTES = 8
_PARAMS = extended(GemmParams, *fields(ctypes.c_void_p, "norm_weight", "norm_bias"), ("eps", ctypes.c_double))


def _blocks_across(tiling: Tiled, width: int) -> int:
    return width // tiling.tile_n * tiling.cluster_m


def tilings(width: int) -> list[Tiled]:
    """Those that cut rows of this width into a few whole tiles."""
    return [
        each
        for each in map(Tiled.named, NAMES)
        if width % (each.tile_n * each.cluster_n) == 0 and 0 < _blocks_across(each, width) <= MOST_BLOCKS
    ]


def busy_share(tiling: Tiled, rows: int, width: int, sm_count: int) -> float:
    """Of the GPU's blocks over all rounds, the part that has a tile's work to do."""
    rows_at_once = max(1, sm_count // _blocks_across(tiling, width)) * tiling.cluster_m * tiling.tile_m
    return rows * width / (math.ceil(rows / rows_at_once) * sm_count * tiling.tile_m * tiling.tile_n)


class NativeNormedGemm(Implementation[NormedGemmProblem]):
    backend = "native"
    entries = ((f"cpp/{SOURCE}", Tiled.kernel),)

    def decline(self, problem: NormedGemmProblem) -> Decline | None:
        product = problem.product
        if product.residual is None or product.has_fp32_out:
            return Decline("unsupported_operand", "there must be a residual, in x's dtype")
        if moves_by_threads(product) or not all(each.has_aligned_rows(4) for each in problem.vectors):
            return Decline(
                "unaligned", "the residual, the scale and the norm's vectors must have aligned rows"
            )
        if declined := decline_for_tensor_cores(product):
            return declined
        return None if self.configs(problem) else Decline("unsupported_shape", "N must be a few whole tiles")

    def configs(self, problem: NormedGemmProblem) -> Sequence[str]:
        return [each.name for each in tilings(problem.product.n) if each.suits(problem.product)]

    def default_config(self, problem: NormedGemmProblem) -> str:
        sizes = problem.product.m, problem.product.n, problem.device.sm_count
        return max(self.configs(problem), key=lambda name: busy_share(Tiled.named(name), *sizes))

    def builds(self, problem: NormedGemmProblem, config: str) -> Sequence[build.BuildSpec]:
        dense = CONFIGS[config].spec(problem.product)
        words = [dense.name, "layer_norm" if problem.centred else "rms_norm"]
        macros = defines(normalizes=True, centred=problem.centred)
        return [replace(dense, name="_".join(words), source=SOURCE, defines=dense.defines + macros)]

    def prepare(self, problem: NormedGemmProblem, config: str) -> Launch:
        product, tiling = problem.product, Tiled.named(config)
        run = build.launcher(
            self.builds(problem, config)[0],
            tiling.params(_PARAMS, product, eps=problem.eps),
            inputs=[*product.inputs, "norm_weight", "norm_bias"],
            outputs={"out": (product.out_shape, problem.dtype)},
            device_index=problem.device.index,
            workspace_bytes=product.m * (product.n // tiling.tile_n) * MOMENTS_BYTES,
        )
        return Launch(run, Tiled.kernel, launches=2)
