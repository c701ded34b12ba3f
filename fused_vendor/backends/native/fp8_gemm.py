"""`linear` and `gated_linear` on FP8 weights, on our own Hopper kernels.

The streaming kernel takes x as it comes. For the tiled one, a launch of its own quantises a 16-bit x.
"""

from collections.abc import Sequence

import torch

from fused_vendor.backends.native import gemm_choice
from fused_vendor.backends.native.fp8_quantize import ENTRY, Quantizer, after_quantizing, with_fp8_x
from fused_vendor.backends.native.gemm import NativeGemm
from fused_vendor.backends.native.gemm_configs import CONFIGS, Config, Tiled, is_fp8
from fused_vendor.build import BuildSpec
from fused_vendor.core.op import Launch, Variant
from fused_vendor.core.problems.gemm import SCALE_OPERANDS, GemmProblem
from fused_vendor.core.reasons import Decline


def as_multiplied(problem: GemmProblem, config: Config) -> GemmProblem:
    """The very same problem, unless x must first be quantised."""
    return with_fp8_x(problem) if is_fp8(problem) and isinstance(config, Tiled) else problem


class NativeFp8Gemm(NativeGemm):
    format = "fp8"
    operands = (*NativeGemm.operands, *SCALE_OPERANDS)  # type: ignore[assignment]
    entries = (*NativeGemm.entries[:2], ENTRY)

    def decline_known(self, problem: GemmProblem) -> Decline | None:
        x_scale, weight_scales = problem.x_scale, (problem.weight_scale, problem.up_weight_scale)
        if problem.dtype.itemsize != 2:
            return Decline("unsupported_dtype", "its FP8 operands must stand for float16 or bfloat16")
        if problem.weight_scheme == "group":
            return Decline("unsupported_operand", "a weight's FP8 scale must be per tensor, row or block")
        if x_scale and x_scale.dtype != torch.float32:
            return Decline("unsupported_dtype", "x's FP8 scale must be float32")
        if len({each.dtype for each in weight_scales if each}) > 1:
            return Decline("unsupported_dtype", "both weights' FP8 scales must have the same dtype")
        if x_scale and x_scale.batch_rows:
            return Decline("unsupported_strides", "the rows of x's FP8 scale must be evenly spaced")
        if problem.weight_format.transposed or not with_fp8_x(problem).has_aligned_inputs:
            return Decline("unaligned", "rows of FP8 values must be contiguous and 16-byte aligned")
        return None

    def builds(self, problem: GemmProblem, config: str) -> Sequence[BuildSpec]:
        product = as_multiplied(problem, CONFIGS[config])
        return [CONFIGS[config].spec(product), *[Quantizer.of(problem).spec] * (product is not problem)]

    def variant_of(self, problem: GemmProblem, config: str | None) -> Variant | None:
        return None if config is None else gemm_choice.by_rows(problem)

    def prepare(self, problem: GemmProblem, config: str) -> Launch:
        product = as_multiplied(problem, CONFIGS[config])
        launch = super().prepare(product, config)
        if product is problem:
            return launch
        return after_quantizing(launch, problem, problem.inputs).at_any_size()
