"""The fused GEMM and its gated form on 4-bit weights.

`strides` is as in gemm.py, and a weight's own are as in four_bit.py. Where a weight's columns have an order
of their own, it is given an x in that order. Short steps are unrolled, STEPS at a time, to keep as many
loads in flight.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.activations import activate
from fused_vendor.triton_kernels.four_bit import add_four_bit_step
from fused_vendor.triton_kernels.gemm import add_bias, finish, load_block, store_block, tile_corner


@triton.jit
def four_bit_product(
    x, x_strides, weight, scale, zeros, strides, row, col, m, n,
    FORMAT: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    rows = col + tl.arange(0, BLOCK_N)
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for depth in tl.range(0, K, BLOCK_K, loop_unroll_factor=STEPS):
        inputs = load_block(x, x_strides, row, depth, m, K, BLOCK_M, BLOCK_K)
        sums = add_four_bit_step(
            sums, inputs, weight, scale, zeros, strides, 0, rows, rows < n, depth, FORMAT, K, GROUP, BLOCK_K
        )
    return sums.T


@triton.jit
def four_bit_gemm(
    x, weight, weight_scale, zeros, bias, scale, residual, out, strides, weight_strides, m, n,
    ACTIVATION: tl.constexpr, PRECISE: tl.constexpr, PTX: tl.constexpr,
    FORMAT: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STEPS: tl.constexpr,
    BAND: tl.constexpr,
):  # fmt: skip
    row, col = tile_corner(tl.program_id(0), m, n, BLOCK_M, BLOCK_N, BAND)
    sums = four_bit_product(
        x, strides[0], weight, weight_scale, zeros, weight_strides[0], row, col, m, n,
        FORMAT, K, GROUP, BLOCK_M, BLOCK_N, BLOCK_K, STEPS,
    )  # fmt: skip
    finish(sums, bias, scale, residual, out, strides, row, col, m, n, ACTIVATION, PRECISE, PTX)


@triton.jit
def four_bit_gated_gemm(
    x, gate_weight, gate_scale, gate_zeros, up_x, up_weight, up_scale, up_zeros, gate_bias, up_bias, out,
    strides, weight_strides, m, n, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr, PTX: tl.constexpr,
    FORMAT: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, SHARES_X: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STEPS: tl.constexpr,
    BAND: tl.constexpr,
):  # fmt: skip
    row, col = tile_corner(tl.program_id(0), m, n, BLOCK_M, BLOCK_N, BAND)
    rows = col + tl.arange(0, BLOCK_N)
    gate = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for depth in tl.range(0, K, BLOCK_K, loop_unroll_factor=STEPS):
        inputs = load_block(x, strides[0], row, depth, m, K, BLOCK_M, BLOCK_K)
        gate = add_four_bit_step(
            gate, inputs, gate_weight, gate_scale, gate_zeros, weight_strides[0], 0, rows, rows < n, depth,
            FORMAT, K, GROUP, BLOCK_K,
        )  # fmt: skip
        if not SHARES_X:
            inputs = load_block(up_x, strides[1], row, depth, m, K, BLOCK_M, BLOCK_K)
        up = add_four_bit_step(
            up, inputs, up_weight, up_scale, up_zeros, weight_strides[1], 0, rows, rows < n, depth,
            FORMAT, K, GROUP, BLOCK_K,
        )  # fmt: skip
    gated = activate(add_bias(gate.T, gate_bias, strides[2], col, n), ACTIVATION, PRECISE, PTX)
    store_block(out, strides[4], row, col, m, n, gated * add_bias(up.T, up_bias, strides[3], col, n))
