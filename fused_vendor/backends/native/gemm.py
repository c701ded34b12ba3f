"""`linear` and `gated_linear` on our own Hopper kernels."""

from __future__ import annotations

from collections.abc import Sequence

from fused_vendor.backends.abi import decline_for_tensor_cores, gemm_launcher
from fused_vendor.backends.native import gemm_cost
from fused_vendor.backends.native.gemm_configs import CONFIGS
from fused_vendor.build import BuildSpec
from fused_vendor.problems.gemm import GemmProblem
from fused_vendor.registry import Decline, Implementation, Launch

CANDIDATES = 10


class NativeGemm(Implementation[GemmProblem]):
    backend = "native"
    sources = (
        "cpp/native_fused/gemm_*.cu",
        "cpp/native_fused/*.cuh",
        "backends/native/gemm_configs.py",
        "cpp/common/activations.cuh",
    )

    def decline(self, problem: GemmProblem) -> Decline | None:
        return decline_for_tensor_cores(problem)

    def configs(self, problem: GemmProblem) -> Sequence[str]:
        return [name for name, config in CONFIGS.items() if config.suits(problem)]

    def accepts(self, problem: GemmProblem, config: str) -> bool:
        return config in CONFIGS and CONFIGS[config].suits(problem)

    def default_config(self, problem: GemmProblem) -> str:
        return gemm_cost.ranked(problem)[0].name

    def candidates(self, problem: GemmProblem) -> Sequence[str]:
        return [config.name for config in gemm_cost.ranked(problem)[:CANDIDATES]]

    def builds(self, problem: GemmProblem, config: str) -> Sequence[BuildSpec]:
        return [CONFIGS[config].spec(problem)]

    def prepare(self, problem: GemmProblem, config: str) -> Launch:
        chosen = CONFIGS[config]
        return Launch(gemm_launcher(chosen.spec(problem), chosen.params(problem), problem), chosen.kernel)
