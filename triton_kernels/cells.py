"""A step of an RNN or an LSTM: both products in one accumulator, and the gates as its epilogue.

An LSTM's weights and biases are read with their gates interleaved, so that a thread holds all four of a unit.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.activations import relu
from fused_vendor.triton_kernels.gemm import add_product, load_block, no_sums, store_block, tile_corner


@triton.jit
def tanh(x):
    """Triton has none that is portable. Near 0 the usual formula cancels, so a series takes over."""
    s = x * x
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return tl.where(s < 0.0625, series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@triton.jit
def gate_sums(
    x, h, w_ih, w_hh, b_ih, b_hh, strides, row, col, m, n, k, hidden,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    sums, dropped = no_sums(BLOCK_M, BLOCK_N)
    sums, dropped = add_product(
        sums, dropped, x, w_ih, (strides[0], strides[2]), row, col, m, n, k, PRECISION, False, BLOCK_K
    )
    recurrent = (strides[1], strides[3])
    sums, dropped = add_product(
        sums, dropped, h, w_hh, recurrent, row, col, m, n, hidden, PRECISION, False, BLOCK_K
    )
    if b_ih is not None:
        sums += load_block(b_ih, strides[4], col, 0, n, 1, BLOCK_N, 1).T.to(tl.float32)
    if b_hh is not None:
        sums += load_block(b_hh, strides[5], col, 0, n, 1, BLOCK_N, 1).T.to(tl.float32)
    return sums


@triton.jit
def rnn_cell(
    x, h, w_ih, w_hh, b_ih, b_hh, new_h, strides, m, k, hidden,
    RELU: tl.constexpr, PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    row, col = tile_corner(tl.program_id(0), m, hidden, BLOCK_M, BLOCK_N, BAND)
    sums = gate_sums(
        x, h, w_ih, w_hh, b_ih, b_hh, strides, row, col, m, hidden, k, hidden,
        PRECISION, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    store_block(new_h, (hidden, 1), row, col, m, hidden, relu(sums) if RELU else tanh(sums))


@triton.jit
def lstm_cell(
    x, h, w_ih, w_hh, b_ih, b_hh, c, new_h, new_c, strides, m, k, hidden,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
):  # fmt: skip
    row, unit = tile_corner(tl.program_id(0), m, hidden, BLOCK_M, BLOCK_N // 4, BAND)
    cell = load_block(c, strides[6], row, unit, m, hidden, BLOCK_M, BLOCK_N // 4)
    sums = gate_sums(
        x, h, w_ih, w_hh, b_ih, b_hh, strides, row, 4 * unit, m, 4 * hidden, k, hidden,
        PRECISION, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    even, odd = sums.reshape(BLOCK_M, BLOCK_N // 4, 2, 2).split()
    admit, candidate = even.split()
    forget, show = odd.split()
    cell = tl.sigmoid(forget) * cell.to(tl.float32) + tl.sigmoid(admit) * tanh(candidate)
    store_block(new_h, (hidden, 1), row, unit, m, hidden, tl.sigmoid(show) * tanh(cell))
    store_block(new_c, (hidden, 1), row, unit, m, hidden, cell)
