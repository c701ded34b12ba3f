"""Conversions to and from FP8 (e4m3), and the kernel that quantises the rows of x.

HAS_FP8 says that the GPU converts and multiplies FP8 itself. Elsewhere the conversions work on the bits.
They do so in Triton's interpreter too, whose own conversions round wrongly and lose NaN.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.gemm import load_block, locate, store_block


@triton.jit
def from_fp8(block, dtype: tl.constexpr, HAS_FP8: tl.constexpr):
    """Exact, for float16 and wider."""
    if HAS_FP8:
        values = block.to(tl.float16)
    else:
        bits = block.to(tl.uint8, bitcast=True).to(tl.uint16)
        # In float16's places, the same bits mean a 256th of the value, subnormal or not.
        moved = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16)
        moved = tl.where((bits & 0x7F) == 0x7F, moved | 0x7E00, moved).to(tl.uint16)
        values = moved.to(tl.float16, bitcast=True) * 256.0
    return values.to(dtype)


@triton.jit
def to_fp8(values, dtype: tl.constexpr, HAS_FP8: tl.constexpr):
    """Rounds float32 to the nearest even value, and saturates. `dtype` is FP8, or uint8 for its bits."""
    if HAS_FP8:
        block = values.to(dtype)
    else:
        size = tl.minimum(tl.abs(values), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # Next to 2**14, float32 has the steps of FP8's subnormals, so the addition rounds to them.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(values != values, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
        block = (code | sign).to(tl.uint8).to(dtype, bitcast=True)
    return block


@triton.jit
def magnitudes(values):
    return tl.where(values != values, 0.0, tl.abs(values))


@triton.jit
def quantize_rows(
    x, data, scales, strides, m, k,
    BY_GROUP: tl.constexpr, IN_PIECES: tl.constexpr, HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """The bits that `Fp8.quantize` gives in plain torch.

    A program takes one group of a few rows, or else whole rows. It reads a row that is IN_PIECES twice.
    """
    groups = tl.cdiv(k, COLS) if BY_GROUP else 1
    row, group = tl.program_id(0) // groups * ROWS, tl.program_id(0) % groups
    values = load_block(x, strides[0], row, group * COLS, m, k, ROWS, COLS).to(tl.float32)
    largest = magnitudes(values)
    if IN_PIECES:
        for col in range(COLS, k, COLS):
            piece = load_block(x, strides[0], row, col, m, k, ROWS, COLS).to(tl.float32)
            largest = tl.maximum(largest, magnitudes(piece))
    scale = tl.maximum(tl.max(largest, 1, keep_dims=True) * (1.0 / 448.0), 1.1754943508222875e-38)
    pointers, inside = locate(scales, strides[2], row, group, m, groups, ROWS, 1)
    tl.store(pointers, scale, inside)
    inverse = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    block = to_fp8(values * inverse, data.dtype.element_ty, HAS_FP8)
    store_block(data, strides[1], row, group * COLS, m, k, block)
    if IN_PIECES:
        for col in range(COLS, k, COLS):
            piece = load_block(x, strides[0], row, col, m, k, ROWS, COLS).to(tl.float32)
            block = to_fp8(piece * inverse, data.dtype.element_ty, HAS_FP8)
            store_block(data, strides[1], row, col, m, k, block)
