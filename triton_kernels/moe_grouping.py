"""Groups the work of a mixture of experts by expert, on the device and in one fixed order.

A *pair* is a token with one of its choices, numbered token * TOP_K + choice. Sorted by expert, and then by
number, the pairs are the *rows* of two grouped products. A pair whose id names no expert gets no row.

Two int32 tables describe the result. They say nothing of columns, so any kernel whose tiles have TILE_ROWS
rows can be scheduled from them.

- `order[row]` is that row's pair.
- `tiles[i]` describes the *band* of the i-th tile of rows: (expert, first tile, first row, end row). A band
  is at most BAND tiles of one expert, which run together and share its weights in L2. The table is as long
  as the worst routing needs, and after the last tile the expert is -1.

The sort is a counting sort with no atomics: each program takes one stretch of `span` pairs. Every table of
comparisons is summed down its columns, which Triton keeps within a thread.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.rows import follow_previous_kernel


@triton.jit
def load_ids(expert_ids, strides, pairs, end, EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    """As int32, with -1 for an id that names no expert and for the pairs from `end` on."""
    offsets = (pairs // TOP_K).to(tl.int64) * strides[0] + (pairs % TOP_K).to(tl.int64) * strides[1]
    ids = tl.load(expert_ids + offsets, pairs < end, -1)
    return tl.where((ids >= 0) & (ids < EXPERTS), ids, -1).to(tl.int32)


@triton.jit
def count_ids(ids, BINS: tl.constexpr):
    return tl.histogram(tl.maximum(ids, 0), BINS, ids >= 0)


@triton.jit
def earlier_equals(ids):
    """For each id, how often it has come before."""
    i = tl.arange(0, ids.shape[0])
    return tl.sum(((ids[:, None] == ids[None, :]) & (i[:, None] < i[None, :])).to(tl.int32), 0)


@triton.jit
def count_pairs(
    expert_ids, counts, id_strides, pair_count, span,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    """counts[stretch, expert]"""
    start = tl.program_id(0) * span
    end = start + tl.minimum(span, pair_count - start)
    follow_previous_kernel(DEPENDENT)
    found = tl.zeros((BINS,), tl.int32)
    for first in range(start, end, BLOCK):
        ids = load_ids(expert_ids, id_strides, first + tl.arange(0, BLOCK), end, EXPERTS, TOP_K)
        found += count_ids(ids, BINS)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), found)


@triton.jit
def write_tiles(tiles, tile_count, totals, TILE_ROWS: tl.constexpr, BAND: tl.constexpr, BLOCK: tl.constexpr):
    """This program's share of the table, from each expert's number of rows."""
    heights = (totals + (TILE_ROWS - 1)) // TILE_ROWS
    tile_ends, row_ends = tl.cumsum(heights, 0), tl.cumsum(totals, 0)
    for first in range(tl.program_id(0) * BLOCK, tile_count, tl.num_programs(0) * BLOCK):
        tile = first + tl.arange(0, BLOCK)
        passed = tl.sum((tile_ends[:, None] <= tile[None, :]).to(tl.int32), 0)
        expert = tl.minimum(passed, totals.shape[0] - 1)
        first_tile = tl.gather(tile_ends - heights, expert, 0)
        skipped = (tile - first_tile) // BAND * BAND
        first_row = tl.gather(row_ends - totals, expert, 0) + skipped * TILE_ROWS
        rows = tl.minimum(tl.gather(row_ends, expert, 0) - first_row, BAND * TILE_ROWS)
        entry, inside = tiles + 4 * tile.to(tl.int64), tile < tile_count
        tl.store(entry, tl.where(passed == expert, expert, -1), inside)
        tl.store(entry + 1, first_tile + skipped, inside)
        tl.store(entry + 2, first_row, inside)
        tl.store(entry + 3, first_row + rows, inside)


@triton.jit
def sort_pairs(
    expert_ids, counts, order, tiles, id_strides, pair_count, span, tile_count,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
    ALL_PAIRS: tl.constexpr, TILE_ROWS: tl.constexpr, BAND: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """With no `counts` there are at most ALL_PAIRS pairs, and each program counts them itself."""
    STEP: tl.constexpr = 8192 // BINS  # of a loop whose blocks have a column for each expert
    start = tl.program_id(0) * span
    end = start + tl.minimum(span, pair_count - start)
    follow_previous_kernel(DEPENDENT)
    if counts is None:
        every = tl.arange(0, ALL_PAIRS)
        all_ids = load_ids(expert_ids, id_strides, every, pair_count, EXPERTS, TOP_K)
        totals, before = count_ids(all_ids, BINS), count_ids(tl.where(every < start, all_ids, -1), BINS)
    else:
        totals, before = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
        for first in range(0, tl.num_programs(0), STEP):
            stretch = first + tl.arange(0, STEP)[:, None]
            block = tl.load(counts + stretch * BINS + tl.arange(0, BINS), stretch < tl.num_programs(0), 0)
            totals += tl.sum(block, 0)
            before += tl.sum(tl.where(stretch < tl.program_id(0), block, 0), 0)

    next_rows = tl.cumsum(totals, 0) - totals + before
    for first in range(start, end, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        ids = load_ids(expert_ids, id_strides, pairs, end, EXPERTS, TOP_K)
        tl.store(order + tl.gather(next_rows, tl.maximum(ids, 0), 0) + earlier_equals(ids), pairs, ids >= 0)
        next_rows += count_ids(ids, BINS)
    write_tiles(tiles, tile_count, totals, TILE_ROWS, BAND, STEP)


@triton.jit
def tile_from_tables(order, tiles, COLUMN_TILES: tl.constexpr, TILE_ROWS: tl.constexpr):
    """This program's expert, first row, column tile, and pairs, with -1 for each row that it lacks.

    Programs go column by column through a band.
    """
    entry = tiles + 4 * (tl.program_id(0) // COLUMN_TILES).to(tl.int64)
    expert, first_row, end_row = tl.load(entry), tl.load(entry + 2), tl.load(entry + 3)
    in_band = tl.program_id(0) - tl.load(entry + 1) * COLUMN_TILES
    height = tl.maximum(tl.cdiv(end_row - first_row, TILE_ROWS), 1)
    row = first_row + in_band % height * TILE_ROWS
    rows = row + tl.arange(0, TILE_ROWS)
    return expert, row, in_band // height, tl.load(order + rows, (rows < end_row) & (expert >= 0), -1)


@triton.jit
def tile_from_ids(ids, COLUMN_TILES: tl.constexpr, TILE_ROWS: tl.constexpr):
    """The same from the ids of all pairs, which is quicker than a launch that sorts, but gives no rows."""
    ranks = earlier_equals(ids)
    starts_tile = (ids >= 0) & (ranks % TILE_ROWS == 0)
    tiles = tl.cumsum(starts_tile.to(tl.int32), 0) - 1
    # Pairs of one expert have consecutive keys, so one search finds the expert and the tile's first rank.
    keys = ids * (ids.shape[0] + TILE_ROWS) + ranks
    first = tl.max(tl.where(starts_tile & (tiles == tl.program_id(0) // COLUMN_TILES), keys, -1))
    is_there = keys[:, None] == first + tl.arange(0, TILE_ROWS)[None, :]
    pairs = tl.max(tl.where(is_there, tl.arange(0, ids.shape[0])[:, None], -1), 0)
    expert = tl.where(first < 0, -1, first // (ids.shape[0] + TILE_ROWS))
    return expert, 0, tl.program_id(0) % COLUMN_TILES, pairs


@triton.jit
def find_tile(
    expert_ids, order, tiles, id_strides, pair_count,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, ALL_PAIRS: tl.constexpr, COLUMN_TILES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):  # fmt: skip
    """With no tables there are at most ALL_PAIRS pairs. The expert is -1 if this program has no work."""
    if order is None:
        ids = load_ids(expert_ids, id_strides, tl.arange(0, ALL_PAIRS), pair_count, EXPERTS, TOP_K)
        found = tile_from_ids(ids, COLUMN_TILES, TILE_ROWS)
    else:
        found = tile_from_tables(order, tiles, COLUMN_TILES, TILE_ROWS)
    return found
