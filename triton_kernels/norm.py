"""LayerNorm (CENTRED) and RMSNorm, of x or of x + residual.

A row that fits in registers is read once. A wider one (LOOPED) is read twice, and its statistics are merged
block by block. Either way squares are taken about the mean, so a large mean costs no accuracy.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.activations import activate
from fused_vendor.triton_kernels.rows import follow_previous_kernel, load_rows, load_vector, store_rows


@triton.jit
def load_sum(x, residual, sizes, x_strides, residual_strides, rows, cols, inside):
    values = load_rows(x, sizes, x_strides, rows, cols, inside).to(tl.float32)
    if residual is not None:
        addend = load_rows(residual, sizes, residual_strides, rows, cols, inside)
        values = (values + addend.to(tl.float32)).to(addend.dtype).to(tl.float32)
    return values


@triton.jit
def moments(values, inside, count, CENTRED: tl.constexpr):
    """Each row's mean, and its sum of squares about that."""
    mean = tl.zeros((values.shape[0], 1), tl.float32)
    if CENTRED:
        mean = tl.div_rn(tl.sum(values, 1, keep_dims=True), count.to(tl.float32))
        values = tl.where(inside, values - mean, 0.0)
    return mean, tl.sum(values * values, 1, keep_dims=True)


@triton.jit
def affine(values, weight, bias, weight_stride, bias_stride, cols, width):
    if weight is not None:
        values *= load_vector(weight, weight_stride, cols, width)
    if bias is not None:
        values += load_vector(bias, bias_stride, cols, width)
    return values


@triton.jit
def norm(
    x, residual, weight, bias, out, sums, row_count, width, sizes, x_strides, other_strides, weight_stride,
    bias_stride, eps, CENTRED: tl.constexpr, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr,
    PTX: tl.constexpr, DEPENDENT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, LOOPED: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    block = tl.arange(0, COLS)[None, :]
    follow_previous_kernel(DEPENDENT)
    if LOOPED:
        mean = tl.zeros((ROWS, 1), tl.float32)
        squares = tl.zeros((ROWS, 1), tl.float32)
        for seen in range(0, width, COLS):
            inside = (rows < row_count) & (seen + block < width)
            values = load_sum(x, residual, sizes, x_strides, other_strides, rows, seen + block, inside)
            count = tl.minimum(width - seen, COLS)
            block_mean, block_squares = moments(values, inside, count, CENTRED)
            gap = block_mean - mean
            shift = gap * tl.div_rn(count.to(tl.float32), (seen + count).to(tl.float32))
            squares += block_squares + seen * shift * gap
            mean += shift
    else:
        inside = (rows < row_count) & (block < width)
        values = load_sum(x, residual, sizes, x_strides, other_strides, rows, block, inside)
        mean, squares = moments(values, inside, width, CENTRED)
    inverse_deviation = tl.rsqrt(squares / width + eps)

    # Backwards, so that the second read starts with what is still in the cache.
    blocks = tl.cdiv(width, COLS) if LOOPED else 1
    for step in range(blocks):
        cols = (blocks - 1 - step) * COLS + block
        within = (rows < row_count) & (cols < width)
        kept = (
            load_sum(x, residual, sizes, x_strides, other_strides, rows, cols, within) if LOOPED else values
        )
        if residual is not None:
            store_rows(sums, rows, cols, width, kept, within)
        normed = affine(
            (kept - mean) * inverse_deviation, weight, bias, weight_stride, bias_stride, cols, width
        )
        store_rows(out, rows, cols, width, activate(normed, ACTIVATION, PRECISE, PTX), within)
