"""LayerNorm (CENTRED) and RMSNorm, of x or of x + residual.

A row that fits in registers is read once, as CHUNKS blocks. A wider one is read twice, and its statistics are
merged block by block. Either way squares are taken about the mean, so a large mean costs no accuracy.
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
def sum_about(mean, chunks, cols, count, SQUARED: tl.constexpr):
    total = tl.zeros_like(chunks[0])
    for i in tl.static_range(len(chunks)):
        gap = chunks[i]
        if mean is not None:
            gap -= mean
            if i == len(chunks) - 1:
                gap = tl.where(cols + i * cols.shape[1] < count, gap, 0.0)
        if SQUARED:
            total += gap * gap
        elif i == 0:
            total = gap
        else:
            total += gap
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def moments(chunks, cols, count, CENTRED: tl.constexpr, REFINED: tl.constexpr):
    """Each row's mean, and its sum of squares about that. The last chunk is zero beyond `count`.

    A sum of fp32 values is a few ulps off, which shows if the row hardly varies. REFINED takes that out.
    """
    if CENTRED:
        mean = tl.div_rn(sum_about(None, chunks, cols, count, False), count.to(tl.float32))
        if REFINED:
            mean += sum_about(mean, chunks, cols, count, False) / count
        squares = sum_about(mean, chunks, cols, count, True)
    else:
        squares = sum_about(None, chunks, cols, count, True)
        mean = tl.zeros_like(squares)
    return mean, squares


@triton.jit
def finish(
    values, mean, inverse_deviation, weight, bias, out, sums, weight_stride, bias_stride, rows, cols,
    row_count, width, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    inside = (rows < row_count) & (cols < width)
    if sums is not None:
        store_rows(sums, rows, cols, width, values, inside)
    values = (values - mean) * inverse_deviation
    if weight is not None:
        values *= load_vector(weight, weight_stride, cols, width)
    if bias is not None:
        values += load_vector(bias, bias_stride, cols, width)
    store_rows(out, rows, cols, width, activate(values, ACTIVATION, PRECISE, PTX), inside)


@triton.jit
def norm(
    x, residual, weight, bias, out, sums, row_count, width, sizes, x_strides, other_strides, weight_stride,
    bias_stride, eps, CENTRED: tl.constexpr, REFINED: tl.constexpr, ACTIVATION: tl.constexpr,
    PRECISE: tl.constexpr, PTX: tl.constexpr, DEPENDENT: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    # Backwards: the last kernel left its last rows in L2, and the next will want our first ones.
    rows = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS + tl.arange(0, ROWS)[:, None]
    block = tl.arange(0, COLS)[None, :]
    follow_previous_kernel(DEPENDENT)
    if CHUNKS is not None:
        chunks = ()
        for i in tl.static_range(CHUNKS):
            inside = (rows < row_count) & (i * COLS + block < width)
            chunks += (
                load_sum(x, residual, sizes, x_strides, other_strides, rows, i * COLS + block, inside),
            )
        mean, squares = moments(chunks, block, width, CENTRED, REFINED)
        inverse_deviation = tl.rsqrt(squares / width + eps)
        for i in tl.static_range(CHUNKS):
            finish(
                chunks[i], mean, inverse_deviation, weight, bias, out, sums, weight_stride, bias_stride, rows,
                i * COLS + block, row_count, width, ACTIVATION, PRECISE, PTX,
            )  # fmt: skip
    else:
        mean = tl.zeros((ROWS, 1), tl.float32)
        squares = tl.zeros((ROWS, 1), tl.float32)
        for seen in range(0, width, COLS):
            inside = (rows < row_count) & (seen + block < width)
            values = load_sum(x, residual, sizes, x_strides, other_strides, rows, seen + block, inside)
            count = tl.minimum(width - seen, COLS)
            block_mean, block_squares = moments((values,), block, count, CENTRED, REFINED)
            gap = block_mean - mean
            shift = gap * tl.div_rn(count.to(tl.float32), (seen + count).to(tl.float32))
            squares += block_squares + seen * shift * gap
            mean += shift
        inverse_deviation = tl.rsqrt(squares / width + eps)
        # Backwards, so that the second read starts with what is still in the cache.
        blocks = tl.cdiv(width, COLS)
        for step in range(blocks):
            cols = (blocks - 1 - step) * COLS + block
            inside = (rows < row_count) & (cols < width)
            values = load_sum(x, residual, sizes, x_strides, other_strides, rows, cols, inside)
            finish(
                values, mean, inverse_deviation, weight, bias, out, sums, weight_stride, bias_stride, rows,
                cols, row_count, width, ACTIVATION, PRECISE, PTX,
            )  # fmt: skip
