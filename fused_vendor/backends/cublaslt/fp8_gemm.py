"""`linear` on FP8 operands through cuBLASLt, which from version 12.9 takes a scale for each row of both."""

from fused_vendor.backends.abi import decline_scaled_sums
from fused_vendor.backends.cublaslt.gemm import CublasLtGemm, Split, with_most_rows
from fused_vendor.core.problems.gemm import SCALE_OPERANDS, GemmProblem
from fused_vendor.core.reasons import Decline


class CublasLtFp8Gemm(CublasLtGemm):
    format = "fp8"
    operands = (*CublasLtGemm.operands, *SCALE_OPERANDS[:2])
    needs_hopper = True

    def decline_known(self, problem: GemmProblem) -> Decline | None:
        if decline := decline_scaled_sums(problem, "row"):
            return decline
        scales = filter(None, (problem.x_scale, problem.weight_scale))
        if any(each.batch_rows or each.row_stride != 1 or each.alignment < 16 for each in scales):
            return Decline(
                "unsupported_strides", "it needs a contiguous, aligned FP8 scale for each of several rows"
            )
        if problem.n % 16:
            return Decline("unaligned", "N must be a multiple of 16")
        if not Split.options(with_most_rows(problem)):
            return Decline(
                "unsupported_shape", "the epilogue needs a second launch, and its fp32 input would not fit"
            )
        return super().decline_known(problem)
