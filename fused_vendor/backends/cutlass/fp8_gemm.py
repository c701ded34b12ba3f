"""`linear` on FP8 operands as one CUTLASS kernel. Their scales are the first nodes of its epilogue."""

from collections.abc import Sequence

import torch

from fused_vendor.backends.abi import Operand, fields
from fused_vendor.backends.backend import decline_extents
from fused_vendor.backends.cutlass.gemm import Config, CutlassGemm, CutlassParams, decline_epilogue
from fused_vendor.core.problems.gemm import SCALE_OPERANDS, GemmProblem
from fused_vendor.core.reasons import Decline

SCALES = SCALE_OPERANDS[:2]  # it has no up weight
# A thread holds each sum twice, in the tensor cores' precision and in fp32, which limits the tiles.
CONFIGS = {each.name: each for each in (Config("cooperative", 128, 128, 2, 1), Config("pingpong", 64, 128))}


class CutlassFp8Params(CutlassParams):
    _fields_ = fields(Operand, *SCALES)


class CutlassFp8Gemm(CutlassGemm):
    format = "fp8"
    operands = (*CutlassGemm.operands, *SCALES)
    entries = CutlassGemm.entries[:1]
    params = CutlassFp8Params
    table = CONFIGS
    needs_hopper = True

    def decline_known(self, problem: GemmProblem) -> Decline | None:
        if not problem.device.is_hopper:
            return Decline("unsupported_operand", "its FP8 kernel needs a Hopper GPU")
        if not (problem.x_scale and problem.weight_scale):
            return Decline("unsupported_operand", "it does not quantise x: pass fv.quantize(x, 'row')")
        if problem.x_scheme != "row" or problem.weight_scheme not in ("tensor", "row"):
            return Decline("unsupported_operand", "its FP8 scales must be per tensor or per row")
        scales = [(problem.x_scale, problem.m), (problem.weight_scale, problem.n)]
        if problem.dtype.itemsize != 2 or any(each.dtype != torch.float32 for each, _ in scales):
            return Decline("unsupported_dtype", "its FP8 scales must be float32, and stand for 16-bit values")
        if any(each.batch_rows or (rows > 1 and each.row_stride > 1) for each, rows in scales):
            return Decline("unsupported_strides", "its FP8 scales must be contiguous")
        if problem.k == 0:
            return Decline("empty_reduction", "K must be at least 1")
        if problem.k % 16 or problem.weight_format.transposed or not problem.has_aligned_inputs:
            return Decline("unaligned", "FP8 rows must be contiguous, and a multiple of 16 bytes long")
        return decline_extents(problem.m, problem.n, problem.k) or decline_epilogue(problem)

    def configs(self, problem: GemmProblem) -> Sequence[str]:
        return [*self.table]
