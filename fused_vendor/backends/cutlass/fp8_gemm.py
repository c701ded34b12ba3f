"""`linear` on FP8 operands as one CUTLASS kernel. Their scales are the first nodes of its epilogue."""

from fused_vendor.backends.abi import Operand, decline_scaled_sums, extended, fields
from fused_vendor.backends.cutlass.gemm import Config, CutlassGemm, decline_epilogue
from fused_vendor.core.problems.gemm import SCALE_OPERANDS, GemmProblem
from fused_vendor.core.reasons import Decline

SCALES = SCALE_OPERANDS[:2]  # it has no up weight
# A thread holds each sum twice, in the tensor cores' precision and in fp32, which limits the tiles.
CONFIGS = {each.name: each for each in (Config("cooperative", 128, 128, 2, 1), Config("pingpong", 64, 128))}


class CutlassFp8Gemm(CutlassGemm):
    format = "fp8"
    operands = (*CutlassGemm.operands, *SCALES)
    entries = CutlassGemm.entries[:1]
    params = extended(CutlassGemm.params, *fields(Operand, *SCALES))
    table = CONFIGS
    needs_hopper = True

    def decline_known(self, problem: GemmProblem) -> Decline | None:
        if decline := decline_scaled_sums(problem, "tensor", "row"):
            return decline
        scales = [(problem.x_scale, problem.m), (problem.weight_scale, problem.n)]
        if any(each and (each.batch_rows or (rows > 1 and each.row_stride > 1)) for each, rows in scales):
            return Decline("unsupported_strides", "its FP8 scales must be contiguous")
        return decline_epilogue(problem)
