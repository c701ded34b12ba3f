"""Attention with an online softmax: a program holds a block of queries, and streams the keys past it.

Tensors are [batch, head, position, feature], as TMA descriptors or pointers. `strides` has an entry for each.

With few queries, those of the STACKED heads that share their keys count as the queries of one head. If each
has several, the strides of q, the mask and the result end with that number and the stride of a stacked head.

Where there are too few blocks to fill the GPU, each program takes one `span` of the keys. Its `out` is then
[batch * head, query, span, feature + 2] in fp32: the sums, their total weight and the peak. `merge_spans`
joins those.

There are two ways to avoid what a boolean mask hides. With a SEARCH_STEP, a program first finds the range of
keys that its mask shows, which suits a decode step. With `lists`, `list_blocks` has gone through the mask
once for all the heads that share it. A program then takes only the listed blocks, and reads the mask only for
those that it hides a part of.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.attention_steps import (
    LOG2_E,
    add_values,
    band_of,
    in_window,
    logits_of,
    share_of_keys,
    weigh,
    with_sink,
)
from fused_vendor.triton_kernels.gemm import load_block, store_block, tile_corner
from fused_vendor.triton_kernels.rows import follow_previous_kernel
from fused_vendor.triton_kernels.softmax import MASKED, finite


@triton.jit
def head_of(tensor, strides, batch, head):
    return tensor + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit
def load_positions(
    tensor, strides, batch, head, first, length, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    if isinstance(tensor, tl.tensor):
        matrix = head_of(tensor, strides, batch, head)
        block = load_block(matrix, strides[2:], first, 0, length, WIDTH, ROWS, COLS)
    else:
        block = tensor.load([batch, head, first, 0]).reshape(ROWS, COLS)
    return block


@triton.jit
def attend(
    sums, total, peak, queries, k, v, mask, listed, strides, batch, head, row, start, end, q_length, k_length,
    scale, softcap, window, EDGE: tl.constexpr, CAUSAL: tl.constexpr, FOLDED: tl.constexpr,
    MASK_ROWS: tl.constexpr, PRECISION: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Takes in the keys from `start` to `end`, counted along the `listed` blocks if there are any.

    Only at the EDGE can some be absent, in the future or outside the window.
    """
    rate = scale * LOG2_E if FOLDED else LOG2_E
    rows = row + tl.arange(0, sums.shape[0])[:, None]
    for step in range(start, end, BLOCK_N):
        if listed is None:
            col = tl.multiple_of(step, BLOCK_N)
        else:
            col = tl.load(listed + step // BLOCK_N) * BLOCK_N
        keys = load_positions(k, strides[1], batch, head, col, k_length, WIDTH, BLOCK_N, queries.shape[1])
        logits = logits_of(queries, keys, scale, softcap, FOLDED, PRECISION)
        if mask is not None:
            along = strides[3][2:]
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
            if window is not None:
                visible = visible & in_window(rows, cols, window)
            logits = tl.where(visible, logits, MASKED)
        weights, fading, total, peak = weigh(logits, total, peak, rate)
        values = load_positions(v, strides[2], batch, head, col, k_length, V_WIDTH, BLOCK_N, sums.shape[1])
        sums = add_values(sums, fading, weights, values, PRECISION)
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
def list_blocks(
    mask, lists, strides, heads, row_blocks, q_length, k_length, window,
    MASK_ROWS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCKS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A program takes a block of queries, and lists the blocks of keys that they see in whole, and in part.

    `lists` is [batch, head, block of queries, 2, 1 + blocks of keys], and each list starts with its length.
    """
    index, row = tl.program_id(0) // row_blocks, tl.program_id(0) % row_blocks * BLOCK_M
    room = 1 + tl.cdiv(k_length, BLOCK_N)
    lists += tl.program_id(0).to(tl.int64) * 2 * room
    mask = head_of(mask, strides, index // heads, index % heads)
    last = tl.minimum(row + BLOCK_M, q_length) - 1
    low, inner, edge, high = band_of(row, last, k_length, window, BLOCK_N)
    size = tl.minimum(last + 1 - row, MASK_ROWS) * BLOCK_N
    wholes, partials = 0, 0
    follow_previous_kernel(DEPENDENT)
    for first in range(low // BLOCK_N, tl.where(low < high, tl.cdiv(high, BLOCK_N), 0), BLOCKS):
        along, blocks = strides[2:], first + tl.arange(0, BLOCKS)
        given = load_block(mask, along, row, first * BLOCK_N, q_length, k_length, MASK_ROWS, BLOCKS * BLOCK_N)
        seen = tl.sum(tl.sum(given.to(tl.int32), 0).reshape(BLOCKS, BLOCK_N), 1)
        is_whole = (seen == size) & (blocks * BLOCK_N >= inner) & ((blocks + 1) * BLOCK_N <= edge)
        is_partial = (seen > 0) & (blocks * BLOCK_N < high) & ~is_whole
        tl.store(lists + wholes + tl.cumsum(is_whole.to(tl.int32), 0), blocks, is_whole)
        tl.store(lists + room + partials + tl.cumsum(is_partial.to(tl.int32), 0), blocks, is_partial)
        wholes += tl.sum(is_whole.to(tl.int32))
        partials += tl.sum(is_partial.to(tl.int32))
    tl.store(lists, wholes)
    tl.store(lists + room, partials)


@triton.jit
def attention(
    q, k, v, mask, sinks, lists, out, strides, list_strides, batches, heads, group, q_length,
    k_length, span, scale, softcap, window,
    CAUSAL: tl.constexpr, HAS_LEFT: tl.constexpr, RAGGED: tl.constexpr, FOLDED: tl.constexpr,
    MASK_ROWS: tl.constexpr, PRECISION: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    COLS: tl.constexpr, V_COLS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BAND: tl.constexpr, SEARCH_STEP: tl.constexpr, STACKED: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A `window` has causality in it, and then CAUSAL is off."""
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
        along = strides[3][2:]
        start, end = visible_keys(mask, along, row, q_length, k_length, MASK_ROWS, SEARCH_STEP)
        start, end = share_of_keys(start, end, k_length, part, spans, BLOCK_N)

    sums = tl.zeros((BLOCK_M, V_COLS), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    peak = tl.full((BLOCK_M,), MASKED, tl.float32)
    if lists is not None:
        lists = head_of(lists, list_strides, batch, head) + (row // BLOCK_M).to(tl.int64) * list_strides[2]
        partials = lists + 1 + tl.cdiv(k_length, BLOCK_N)
        sums, total, peak = attend(
            sums, total, peak, queries, k, v, None, lists + 1, strides, batch, head // group, row, 0,
            tl.load(lists) * BLOCK_N, q_length, k_length, scale, softcap, window, False, CAUSAL, FOLDED,
            MASK_ROWS, PRECISION, WIDTH, V_WIDTH, BLOCK_N,
        )  # fmt: skip
        sums, total, peak = attend(
            sums, total, peak, queries, k, v, mask, partials + 1, strides, batch, head // group, row, 0,
            tl.load(partials) * BLOCK_N, q_length, k_length, scale, softcap, window,
            CAUSAL or window is not None, CAUSAL, FOLDED, MASK_ROWS, PRECISION, WIDTH, V_WIDTH, BLOCK_N,
        )  # fmt: skip
    else:
        inner = start
        if window is not None:
            last = tl.minimum(row + BLOCK_M, q_length) - 1
            start, inner, edge, end = band_of(row, last, k_length, window, BLOCK_N)
            start = tl.where(start < end, start // BLOCK_N * BLOCK_N, end)
        elif CAUSAL:
            end = tl.minimum(k_length, row + BLOCK_M)
            edge = tl.minimum(k_length, row) // BLOCK_N * BLOCK_N
        else:
            edge = end // BLOCK_N * BLOCK_N
        bounds = (start, inner, edge, end)
        for stage in tl.static_range(0 if HAS_LEFT else 1, 3 if RAGGED else 2):
            sums, total, peak = attend(
                sums, total, peak, queries, k, v, mask, None, strides, batch, head // group, row,
                bounds[stage], bounds[stage + 1], q_length, k_length, scale, softcap, window, stage != 1,
                CAUSAL, FOLDED, MASK_ROWS, PRECISION, WIDTH, V_WIDTH, BLOCK_N,
            )  # fmt: skip

    if span is None:
        if sinks is not None:
            rows = row + tl.arange(0, BLOCK_M)
            sink = tl.load(sinks + head * STACKED + rows // (q_length // STACKED), rows < q_length, 0.0)
            total = with_sink(total, peak, sink, scale, FOLDED)
        result = tl.where(total[:, None] == 0, 0.0, sums * (1.0 / total)[:, None])
        matrix = head_of(out, strides[4], batch, head)
        store_block(matrix, strides[4][2:], row, 0, q_length, V_WIDTH, result)
    else:
        steps = (spans * (V_WIDTH + 2), 1)
        parts = out + index.to(tl.int64) * q_length * steps[0] + part * (V_WIDTH + 2)
        store_block(parts, steps, row, 0, q_length, V_WIDTH, sums)
        store_block(parts + V_WIDTH, steps, row, 0, q_length, 1, total[:, None])
        store_block(parts + V_WIDTH + 1, steps, row, 0, q_length, 1, peak[:, None])


@triton.jit
def merge_spans(
    parts, sinks, out, strides, heads, q_length, spans, scale,
    FOLDED: tl.constexpr, V_WIDTH: tl.constexpr, V_COLS: tl.constexpr, SPANS: tl.constexpr,
    STACKED: tl.constexpr, DEPENDENT: tl.constexpr,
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
    if sinks is not None:
        sink = tl.load(sinks + index % heads * STACKED + row // (q_length // STACKED))
        total = with_sink(total, tl.max(peaks), sink, scale, FOLDED)
    result = tl.where(total == 0, 0.0, tl.sum(sums * fading, 0) * (1.0 / total))
    matrix = head_of(out, strides, index // heads, index % heads)
    store_block(matrix, strides[2:], row, 0, q_length, V_WIDTH, result[None, :])
