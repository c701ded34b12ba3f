"""The kernels that read quantised weights. An operator that is not named here runs its format's reference."""

from typing import Any

from fused_vendor.backends.cublaslt.fp8_gemm import CublasLtFp8Gemm
from fused_vendor.backends.cutlass.fp8_gemm import CutlassFp8Gemm
from fused_vendor.backends.native.four_bit_gemm import NativeFourBitGemm
from fused_vendor.backends.native.four_bit_qkv import NativeFourBitQkv
from fused_vendor.backends.native.fp8_gemm import NativeFp8Gemm
from fused_vendor.backends.native.fp8_result import as_one_launch, chained_builds
from fused_vendor.backends.native.moe import NativeMoe
from fused_vendor.backends.triton.four_bit_gemm import TritonFourBitGemm
from fused_vendor.backends.triton.four_bit_qkv import TritonFourBitQkv
from fused_vendor.backends.triton.fp8_gemm import TritonFp8Gemm
from fused_vendor.backends.triton.moe import TritonMoe
from fused_vendor.core.op import Implementation

# In the order in which `auto` tries them.
DECODERS: dict[str, tuple[Implementation[Any], ...]] = {
    "fp8_linear": (NativeFp8Gemm(), TritonFp8Gemm("fp8_gemm"), CutlassFp8Gemm(), CublasLtFp8Gemm()),
    "fp8_gated_linear": (NativeFp8Gemm(), TritonFp8Gemm("fp8_gated_gemm")),
    "fp8_mlp": (NativeFp8Gemm(), TritonFp8Gemm("fp8_gemm")),
    "fp8_moe": (NativeMoe(), TritonMoe()),
    "fp8_extended_moe": (NativeMoe(), TritonMoe()),
}
for _name in ("int4", "mxfp4"):
    DECODERS |= {
        f"{_name}_linear": (NativeFourBitGemm(_name), TritonFourBitGemm(_name, "four_bit_gemm")),
        f"{_name}_gated_linear": (NativeFourBitGemm(_name), TritonFourBitGemm(_name, "four_bit_gated_gemm")),
        f"{_name}_mlp": (NativeFourBitGemm(_name), TritonFourBitGemm(_name, "four_bit_gemm")),
        f"_{_name}_qkv_linear": (NativeFourBitQkv(), TritonFourBitQkv()),
        f"{_name}_moe": (NativeMoe(), TritonMoe()),
        f"{_name}_extended_moe": (NativeMoe(), TritonMoe()),
    }
# Where the first product can write its result in the format: the `as_one` and `builds_as_one` of `mlp`.
CHAINS = {"fp8_mlp": (as_one_launch, chained_builds)}
