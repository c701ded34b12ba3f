"""MXFP4's decoder. A code's bits are moved to where a 16-bit number has them, which gives a tiny multiple."""

import triton
import triton.language as tl


@triton.jit
def mxfp4_bits(pairs, WIDE: tl.constexpr):
    return (pairs & 0x00080008) << 12 | (pairs & 0x00070007) << (6 if tl.bfloat16 == WIDE else 9)


@triton.jit
def mxfp4_values(numbers):
    """Times 2^126 or 2^14, by which the biases of the exponents differ. The code for 0.5 was subnormal."""
    factor = tl.full((1, 1), 0x7E80 if numbers.dtype == tl.bfloat16 else 0x7400, tl.int16)
    return numbers * factor.to(numbers.dtype, bitcast=True)


@triton.jit
def mxfp4_factors(scales):
    """0 is a subnormal power of two, and 255 is NaN."""
    bits = scales.to(tl.int32) << 23 | tl.where((scales == 0) | (scales == 255), 1 << 22, 0)
    return bits.to(tl.float32, bitcast=True)
