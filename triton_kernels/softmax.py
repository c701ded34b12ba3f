"""Masked softmax and log-softmax.

A row that fits in registers is read once, as CHUNKS blocks. A wider one is read twice, with an online maximum
and sum.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.rows import follow_previous_kernel, load_rows, store_rows

MASKED = tl.constexpr(float("-inf"))


@triton.jit
def load_logits(x, mask, scale, sizes, x_strides, mask_strides, rows, cols, inside):
    logits = load_rows(x, sizes, x_strides, rows, cols, inside).to(tl.float32) * scale
    if mask is not None:
        given = load_rows(mask, sizes, mask_strides, rows, cols, inside)
        if given.dtype == tl.int1:
            inside = given  # it is False outside the row too
        else:
            logits += given.to(tl.float32)
    return tl.where(inside, logits, MASKED)


@triton.jit
def finite(peak):
    return tl.where(peak == MASKED, 0.0, peak)


@triton.jit
def normalised(logits, peak, total, LOG: tl.constexpr):
    if LOG:
        result = logits - peak - tl.log(total)
    else:
        result = tl.where(logits == MASKED, 0.0, tl.exp(logits - peak) * (1.0 / total))
    return result


@triton.jit
def softmax(
    x, mask, out, row_count, width, sizes, x_strides, other_strides, scale,
    LOG: tl.constexpr, DEPENDENT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    block = tl.arange(0, COLS)[None, :]
    follow_previous_kernel(DEPENDENT)
    if CHUNKS is None:
        peak = tl.full((ROWS, 1), MASKED, tl.float32)
        total = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, width, COLS):
            inside = (rows < row_count) & (start + block < width)
            logits = load_logits(x, mask, scale, sizes, x_strides, other_strides, rows, start + block, inside)
            top = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
            total = total * tl.exp(peak - finite(top)) + tl.sum(
                tl.exp(logits - finite(top)), 1, keep_dims=True
            )
            peak = top
        # Backwards, so that the second read starts with what is still in the cache.
        blocks = tl.cdiv(width, COLS)
        for step in range(blocks):
            cols = (blocks - 1 - step) * COLS + block
            inside = (rows < row_count) & (cols < width)
            logits = load_logits(x, mask, scale, sizes, x_strides, other_strides, rows, cols, inside)
            store_rows(out, rows, cols, width, normalised(logits, peak, total, LOG), inside)
    else:
        chunks = ()
        peaks = tl.full((ROWS, COLS), MASKED, tl.float32)
        for i in tl.static_range(CHUNKS):
            cols = i * COLS + block
            inside = (rows < row_count) & (cols < width)
            chunks += (load_logits(x, mask, scale, sizes, x_strides, other_strides, rows, cols, inside),)
            peaks = tl.maximum(peaks, chunks[i])
        peak = tl.max(peaks, 1, keep_dims=True)
        totals = tl.exp(chunks[0] - peak)
        for i in tl.static_range(1, CHUNKS):
            totals += tl.exp(chunks[i] - peak)
        total = tl.sum(totals, 1, keep_dims=True)
        for i in tl.static_range(CHUNKS):
            cols = i * COLS + block
            inside = (rows < row_count) & (cols < width)
            store_rows(out, rows, cols, width, normalised(chunks[i], peak, total, LOG), inside)
