"""Attention's three projections on 4-bit weights, with each head's norm, the rotary embedding and the cache.

A program makes one tile of q, k or v. Where there is such a step, a tile is one head wide.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.four_bit_gemm import four_bit_product
from fused_vendor.triton_kernels.gemm import add_bias, load_block, store_block, tile_corner


@triton.jit
def partners_of(head, INTERLEAVED: tl.constexpr):
    """For each feature the other one of its pair, negated for the first."""
    ROWS: tl.constexpr = head.shape[0]
    SIZE: tl.constexpr = head.shape[1]
    if INTERLEAVED:
        first, second = head.reshape(ROWS, SIZE // 2, 2).split()
        pairs = tl.join(-second, first)
    else:
        first, second = head.reshape(ROWS, 2, SIZE // 2).permute(0, 2, 1).split()
        pairs = tl.join(-second, first).permute(0, 2, 1)
    return pairs.reshape(ROWS, SIZE)


@triton.jit
def require(holds, PTX: tl.constexpr):
    """An assertion is a call, and in a kernel with a call ptxas lets no two wgmma overlap."""
    if PTX:
        tl.inline_asm_elementwise(
            "{ .reg .pred fails; setp.eq.s32 fails, $1, 0; @fails trap; mov.b32 $0, 0; }",
            "=r,r", [holds.to(tl.int32)], dtype=tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
    else:
        tl.device_assert(holds, "a position lies outside the cache")


@triton.jit
def store_in_cache(
    cache, strides, position, position_stride, row, head, m, length, slots, values, PTX: tl.constexpr
):
    """With no stride, `position` is the first token's slot."""
    rows = row + tl.arange(0, values.shape[0])
    tokens = (rows % length).to(tl.int64)
    if position_stride is None:
        slot = tl.load(position) + tokens
    else:
        slot = tl.load(position + tokens * position_stride)
    has_slot = (slot >= 0) & (slot < slots)
    require(has_slot, PTX)
    starts = (rows // length).to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1] + slot * strides[2]
    pointers = cache + starts[:, None] + tl.arange(0, values.shape[1]).to(tl.int64)[None, :] * strides[3]
    tl.store(pointers, values.to(cache.dtype.element_ty), ((rows < m) & has_slot)[:, None])


@triton.jit
def section(
    x, weight, scale, zeros, bias, norm, cos, sin, position, out, strides, table_strides, position_stride,
    row, col, m, n, length, slots, eps, INTERLEAVED: tl.constexpr, PTX: tl.constexpr,
    FORMAT: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """`strides` are those of x, the weight, the bias, the norm and `out`, which may be a cache."""
    values = four_bit_product(
        x, strides[0], weight, scale, zeros, strides[1], row, col, m, n,
        FORMAT, K, GROUP, BLOCK_M, BLOCK_N, BLOCK_K, STEPS,
    )  # fmt: skip
    values = add_bias(values, bias, strides[2], col, n)
    if norm is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1) / BLOCK_N + eps)[:, None]
        values *= load_block(norm, strides[3], 0, 0, 1, BLOCK_N, 1, BLOCK_N).to(tl.float32)
    if cos is not None:
        cosines = load_block(cos, table_strides[0], row, 0, m, BLOCK_N, BLOCK_M, BLOCK_N).to(tl.float32)
        sines = load_block(sin, table_strides[1], row, 0, m, BLOCK_N, BLOCK_M, BLOCK_N).to(tl.float32)
        values = values * cosines + partners_of(values, INTERLEAVED) * sines
    if position is None:
        store_block(out, strides[4], row, col, m, n, values)
    else:
        store_in_cache(
            out, strides[4], position, position_stride, row, col // BLOCK_N, m, length, slots, values, PTX
        )


@triton.jit
def four_bit_qkv(
    q_x, q_weight, q_scale, q_zeros, k_x, k_weight, k_scale, k_zeros, v_x, v_weight, v_scale, v_zeros,
    q_bias, k_bias, v_bias, q_norm, k_norm, cos, sin, position, k, v, q,
    strides, table_strides, position_stride, m, length, slots, eps, WIDTHS: tl.constexpr,
    INTERLEAVED: tl.constexpr, PTX: tl.constexpr, FORMAT: tl.constexpr, K: tl.constexpr, GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STEPS: tl.constexpr,
    BAND: tl.constexpr,
):  # fmt: skip
    K_START: tl.constexpr = (WIDTHS[0] + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    V_START: tl.constexpr = K_START + (WIDTHS[1] + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    row, col = tile_corner(tl.program_id(0), m, V_START + WIDTHS[2], BLOCK_M, BLOCK_N, BAND)
    if col < K_START:
        section(
            q_x, q_weight, q_scale, q_zeros, q_bias, q_norm, cos, sin, None, q,
            strides[0], table_strides, position_stride, row, col, m, WIDTHS[0], length, slots, eps,
            INTERLEAVED, PTX, FORMAT, K, GROUPS[0], BLOCK_M, BLOCK_N, BLOCK_K, STEPS,
        )  # fmt: skip
    elif col < V_START:
        section(
            k_x, k_weight, k_scale, k_zeros, k_bias, k_norm, cos, sin, position, k,
            strides[1], table_strides, position_stride, row, col - K_START, m, WIDTHS[1], length, slots, eps,
            INTERLEAVED, PTX, FORMAT, K, GROUPS[1], BLOCK_M, BLOCK_N, BLOCK_K, STEPS,
        )  # fmt: skip
    else:
        section(
            v_x, v_weight, v_scale, v_zeros, v_bias, None, None, None, position, v,
            strides[2], table_strides, position_stride, row, col - V_START, m, WIDTHS[2], length, slots, eps,
            INTERLEAVED, PTX, FORMAT, K, GROUPS[2], BLOCK_M, BLOCK_N, BLOCK_K, STEPS,
        )  # fmt: skip
