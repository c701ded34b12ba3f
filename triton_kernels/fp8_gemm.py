"""The fused GEMM and its gated form on FP8 weights. x is FP8 with a scale, or 16-bit with none.

Hopper's FP8 tensor cores keep only about 14 bits of a running sum. So each step of 128 along K is summed by
itself, scaled, and added in float32. `strides` is as in gemm.py, followed by those of the scales.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.activations import activate
from fused_vendor.triton_kernels.fp8 import from_fp8
from fused_vendor.triton_kernels.gemm import add_bias, finish, load_block, store_block, tile_corner

SPAN = tl.constexpr(128)


@triton.jit
def load_inputs(x, strides, row, step, m, k, ROWS: tl.constexpr, HAS_FP8: tl.constexpr):
    inputs = load_block(x, strides, row, step * SPAN, m, k, ROWS, SPAN)
    if inputs.dtype.primitive_bitwidth == 8 and not HAS_FP8:
        inputs = from_fp8(inputs, tl.float16, HAS_FP8)
    return inputs


@triton.jit
def scales_of_rows(x_scale, strides, row, step, m, ROWS: tl.constexpr):
    """A column of them, or 1 if x has none."""
    if x_scale is None:
        scales = 1.0
    else:
        scales = load_block(x_scale, strides, row, step, m, step + 1, ROWS, 1).to(tl.float32)
    return scales


@triton.jit
def scales_of_columns(weight_scale, strides, col, step, n, COLS: tl.constexpr):
    return load_block(weight_scale, (strides[1], strides[0]), step, col, step + 1, n, 1, COLS).to(tl.float32)


@triton.jit
def add_step(
    sums, inputs, scales, weight, strides, weight_scale, scale_strides, col, step, n, k,
    SCHEME: tl.constexpr, HAS_FP8: tl.constexpr,
):  # fmt: skip
    weights = load_block(weight, strides, col, step * SPAN, n, k, sums.shape[1], SPAN)
    if inputs.dtype.primitive_bitwidth == 16:
        weights = from_fp8(weights, inputs.dtype, HAS_FP8)
    if SCHEME == "block":
        tl.static_assert(SPAN % sums.shape[1] == 0, "a tile must lie within one block")
        offset = (col // SPAN).to(tl.int64) * scale_strides[0] + tl.cast(step, tl.int64) * scale_strides[1]
        scales *= tl.load(weight_scale + offset).to(tl.float32)
    elif SCHEME == "group":
        scales *= scales_of_columns(weight_scale, scale_strides, col, step, n, sums.shape[1])
    return sums + tl.dot(inputs, weights.T) * scales


@triton.jit
def fully_scaled(sums, weight_scale, strides, col, n, SCHEME: tl.constexpr):
    """A weight's scale that holds for all of K is applied once."""
    if SCHEME == "tensor" or SCHEME == "row":
        sums *= scales_of_columns(weight_scale, strides, col, 0, n, sums.shape[1])
    return sums


@triton.jit
def fp8_gemm(
    x, weight, bias, scale, residual, x_scale, weight_scale, out, strides, m, n, k,
    ACTIVATION: tl.constexpr, PRECISE: tl.constexpr, PTX: tl.constexpr, HAS_FP8: tl.constexpr,
    SCHEME: tl.constexpr, X_BY_GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row, col = tile_corner(tile, m, n, BLOCK_M, BLOCK_N, BAND)
        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if not X_BY_GROUP:
            scales = scales_of_rows(x_scale, strides[6], row, 0, m, BLOCK_M)
        for step in range(tl.cdiv(k, SPAN)):
            inputs = load_inputs(x, strides[0], row, step, m, k, BLOCK_M, HAS_FP8)
            if X_BY_GROUP:
                scales = scales_of_rows(x_scale, strides[6], row, step, m, BLOCK_M)
            sums = add_step(
                sums, inputs, scales, weight, strides[1], weight_scale, strides[7], col, step, n, k,
                SCHEME, HAS_FP8,
            )  # fmt: skip
        sums = fully_scaled(sums, weight_scale, strides[7], col, n, SCHEME)
        finish(sums, bias, scale, residual, out, strides, row, col, m, n, ACTIVATION, PRECISE, PTX)


@triton.jit
def fp8_gated_gemm(
    x, gate_weight, up_weight, gate_bias, up_bias, x_scale, gate_scale, up_scale, out, strides, m, n, k,
    ACTIVATION: tl.constexpr, PRECISE: tl.constexpr, PTX: tl.constexpr, HAS_FP8: tl.constexpr,
    SCHEME: tl.constexpr, X_BY_GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row, col = tile_corner(tile, m, n, BLOCK_M, BLOCK_N, BAND)
        gate = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if not X_BY_GROUP:
            scales = scales_of_rows(x_scale, strides[6], row, 0, m, BLOCK_M)
        for step in range(tl.cdiv(k, SPAN)):
            inputs = load_inputs(x, strides[0], row, step, m, k, BLOCK_M, HAS_FP8)
            if X_BY_GROUP:
                scales = scales_of_rows(x_scale, strides[6], row, step, m, BLOCK_M)
            gate = add_step(
                gate, inputs, scales, gate_weight, strides[1], gate_scale, strides[7], col, step, n, k,
                SCHEME, HAS_FP8,
            )  # fmt: skip
            up = add_step(
                up, inputs, scales, up_weight, strides[2], up_scale, strides[8], col, step, n, k,
                SCHEME, HAS_FP8,
            )  # fmt: skip
        gate = add_bias(
            fully_scaled(gate, gate_scale, strides[7], col, n, SCHEME), gate_bias, strides[3], col, n
        )
        up = add_bias(fully_scaled(up, up_scale, strides[8], col, n, SCHEME), up_bias, strides[4], col, n)
        store_block(out, strides[5], row, col, m, n, activate(gate, ACTIVATION, PRECISE, PTX) * up)
