"""Attention on sequences that are packed end to end. q and the result are [token, head, feature].

A program takes one head of k and v, and a block of one sequence's rows. A row is a query of one of the GROUP
heads that share those keys, so even a single token fills part of a block, and the keys are read once.

With a `table`, k and v are [page, slot, head, feature] and `k_lengths` holds lengths. With none, they are
[row, head, feature] and it holds offsets. All of those values are clamped before they are used.

With more than one span, a program takes a share of its block's keys. `out` is then [token, head, span,
feature + 2] in fp32, as `merge_spans` takes it. That is decided at run time, so one compiled kernel serves
every size.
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
from fused_vendor.triton_kernels.rows import follow_previous_kernel
from fused_vendor.triton_kernels.softmax import MASKED

SEARCH_STEP = tl.constexpr(512)


@triton.jit
def clamped(value, low, high):
    return tl.maximum(tl.minimum(value, high), low)


@triton.jit
def owner_of(block, offsets, sequences, tokens, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    """A block's sequence, that sequence's first and end token, and the block's first row within it.

    The tokens before the first offset count as sequence -1, and those after the last as one more. Sequence s
    has the blocks from `start * GROUP // BLOCK_M + s + 1` on, which leaves it enough whatever the lengths
    are. An offset that is less than an earlier one counts as that one, so every token has exactly one owner.
    """
    after, start, end, first = sequences + 1, tokens * 0, tokens, 0
    while (after > sequences) & (first <= sequences):
        at = first + tl.arange(0, SEARCH_STEP)
        given = clamped(tl.load(offsets + at, at <= sequences, 0), 0, tokens)
        is_later = (given * GROUP // BLOCK_M + at + 1 > block) & (at <= sequences)
        after = tl.min(tl.where(is_later, at, sequences + 1))
        start = tl.maximum(start, tl.max(tl.where(at < after, given, 0)))
        end = tl.min(tl.where((at == after) & is_later, given, tokens))
        first += SEARCH_STEP
    return after - 1, start, tl.maximum(start, end), (block - start * GROUP // BLOCK_M - after) * BLOCK_M


@triton.jit
def load_features(rows, stride, inside, WIDTH: tl.constexpr, COLS: tl.constexpr):
    cols = tl.arange(0, COLS)[None, :]
    return tl.load(rows[:, None] + cols.to(tl.int64) * stride, inside[:, None] & (cols < WIDTH), 0.0)


@triton.jit
def store_features(rows, inside, block, WIDTH: tl.constexpr):
    cols = tl.arange(0, block.shape[1])[None, :]
    tl.store(rows[:, None] + cols, block.to(rows.dtype.element_ty), inside[:, None] & (cols < WIDTH))


@triton.jit
def attend(
    sums, total, peak, queries, k, v, table, k_strides, v_strides, pages, own, start, end, low, high, scale,
    softcap, window, EDGE: tl.constexpr, FOLDED: tl.constexpr, PRECISION: tl.constexpr, PAGE: tl.constexpr,
    WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Takes in the keys from `start` to `end`. Any outside `low` and `high` may be NaN, so are not read."""
    rate = scale * LOG2_E if FOLDED else LOG2_E
    for col in range(start, end, BLOCK_N):
        cols = tl.multiple_of(col, BLOCK_N) + tl.arange(0, BLOCK_N)
        inside = (cols >= low) & (cols < high) if EDGE else tl.full((BLOCK_N,), True, tl.int1)
        if table is None:
            k_rows, v_rows = cols.to(tl.int64) * k_strides[1], cols.to(tl.int64) * v_strides[1]
        else:
            page = clamped(tl.load(table + cols // PAGE, inside, 0), 0, pages - 1).to(tl.int64)
            slot = (cols % PAGE).to(tl.int64)
            k_rows = page * k_strides[0] + slot * k_strides[1]
            v_rows = page * v_strides[0] + slot * v_strides[1]
        keys = load_features(k + k_rows, k_strides[3], inside, WIDTH, queries.shape[1])
        logits = logits_of(queries, keys, scale, softcap, FOLDED, PRECISION)
        if EDGE:
            logits = tl.where(
                inside[None, :] & in_window(own[:, None], cols[None, :], window), logits, MASKED
            )
        weights, fading, total, peak = weigh(logits, total, peak, rate)
        values = load_features(v + v_rows, v_strides[3], inside, V_WIDTH, sums.shape[1])
        sums = add_values(sums, fading, weights, values, PRECISION)
    return sums, total, peak


@triton.jit
def packed_attention(
    q, k, v, table, q_offsets, k_lengths, sinks, out, q_strides, k_strides, v_strides, table_stride, tokens,
    sequences, pages, most_keys, spans, scale, softcap, window,
    K_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, HAS_LEFT: tl.constexpr,
    FOLDED: tl.constexpr, PRECISION: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
    COLS: tl.constexpr, V_COLS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    """k and v have four strides each. With no table, the first of them is unused."""
    part, index = tl.program_id(0) % spans, tl.program_id(0) // spans
    k_head = index % K_HEADS
    # A sequence's last queries go first: when causal, they take the longest.
    block = tokens * GROUP // BLOCK_M + sequences + 1 - index // K_HEADS
    follow_previous_kernel(DEPENDENT)
    sequence, first_token, end_token, row = owner_of(block, q_offsets, sequences, tokens, GROUP, BLOCK_M)
    q_length = end_token - first_token
    if (row < 0) | (row >= q_length * GROUP):
        return

    is_real = (sequence >= 0) & (sequence < sequences)
    k += k_head.to(tl.int64) * k_strides[2]
    v += k_head.to(tl.int64) * v_strides[2]
    if table is None:
        first_key = clamped(tl.load(k_lengths + sequence, is_real, 0), 0, most_keys)
        k_length = clamped(tl.load(k_lengths + sequence + 1, is_real, 0), first_key, most_keys) - first_key
        k += first_key.to(tl.int64) * k_strides[1]
        v += first_key.to(tl.int64) * v_strides[1]
    else:
        k_length = clamped(tl.load(k_lengths + sequence, is_real, 0), 0, most_keys)
        table += sequence.to(tl.int64) * table_stride

    rows = row + tl.arange(0, BLOCK_M)
    query, head, is_query = rows // GROUP, k_head * GROUP + rows % GROUP, rows < q_length * GROUP
    token = (first_token + query).to(tl.int64)
    q_rows = q + token * q_strides[0] + head.to(tl.int64) * q_strides[1]
    queries = load_features(q_rows, q_strides[2], is_query, WIDTH, COLS)

    shift = k_length - q_length
    last = tl.minimum((row + BLOCK_M - 1) // GROUP, q_length - 1)
    low, inner, edge, high = band_of(row // GROUP + shift, last + shift, k_length, window, BLOCK_N)
    start, end = share_of_keys(low, high, high, part, spans, BLOCK_N)
    bounds = (start, clamped(inner, start, end), clamped(edge, start, end), end)

    sums = tl.zeros((BLOCK_M, V_COLS), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    peak = tl.full((BLOCK_M,), MASKED, tl.float32)
    for stage in tl.static_range(0 if HAS_LEFT else 1, 3):
        sums, total, peak = attend(
            sums, total, peak, queries, k, v, table, k_strides, v_strides, pages, query + shift,
            bounds[stage], bounds[stage + 1], low, high, scale, softcap, window, stage != 1, FOLDED,
            PRECISION, PAGE, WIDTH, V_WIDTH, BLOCK_N,
        )  # fmt: skip

    place = token * (K_HEADS * GROUP) + head
    if spans == 1:
        if sinks is not None:
            total = with_sink(total, peak, tl.load(sinks + head), scale, FOLDED)
        result = tl.where(total[:, None] == 0, 0.0, sums * (1.0 / total)[:, None])
        store_features(out + place * V_WIDTH, is_query, result, V_WIDTH)
    else:
        parts = out.to(tl.pointer_type(tl.float32)) + (place * spans + part) * (V_WIDTH + 2)
        store_features(parts, is_query, sums, V_WIDTH)
        tl.store(parts + V_WIDTH, total, is_query)
        tl.store(parts + V_WIDTH + 1, peak, is_query)
