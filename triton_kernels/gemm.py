"""The fused GEMM and its gated form. They share no code with the C++ kernels, which they cross-check.

A matrix is a TMA descriptor or a pointer. `strides` has an entry for each tensor argument: (row stride,
column stride), followed by (rows per batch, batch stride) if it broadcasts along a middle dimension.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.activations import activate


@triton.jit
def tile_corner(tile, m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BAND: tl.constexpr):
    """Tiles go column by column through bands of rows, so that those in flight share operands in L2."""
    band_tiles = BAND * tl.cdiv(n, BLOCK_N)
    first = tile // band_tiles * BAND
    height = tl.minimum(BAND, tl.cdiv(m, BLOCK_M) - first)
    in_band = tile % band_tiles
    return (first + in_band % height) * BLOCK_M, in_band // height * BLOCK_N


@triton.jit
def locate(matrix, strides, row, col, rows, cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    """The pointers of a block, and which of them lie inside the matrix."""
    i = row + tl.arange(0, ROWS)
    j = col + tl.arange(0, COLS)
    if len(strides) == 2:
        starts = i.to(tl.int64) * strides[0]
    else:
        starts = (i % strides[2]).to(tl.int64) * strides[0] + (i // strides[2]).to(tl.int64) * strides[3]
    pointers = matrix + starts[:, None] + j.to(tl.int64)[None, :] * strides[1]
    return pointers, (i < rows)[:, None] & (j < cols)[None, :]


@triton.jit
def load_block(matrix, strides, row, col, rows, cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    if isinstance(matrix, tl.tensor):
        pointers, inside = locate(matrix, strides, row, col, rows, cols, ROWS, COLS)
        block = tl.load(pointers, inside, 0.0)
    else:
        block = matrix.load([row, col])
    return block


@triton.jit
def store_block(matrix, strides, row, col, rows, cols, block):
    if isinstance(matrix, tl.tensor):
        pointers, inside = locate(matrix, strides, row, col, rows, cols, block.shape[0], block.shape[1])
        tl.store(pointers, block.to(matrix.dtype.element_ty), inside)
    else:
        matrix.store([row, col], block.to(matrix.dtype))


@triton.jit
def load_weights(
    weight, strides, col, depth, n, k, TRANSPOSED: tl.constexpr, N: tl.constexpr, K: tl.constexpr
):
    """A [K, N] block."""
    if TRANSPOSED:
        block = load_block(weight, (strides[1], strides[0]), depth, col, k, n, K, N)
    else:
        block = load_block(weight, strides, col, depth, n, k, N, K).T
    return block


@triton.jit
def no_sums(ROWS: tl.constexpr, COLS: tl.constexpr):
    """The pair that `accumulate` takes: the sums, and what rounding has dropped from them."""
    return tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)


@triton.jit
def accumulate(sums, dropped, left, right, PRECISION: tl.constexpr):
    """Adds left @ right. In fp32, one chain of additions along K would lose several times what cuBLAS does.

    So there each block is summed by itself, and what its addition drops is carried into the next.
    """
    if left.dtype == tl.float32 and PRECISION == "ieee":
        block = tl.dot(left, right, dropped, input_precision=PRECISION)
        total = sums + block
        dropped = tl.where(tl.abs(total) < float("inf"), block - (total - sums), 0.0)
    else:
        total = tl.dot(left, right, sums, input_precision=PRECISION)
    return total, dropped


@triton.jit
def add_product(
    sums, dropped, x, weight, strides, row, col, m, n, k,
    PRECISION: tl.constexpr, TRANSPOSED: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    for step in range(tl.cdiv(k, BLOCK_K)):
        depth = step * BLOCK_K
        inputs = load_block(x, strides[0], row, depth, m, k, sums.shape[0], BLOCK_K)
        weights = load_weights(weight, strides[1], col, depth, n, k, TRANSPOSED, sums.shape[1], BLOCK_K)
        sums, dropped = accumulate(sums, dropped, inputs, weights, PRECISION)
    return sums, dropped


@triton.jit
def add_bias(sums, bias, strides, col, n):
    if bias is not None:
        sums += load_block(bias, strides, 0, col, 1, n, 1, sums.shape[1]).to(tl.float32)
    return sums


@triton.jit
def finish(
    sums, bias, scale, residual, out, strides, row, col, m, n,
    ACTIVATION: tl.constexpr, PRECISE: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    if residual is not None:
        addend = load_block(residual, strides[4], row, col, m, n, sums.shape[0], sums.shape[1])
    values = activate(add_bias(sums, bias, strides[2], col, n), ACTIVATION, PRECISE, PTX)
    if scale is not None:
        values *= load_block(scale, strides[3], row, col, m, n, sums.shape[0], sums.shape[1]).to(tl.float32)
    if residual is not None:
        values += addend.to(tl.float32)
    store_block(out, strides[5], row, col, m, n, values)


@triton.jit
def fused_gemm(
    x, weight, bias, scale, residual, out, strides, m, n, k,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, PRECISE: tl.constexpr, PTX: tl.constexpr,
    TRANSPOSED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BAND: tl.constexpr, HALVES: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row, col = tile_corner(tile, m, n, BLOCK_M, BLOCK_N, BAND)
        sums, dropped = no_sums(BLOCK_M, BLOCK_N)
        sums, dropped = add_product(
            sums, dropped, x, weight, strides, row, col, m, n, k, PRECISION, TRANSPOSED, BLOCK_K
        )
        if HALVES:
            left, right = sums.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
            finish(left, bias, scale, residual, out, strides, row, col, m, n, ACTIVATION, PRECISE, PTX)
            col += BLOCK_N // 2
            finish(right, bias, scale, residual, out, strides, row, col, m, n, ACTIVATION, PRECISE, PTX)
        else:
            finish(sums, bias, scale, residual, out, strides, row, col, m, n, ACTIVATION, PRECISE, PTX)


@triton.jit
def gated_gemm(
    x, gate_weight, up_weight, gate_bias, up_bias, out, strides, m, n, k,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, PRECISE: tl.constexpr, PTX: tl.constexpr,
    TRANSPOSED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row, col = tile_corner(tile, m, n, BLOCK_M, BLOCK_N, BAND)
        gate, gate_dropped = no_sums(BLOCK_M, BLOCK_N)
        up, up_dropped = no_sums(BLOCK_M, BLOCK_N)
        for depth in range(0, k, BLOCK_K):
            inputs = load_block(x, strides[0], row, depth, m, k, BLOCK_M, BLOCK_K)
            weights = load_weights(gate_weight, strides[1], col, depth, n, k, TRANSPOSED, BLOCK_N, BLOCK_K)
            gate, gate_dropped = accumulate(gate, gate_dropped, inputs, weights, PRECISION)
            weights = load_weights(up_weight, strides[2], col, depth, n, k, TRANSPOSED, BLOCK_N, BLOCK_K)
            up, up_dropped = accumulate(up, up_dropped, inputs, weights, PRECISION)
        gate = activate(add_bias(gate, gate_bias, strides[3], col, n), ACTIVATION, PRECISE, PTX)
        store_block(out, strides[5], row, col, m, n, gate * add_bias(up, up_bias, strides[4], col, n))
