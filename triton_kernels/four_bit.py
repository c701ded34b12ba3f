"""One step of a product with a 4-bit weight, for every kernel that takes one.

core/formats/four_bit.py has the order of the codes. They are widened exactly, a step's products are summed by
themselves, and that sum is scaled in float32. So no value of the weight is ever rounded.

The weight is the left operand, which tensor cores take from registers. So these sums are transposed: they
have a row for each of the weight's, and a column for each token.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.int4 import int4_bits, int4_values
from fused_vendor.triton_kernels.mxfp4 import mxfp4_bits, mxfp4_factors, mxfp4_values


@triton.jit
def widen(words, zeros, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """[N, K / 8] words as [N, K] unscaled values. Each 32 bits are worked on as a pair of 16-bit numbers."""
    N: tl.constexpr = words.shape[0]
    CHUNKS: tl.constexpr = words.shape[1] // 4
    WIDE: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    pairs = words.reshape(N, CHUNKS, 1, 4) >> 4 * tl.arange(0, 4)[None, None, :, None]
    bits = int4_bits(pairs, WIDE) if FORMAT == "int4" else mxfp4_bits(pairs, WIDE)
    halves = tl.join(bits.to(tl.int16), (bits >> 16).to(tl.int16))
    numbers = halves.reshape(N, 32 * CHUNKS).to(WIDE, bitcast=True)
    return (int4_values(numbers, zeros) if FORMAT == "int4" else mxfp4_values(numbers)).to(DTYPE)


@triton.jit
def load_of_rows(part, strides, expert, rows, inside, cols):
    """A part of a weight has strides for (expert, row, column)."""
    offsets = tl.cast(expert, tl.int64) * strides[0] + rows.to(tl.int64) * strides[1]
    return tl.load(part + offsets + tl.cast(cols, tl.int64) * strides[2], inside, 0)


@triton.jit
def add_four_bit_step(
    sums, inputs, weight, scale, zeros, strides, expert, rows, inside, depth,
    FORMAT: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Adds those `rows` of the weight times `inputs`, which are STEP of x's columns from `depth` on.

    `strides` are those of the weight, the scale and the zero points. Past K the inputs must be 0.
    """
    tl.static_assert(GROUP % STEP == 0, "a step must lie within one group")
    rows, inside = rows[:, None], inside[:, None]
    cols = depth // 8 + tl.arange(0, STEP // 8)[None, :]
    words = load_of_rows(
        weight, strides[0], expert, rows, inside & (cols < K // 8) if K % STEP else inside, cols
    )
    scales = load_of_rows(scale, strides[1], expert, rows, inside, depth // GROUP)
    if zeros is not None:
        zeros = load_of_rows(zeros, strides[2], expert, rows, inside, depth // GROUP)
    products = tl.dot(widen(words, zeros, FORMAT, inputs.dtype), inputs.T, input_precision="ieee")
    return sums + products * (scales.to(tl.float32) if FORMAT == "int4" else mxfp4_factors(scales))
