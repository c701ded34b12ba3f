"""`linear` and `gated_linear` on our own Hopper kernels."""

from __future__ import annotations

from collections.abc import Sequence

from fused_vendor.backends.abi import decline_for_tensor_cores, gemm_launcher
from fused_vendor.backends.native import gemm_choice
from fused_vendor.backends.native.gemm_configs import CONFIGS, successor
from fused_vendor.backends.native.realign import COPY_SPEC, realigned, with_copies
from fused_vendor.build import BuildSpec
from fused_vendor.core.op import Implementation, Launch
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.reasons import Decline

CANDIDATES = 10


class NativeGemm(Implementation[GemmProblem]):
    backend = "native"
    entries = (
        ("cpp/native_fused/gemm/tiled.cu", "tiled_gemm"),
        ("cpp/native_fused/gemm/streaming.cu", "streaming_gemm"),
        ("cpp/native_fused/gemm/realign.cu", "realign"),
    )

    def __init__(self, *, any_rows: bool = True) -> None:
        self.any_rows = any_rows  # false for a caller whose first tensor is not shaped as x is

    def decline(self, problem: GemmProblem) -> Decline | None:
        return decline_for_tensor_cores(realigned(problem))

    def configs(self, problem: GemmProblem) -> Sequence[str]:
        problem = realigned(problem)
        return [name for name, config in CONFIGS.items() if config.suits(problem)]

    def accepts(self, problem: GemmProblem, config: str) -> bool:
        return config in CONFIGS and CONFIGS[config].suits(realigned(problem))

    def successor(self, problem: GemmProblem, config: str) -> str:
        return successor(realigned(problem), config)

    def default_config(self, problem: GemmProblem) -> str:
        return gemm_choice.fastest(realigned(problem)).name

    def candidates(self, problem: GemmProblem) -> Sequence[str]:
        return [config.name for config in gemm_choice.ranked(realigned(problem))[:CANDIDATES]]

    def builds(self, problem: GemmProblem, config: str) -> Sequence[BuildSpec]:
        aligned = realigned(problem)
        return [CONFIGS[config].spec(aligned), *[COPY_SPEC] * (aligned is not problem)]

    def prepare(self, problem: GemmProblem, config: str) -> Launch:
        chosen, aligned = CONFIGS[config], realigned(problem)
        run = gemm_launcher(chosen.spec(aligned), chosen.params(aligned), aligned, any_rows=self.any_rows)
        launch = Launch(run, chosen.kernel)
        return launch if aligned is problem else with_copies(launch, problem, aligned)
