"""Attention with an online softmax: a program holds a block of queries, and streams the keys past it.

Tensors are [batch, head, position, feature], as TMA descriptors or pointers. `strides` has an entry for each.

Where there are too few blocks to fill the GPU, each program takes one `span` of the keys. Its `out` is then
[batch * head, query, span, feature + 2] in fp32: the sums, their total weight and the peak. `merge_spans`
joins those.

With a SEARCH_STEP, a program first finds the range of keys that its boolean mask shows, and reads only those.
That skips the empty slots of a static cache, padding, and all that lies outside a sliding window.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.gemm import load_block, store_block, tile_corner
from fused_vendor.triton_kernels.rows import follow_previous_kernel
from fused_vendor.triton_kernels.softmax import MASKED, finite

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def head_of(tensor, strides, batch, head):
    return tensor + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit
def load_positions(
    tensor, strides, batch, head, first, length, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    if isinstance(tensor, tl.tensor):
        matrix = head_of(tensor, strides, batch, head)
        block = load_block(matrix, (strides[2], strides[3]), first, 0, length, WIDTH, ROWS, COLS)
    else:
        block = tensor.load([batch, head, first, 0]).reshape(ROWS, COLS)
    return block


@triton.jit
def attend(
    sums, total, peak, queries, k, v, mask, strides, batch, head, row, start, end, q_length, k_length, scale,
    EDGE: tl.constexpr, CAUSAL: tl.constexpr, FOLDED: tl.constexpr, MASK_ROWS: tl.constexpr,
    PRECISION: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Takes in the keys from `start` to `end`. Only at the EDGE can some be absent or in the future.

    If FOLDED, the logits and `peak` stay unscaled, and the scale joins the exponent's factor. Either way the
    peak is subtracted first. In one multiply-add with the scale, a large peak's rounding error would be left.
    """
    rate = scale * LOG2_E if FOLDED else LOG2_E
    rows = row + tl.arange(0, sums.shape[0])[:, None]
    for col in range(start, end, BLOCK_N):
        col = tl.multiple_of(col, BLOCK_N)
        keys = load_positions(k, strides[1], batch, head, col, k_length, WIDTH, BLOCK_N, queries.shape[1])
        logits = tl.dot(queries, keys.T, input_precision=PRECISION)
        if not FOLDED:
            logits = tl.fma(logits, scale, 0.0)  # a plain product could be fused with the subtraction
        if mask is not None:
            along = (strides[3][2], strides[3][3])
            given = load_block(mask, along, row, col, q_length, k_length, MASK_ROWS, BLOCK_N)
            if given.dtype == tl.int1:
                logits = tl.where(given, logits, MASKED)
            else:
                logits += given.to(tl.float32)
        if EDGE:
            cols = col + tl.arange(0, BLOCK_N)[None, :]
            visible = cols < k_length
            if CAUSAL:
                visible = visible & (cols <= rows)
            logits = tl.where(visible, logits, MASKED)
        top = tl.maximum(peak, tl.max(logits, 1))
        weights = tl.exp2((logits - finite(top)[:, None]) * rate)
        fading = tl.exp2((peak - finite(top)) * rate)
        total = total * fading + tl.sum(weights, 1)
        peak = top
        values = load_positions(v, strides[2], batch, head, col, k_length, V_WIDTH, BLOCK_N, sums.shape[1])
        if values.dtype == tl.float32:  # one chain of additions through all the keys would lose too much
            sums = tl.fma(sums, fading[:, None], tl.dot(weights, values, input_precision=PRECISION))
        else:
            sums = tl.dot(weights.to(values.dtype), values, sums * fading[:, None])
    return sums, total, peak


@triton.jit
def visible_keys(mask, strides, row, q_length, k_length, ROWS: tl.constexpr, STEP: tl.constexpr):
    """The first key that any of the queries sees, and the one after the last. They are equal if none is seen.

    Each search stops at its first find, so a mask that hides little costs two loads.
    """
    offsets = tl.arange(0, STEP)[None, :]
    first, col = k_length, 0
    while (first == k_length) & (col < k_length):
        given = load_block(mask, strides, row, col, q_length, k_length, ROWS, STEP)
        first = tl.min(tl.where(given, col + offsets, k_length))
        col += tl.minimum(STEP, k_length - col)
    end, col = first, (k_length - 1) // STEP * STEP
    while (end == first) & (first < k_length):
        given = load_block(mask, strides, row, col, q_length, k_length, ROWS, STEP)
        end = tl.max(tl.where(given, col + offsets + 1, first))
        col -= STEP
    return first, end


@triton.jit
def share_of_keys(first, end, k_length, part, parts, BLOCK_N: tl.constexpr):
    """The bounds, in whole blocks, of one of `parts` equal shares of the keys from `first` to `end`."""
    low, high = first // BLOCK_N, tl.where(first < end, tl.cdiv(end, BLOCK_N), 0)
    blocks = tl.cdiv(tl.maximum(high - low, 0), parts)
    low += part * blocks
    high = tl.minimum(high, low + blocks)
    has_keys, end = low < high, tl.minimum(high * BLOCK_N, k_length)
    return tl.where(has_keys, low * BLOCK_N, 0), tl.where(has_keys, end, 0)


