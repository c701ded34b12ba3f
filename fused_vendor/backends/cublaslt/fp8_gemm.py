"""`linear` on FP8 operands through cuBLASLt, which from version 12.9 takes a scale for each row of both."""

import torch

from fused_vendor.backends.cublaslt.gemm import CublasLtGemm, Split, with_most_rows
from fused_vendor.core.problems.gemm import SCALE_OPERANDS, GemmProblem
from fused_vendor.core.reasons import Decline


class CublasLtFp8Gemm(CublasLtGemm):
    format = "fp8"
    operands = (*CublasLtGemm.operands, *SCALE_OPERANDS[:2])
    needs_hopper = True

    def decline_known(self, problem: GemmProblem) -> Decline | None:
        if not problem.device.is_hopper:
            return Decline("unsupported_operand", "it takes FP8 scales by row only on a Hopper GPU")
        if not (problem.x_scale and problem.weight_scale):
            return Decline("unsupported_operand", "it does not quantise x: pass fv.quantize(x, 'row')")
        scales = problem.x_scale, problem.weight_scale
        if (problem.x_scheme, problem.weight_scheme) != ("row", "row"):
            return Decline("unsupported_operand", "its FP8 scales must be per row")
        if problem.dtype.itemsize != 2 or any(each.dtype != torch.float32 for each in scales):
            return Decline("unsupported_dtype", "its FP8 scales must be float32, and stand for 16-bit values")
        if any(each.batch_rows or each.row_stride != 1 or each.alignment < 16 for each in scales):
            return Decline(
                "unsupported_strides", "it needs a contiguous, aligned FP8 scale for each of several rows"
            )
        if (
            problem.k % 16
            or problem.n % 16
            or problem.weight_format.transposed
            or not problem.has_aligned_inputs
        ):
            return Decline("unaligned", "FP8 rows must be contiguous, and N and K multiples of 16")
        if not Split.options(with_most_rows(problem)):
            return Decline(
                "unsupported_shape", "the epilogue needs a second launch, and its fp32 input would not fit"
            )
        return super().decline_known(problem)
