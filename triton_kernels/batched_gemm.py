"""Any contraction of two tensors, as a batch of the core's GEMM, with no copy of either.

`batches` has (size, stride in a, stride in b, stride in out) for each dimension that the matrices leave over,
and `depths` has (size, stride in a, stride in b) for each such dimension that is summed.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.gemm import add_product, no_sums, store_block, tile_corner


@triton.jit
def offset_of(index, dimensions, OPERAND: tl.constexpr):
    offset = tl.zeros((), tl.int64)
    for level in tl.static_range(len(dimensions)):
        offset += (index % dimensions[level][0]).to(tl.int64) * dimensions[level][OPERAND]
        index //= dimensions[level][0]
    return offset


@triton.jit
def batched_gemm(
    a, b, out, strides, batches, depths, depth_count, m, n, k,
    PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    batch = tl.program_id(0) // tiles
    row, col = tile_corner(tl.program_id(0) % tiles, m, n, BLOCK_M, BLOCK_N, BAND)
    sums, dropped = no_sums(BLOCK_M, BLOCK_N)
    for depth in range(depth_count):
        index = tl.cast(depth, tl.int32)
        left = a + offset_of(batch, batches, 1) + offset_of(index, depths, 1)
        right = b + offset_of(batch, batches, 2) + offset_of(index, depths, 2)
        sums, dropped = add_product(
            sums, dropped, left, right, strides, row, col, m, n, k, PRECISION, TRANSPOSED, BLOCK_K
        )
    store_block(out + offset_of(batch, batches, 3), strides[2], row, col, m, n, sums)