@triton.jit
def attention(
    q, k, v, mask, out, strides, batches, heads, group, q_length, k_length, span, scale,
    CAUSAL: tl.constexpr, RAGGED: tl.constexpr, FOLDED: tl.constexpr, MASK_ROWS: tl.constexpr,
    PRECISION: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, COLS: tl.constexpr,
    V_COLS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BAND: tl.constexpr,
    SEARCH_STEP: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    block, start, end, part, spans = tl.program_id(0), 0, k_length, 0, 1
    if span is not None:
        spans = tl.cdiv(k_length, span)
        block, part = block // spans, block % spans
        start, end = part * span, part * span + tl.minimum(span, k_length - part * span)
    # The last queries of a band of heads go first: when causal, they take the longest.
    index, behind = tile_corner(block, batches * heads, q_length, 1, BLOCK_M, BAND)
    row = (tl.cdiv(q_length, BLOCK_M) - 1) * BLOCK_M - behind
    batch, head = index // heads, index % heads
    follow_previous_kernel(DEPENDENT)
    queries = load_positions(q, strides[0], batch, head, row, q_length, WIDTH, BLOCK_M, COLS)
    if mask is not None:
        mask = head_of(mask, strides[3], batch, head)
    if SEARCH_STEP is not None:
        along = (strides[3][2], strides[3][3])
        start, end = visible_keys(mask, along, row, q_length, k_length, MASK_ROWS, SEARCH_STEP)
        start, end = share_of_keys(start, end, k_length, part, spans, BLOCK_N)

    sums = tl.zeros((BLOCK_M, V_COLS), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    peak = tl.full((BLOCK_M,), MASKED, tl.float32)
    if CAUSAL:
        end = tl.minimum(k_length, row + BLOCK_M)
        edge = tl.minimum(k_length, row) // BLOCK_N * BLOCK_N
    else:
        edge = end // BLOCK_N * BLOCK_N
    sums, total, peak = attend(
        sums, total, peak, queries, k, v, mask, strides, batch, head // group, row, start, edge,
        q_length, k_length, scale, False, CAUSAL, FOLDED, MASK_ROWS, PRECISION, WIDTH, V_WIDTH, BLOCK_N,
    )  # fmt: skip
    if CAUSAL or RAGGED:
        sums, total, peak = attend(
            sums, total, peak, queries, k, v, mask, strides, batch, head // group, row, edge, end,
            q_length, k_length, scale, True, CAUSAL, FOLDED, MASK_ROWS, PRECISION, WIDTH, V_WIDTH, BLOCK_N,
        )  # fmt: skip

    if span is None:
        result = tl.where(total[:, None] == 0, 0.0, sums * (1.0 / total)[:, None])
        matrix = head_of(out, strides[4], batch, head)
        store_block(matrix, (strides[4][2], strides[4][3]), row, 0, q_length, V_WIDTH, result)
    else:
        steps = (spans * (V_WIDTH + 2), 1)
        parts = out + index.to(tl.int64) * q_length * steps[0] + part * (V_WIDTH + 2)
        store_block(parts, steps, row, 0, q_length, V_WIDTH, sums)
        store_block(parts + V_WIDTH, steps, row, 0, q_length, 1, total[:, None])
        store_block(parts + V_WIDTH + 1, steps, row, 0, q_length, 1, peak[:, None])


@triton.jit
def merge_spans(
    parts, out, strides, heads, q_length, spans, scale,
    FOLDED: tl.constexpr, V_WIDTH: tl.constexpr, V_COLS: tl.constexpr, SPANS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A program takes one query."""
    index, row = tl.program_id(0) // q_length, tl.program_id(0) % q_length
    parts += tl.program_id(0).to(tl.int64) * spans * (V_WIDTH + 2)
    if DEPENDENT:  # the next GEMM prefetches its weights while the spans are still at work
        tl.extra.cuda.gdc_launch_dependents()
    follow_previous_kernel(DEPENDENT)
    sums = load_block(parts, (V_WIDTH + 2, 1), 0, 0, spans, V_WIDTH, SPANS, V_COLS)
    part = tl.arange(0, SPANS)[:, None]
    totals = tl.load(parts + part * (V_WIDTH + 2) + V_WIDTH, part < spans, 0.0)
    peaks = tl.load(parts + part * (V_WIDTH + 2) + V_WIDTH + 1, part < spans, MASKED)
    fading = tl.exp2((peaks - finite(tl.max(peaks))) * (scale * LOG2_E if FOLDED else LOG2_E))
    total = tl.sum(totals * fading)
    result = tl.where(total == 0, 0.0, tl.sum(sums * fading, 0) * (1.0 / total))
    matrix = head_of(out, strides, index // heads, index % heads)
    store_block(matrix, (strides[2], strides[3]), row, 0, q_length, V_WIDTH, result[None, :])
