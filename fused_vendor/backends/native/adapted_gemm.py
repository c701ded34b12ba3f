"""Layers with low-rank adapters. See cpp/native_fused/gemm/tiled_adapted.cu."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fused_vendor import build
from fused_vendor.backends.abi import (
    GemmParams,
    decline_for_tensor_cores,
    defines,
    extended,
    fields,
    gemm_launcher,
)
from fused_vendor.backends.native import gemm_choice, qkv
from fused_vendor.backends.native.gemm_configs import CONFIGS, Tiled
from fused_vendor.core.op import Implementation, Launch, Variant
from fused_vendor.core.problems.adapted import AdaptedProblem
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.problems.qkv import QkvProblem
from fused_vendor.core.reasons import Decline

SOURCE = "native_fused/gemm/tiled_adapted.cu"
# Each is a build, so these are only the ones that most calls of the plain kernel take.
TILES = (
    *[f"pingpong_{tile}" for tile in ("128x208", "128x192", "192x128", "64x128", "64x64")],
    *[f"cooperative_{tile}" for tile in ("128x256", "256x128", "128x128")],
)
QKV_TILES = tuple(each for each in qkv.TILES if not each.startswith("streaming"))
_ADAPTER = extended(ctypes.Structure, *fields(ctypes.c_void_p, "narrow", "weight"), ("rank", ctypes.c_int64))


def _as_one_product(problem: AdaptedProblem) -> tuple[GemmProblem, tuple[str, ...]]:
    """What the cost model is asked about, and the tiles that it chooses from."""
    plain = problem.plain
    return (
        (plain.as_one_product(qkv.TILE_COLS), QKV_TILES) if isinstance(plain, QkvProblem) else (plain, TILES)
    )


def _with_adapters(plain: Any, ranks: Sequence[int]) -> tuple[Any, list[str]]:
    """The plain kernel's parameters and then the adapters', and the fields for the adapters' tensors."""
    names = [f"adapter{number}" for number in range(len(ranks))]
    adapters = b"".join(bytes(_ADAPTER(rank=rank)) for rank in ranks)
    base: Any = type(plain)
    structure = extended(base, *fields(_ADAPTER, *names))
    params = structure.from_buffer_copy(bytes(plain) + adapters)
    return params, [f"{name}.{field}" for name in names for field in ("narrow", "weight")]


class NativeAdaptedGemm(Implementation[AdaptedProblem]):
    backend = "native"
    entries = ((f"cpp/{SOURCE}", Tiled.kernel),)

    def decline(self, problem: AdaptedProblem) -> Decline | None:
        plain, (product, _) = problem.plain, _as_one_product(problem)
        if product.format or product.weight_format.transposed:
            return Decline("unsupported_operand", "the weights must be [N, K], and not quantised")
        if not problem.has_aligned_adapters:
            return Decline("unaligned", "each rank must be a multiple of 8, and the adapters 16-byte aligned")
        is_qkv = isinstance(plain, QkvProblem)
        return qkv.NativeQkv().decline(plain) if is_qkv else decline_for_tensor_cores(product)  # type: ignore[arg-type]

    def configs(self, problem: AdaptedProblem) -> Sequence[str]:
        product, tiles = _as_one_product(problem)
        return [name for name, each in CONFIGS.items() if each.tile in tiles and each.suits(product)]

    def default_config(self, problem: AdaptedProblem) -> str:
        return gemm_choice.fastest(*_as_one_product(problem)).name

    def variant_of(self, problem: AdaptedProblem, config: str | None) -> Variant | None:
        return None if config is None else gemm_choice.by_rows(*_as_one_product(problem))

    def builds(self, problem: AdaptedProblem, config: str) -> Sequence[build.BuildSpec]:
        plain = problem.plain
        is_qkv = isinstance(plain, QkvProblem)
        spec = qkv.NativeQkv().builds(plain, config)[0] if is_qkv else CONFIGS[config].spec(plain)  # type: ignore[arg-type]
        macros = spec.defines + defines(adapts_qkv=is_qkv)
        return [replace(spec, name=f"{spec.name}_adapted", source=SOURCE, defines=macros)]

    def prepare(self, problem: AdaptedProblem, config: str) -> Launch:
        plain, (spec,) = problem.plain, self.builds(problem, config)

        def bind(_: build.BuildSpec, params: Any, *, inputs: Sequence[str], **others: Any) -> Any:
            params, more = _with_adapters(params, problem.ranks)
            return build.launcher(spec, params, inputs=[*inputs, *more], **others)

        if isinstance(plain, QkvProblem):
            return qkv.NativeQkv().prepare(plain, config, bind)
        run = gemm_launcher(spec, CONFIGS[config].params(GemmParams, plain), plain, any_rows=True, bind=bind)
        return Launch(run, Tiled.kernel).at_any_size()
