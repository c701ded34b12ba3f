"""A contraction that is one matrix product, on the native GEMM."""

from collections.abc import Sequence
from dataclasses import replace

from fused_vendor.backends.abi import decline_for_tensor_cores
from fused_vendor.backends.native.gemm import NativeGemm
from fused_vendor.build import BuildSpec
from fused_vendor.core.op import Implementation, Launch
from fused_vendor.core.problems.contraction import ContractionProblem
from fused_vendor.core.problems.gemm import GemmProblem
from fused_vendor.core.reasons import Decline

GEMM = NativeGemm(any_rows=False)


def _as_gemm(problem: ContractionProblem) -> GemmProblem:
    shape = (problem.m.size, problem.n.size)
    return GemmProblem(problem.device, shape, problem.k.size, None, *problem.layouts())


class NativeContraction(Implementation[ContractionProblem]):
    backend = "native"
    entries = GEMM.entries[:2]  # it makes no aligned copies

    def decline(self, problem: ContractionProblem) -> Decline | None:
        gemm = _as_gemm(problem)
        if problem.batches or problem.depths or gemm.out.col_stride != 1:
            return Decline("unsupported_shape", "it takes one matrix product with a row-major result")
        return decline_for_tensor_cores(gemm)

    def configs(self, problem: ContractionProblem) -> Sequence[str]:
        return GEMM.configs(_as_gemm(problem))

    def default_config(self, problem: ContractionProblem) -> str:
        return GEMM.default_config(_as_gemm(problem))

    def builds(self, problem: ContractionProblem, config: str) -> Sequence[BuildSpec]:
        return GEMM.builds(_as_gemm(problem), config)

    def prepare(self, problem: ContractionProblem, config: str) -> Launch:
        launch, shape = GEMM.prepare(_as_gemm(problem), config), problem.out.shape
        return replace(launch, run=lambda a, b: launch.run(a, b, None, None, None).view(shape))
