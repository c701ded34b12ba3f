"""A GEMM on block-scaled weights that writes FP8 for the next one."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fused_vendor import build
from fused_vendor.backends.abi import ScaledGemmParams, extended
from fused_vendor.backends.gemm import GemmImplementation
from fused_vendor.backends.native import gemm_choice
from fused_vendor.backends.native.fp8_gemm import NativeFp8Gemm
from fused_vendor.backends.native.fp8_quantize import Quantizer, after_quantizing, with_fp8_x
from fused_vendor.backends.native.gemm_configs import CONFIGS, Tiled
from fused_vendor.core.formats.fp8 import FP8
from fused_vendor.core.op import Launch, Variant
from fused_vendor.core.problems.gemm import SCALE_OPERANDS, GemmProblem, MlpProblem
from fused_vendor.core.reasons import Decline
from fused_vendor.core.schemes import SPAN

SOURCE = "native_fused/gemm/tiled_quantizing.cu"
TILES = ("cooperative_256x128", "cooperative_128x128", "pingpong_64x128")


def _in_a_pair(name: str) -> str:
    """Two gated tiles side by side make one group of columns."""
    return f"{CONFIGS[name].tile}_c1x2"


class NativeFp8Result(GemmImplementation):
    """Its results are the data and the scale of the problem's `out`, quantised by group."""

    backend = "native"
    format = "fp8"
    operands = ("x", "weight", "out", "bias", "up_weight", "up_bias", *SCALE_OPERANDS)
    entries = ((f"cpp/{SOURCE}", Tiled.kernel),)

    def decline_known(self, problem: GemmProblem) -> Decline | None:
        if problem.weight_scheme != "block":
            return Decline("unsupported_operand", "the weights' FP8 scales must be per block")
        if problem.n % SPAN or not all(
            each.has_aligned_rows(4) for each in (problem.bias, problem.up_bias) if each
        ):
            return Decline("unaligned", f"N must be a multiple of {SPAN}, and the biases aligned")
        return NativeFp8Gemm().decline(problem)

    def configs(self, problem: GemmProblem) -> Sequence[str]:
        names = [name for name, each in CONFIGS.items() if each.tile in TILES]
        return [name for name in names if not problem.gated or name == _in_a_pair(name)]

    def default_config(self, problem: GemmProblem) -> str:
        name = gemm_choice.fastest(problem, TILES).name
        return _in_a_pair(name) if problem.gated else name

    def variant_of(self, problem: GemmProblem, config: str | None) -> Variant | None:
        return None if config is None else gemm_choice.by_rows(problem, TILES)

    def builds(self, problem: GemmProblem, config: str) -> Sequence[build.BuildSpec]:
        dense = CONFIGS[config].spec(with_fp8_x(problem))
        spec = replace(dense, name=f"{dense.name}_quantizing", source=SOURCE)
        return [spec] if problem.x_scale else [spec, Quantizer.of(problem).spec]

    def prepare(self, problem: GemmProblem, config: str) -> Launch:
        structure = extended(ScaledGemmParams, ("out_scale", ctypes.c_void_p))
        run = build.launcher(
            self.builds(problem, config)[0],
            CONFIGS[config].params(structure, with_fp8_x(problem)),
            inputs=problem.inputs,
            outputs={"out": ((..., problem.n), FP8), "out_scale": ((..., problem.n // SPAN), torch.float32)},
            rows="m",
            row_stride="x.row_stride",
            device_index=problem.device.index,
        )
        launch = Launch(run, Tiled.kernel)
        if problem.x_scale is None:
            launch = after_quantizing(launch, problem, problem.inputs)
        return launch.at_any_size()


def _can_chain(up: GemmProblem, down: GemmProblem) -> bool:
    return down.x_scheme == "group" and not NativeFp8Result().decline(up)


def chained_builds(up: GemmProblem, down: GemmProblem) -> list[build.BuildSpec]:
    """What `as_one_launch` may need beyond the kernels of the two products."""
    first = NativeFp8Result()
    configs = first.configs(up) if _can_chain(up, down) else ()
    return [spec for config in configs for spec in first.builds(up, config)]


def as_one_launch(problem: MlpProblem, choices: Sequence[tuple[str, Any]]) -> Launch | None:
    """An MLP whose hidden rows are written as FP8, if those back ends and configurations can do that."""
    (up_backend, up_config), (down_backend, down_config) = choices[0], choices[-1]
    if len(choices) != 2 or not up_backend == down_backend == "native":
        return None
    first, is_tiled = NativeFp8Result(), isinstance(CONFIGS[down_config], Tiled)
    if not (is_tiled and _can_chain(problem.up, problem.down) and first.accepts(problem.up, up_config)):
        return None
    up = first.prepare(problem.up, up_config)
    down = NativeFp8Gemm().prepare(with_fp8_x(problem.down), down_config)

    def run(*tensors: Any) -> Any:
        x, w1, w2, b1, b2, residual, x_scale, w1_scale, w2_scale = tensors
        hidden, scale = up.run(x, w1, b1, None, None, x_scale, w1_scale)
        return down.run(hidden, w2, b2, None, residual, scale, w2_scale)

    return Launch(run, f"{up.kernel}+{down.kernel}", (up.launches or 0) + 1).at_any_size()
