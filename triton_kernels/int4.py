"""int4's decoder. A code is put into the low bits of a number whose last bit is worth 1."""

import triton
import triton.language as tl


@triton.jit
def int4_bits(pairs, WIDE: tl.constexpr):
    """128 + code in bfloat16, or 1024 + code in float16."""
    return pairs & 0x000F000F | (0x43004300 if tl.bfloat16 == WIDE else 0x64006400)


@triton.jit
def int4_values(numbers, zeros):
    """code - zero, which is exact. `zeros` is a column, or None."""
    base = tl.full((1, 1), 0x4300 if numbers.dtype == tl.bfloat16 else 0x6400, tl.int16)
    offsets = base | (8 if zeros is None else zeros.to(tl.int16) & 15)
    return numbers - offsets.to(numbers.dtype, bitcast=True)
