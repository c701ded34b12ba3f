"""`linear` and `gated_linear` on our own Hopper kernels."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from fused_vendor.backends.abi import decline_for_tensor_cores, gemm_launcher, params_class
from fused_vendor.backends.gemm import GemmImplementation
from fused_vendor.backends.native import gemm_choice
from fused_vendor.backends.native.gemm_configs import CONFIGS
from fused_vendor.backends.native.realign import COPY_SPEC, realigned, with_copies
from fused_vendor.build import BuildSpec
from fused_vendor.core.op import Launch, Variant
from fused_vendor.core.problems import MAX_EXTENT
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.reasons import Decline

CANDIDATES = 10


class NativeGemm(GemmImplementation):
    backend = "native"
    operands = ("x", "weight", "out", "bias", "up_weight", "up_bias", "scale", "residual")
    entries = (
        ("cpp/native_fused/gemm/tiled_kernel.cuh", "tiled_gemm"),
        ("cpp/native_fused/gemm/streaming_kernel.cuh", "streaming_gemm"),
        ("cpp/native_fused/gemm/realign.cu", "realign"),
    )

    def __init__(self, *, any_rows: bool = True) -> None:
        self.any_rows = any_rows  # false for a caller whose first tensor is not shaped as x is

    def decline_known(self, problem: GemmProblem) -> Decline | None:
        return decline_for_tensor_cores(realigned(problem))

    def configs(self, problem: GemmProblem) -> Sequence[str]:
        problem = realigned(problem)
        return [name for name, config in CONFIGS.items() if config.suits(problem)]

    def accepts(self, problem: GemmProblem, config: str) -> bool:
        return config in CONFIGS and CONFIGS[config].suits(realigned(problem))

    def default_config(self, problem: GemmProblem) -> str:
        return gemm_choice.fastest(realigned(problem)).name

    def candidates(self, problem: GemmProblem) -> Sequence[str]:
        return [config.name for config in gemm_choice.ranked(realigned(problem))[:CANDIDATES]]

    def builds(self, problem: GemmProblem, config: str) -> Sequence[BuildSpec]:
        aligned = realigned(problem)
        return [CONFIGS[config].spec(aligned), *[COPY_SPEC] * (aligned is not problem)]

    def variant_of(self, problem: GemmProblem, config: str | None) -> Variant | None:
        def can_run(m: int) -> bool:
            return realigned(replace(problem, out_shape=(m, problem.n))).has_aligned_inputs

        # Aligned copies pay only from some row count on.
        least = 0 if problem.has_aligned_inputs else bisect_left(range(MAX_EXTENT), True, key=can_run)
        if config is None:
            return (lambda sizes: sizes[1] >= least) if least else None
        fastest = gemm_choice.by_rows(realigned(problem))
        return lambda sizes: sizes[1] >= least and fastest(sizes)

    def prepare(self, problem: GemmProblem, config: str) -> Launch:
        chosen, aligned = CONFIGS[config], realigned(problem)
        params = chosen.params(params_class(aligned), aligned)
        run = gemm_launcher(chosen.spec(aligned), params, aligned, any_rows=self.any_rows)
        launch = Launch(run, chosen.kernel)
        return (launch if aligned is problem else with_copies(launch, problem, aligned)).at_any_size()
