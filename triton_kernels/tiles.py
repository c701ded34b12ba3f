"""Square tiles of T pixels on a [batch, channel, y, x] map, whose cells are numbered row by row.

Kernels that write a map walk over its pixels and look up what belongs there. So no id can send a store
astray, no two programs write one pixel, and an id out of range has no effect.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.activations import relu
from fused_vendor.triton_kernels.coefficients import coefficient

UNCOVERED = tl.constexpr(-1)
LOWEST_LEVEL = tl.constexpr(-(2**63))


@triton.jit
def at(tensor, strides, indices):
    for d in tl.static_range(len(indices)):
        tensor = tensor + indices[d].to(tl.int64) * strides[d]
    return tensor


@triton.jit
def load_ids(ids, strides, batch, index, count, cells):
    cell = tl.load(at(ids, strides, (batch, index)), index < count, -1)
    valid = (cell >= 0) & (cell < cells)
    return tl.where(valid, cell, 0).to(tl.int32), valid


@triton.jit
def tile_pack(x, ids, out, strides, sizes, count, T: tl.constexpr, BLOCK: tl.constexpr):
    channels, height, width = sizes
    # Tiles run fastest, so that neighbours meet in L2 where their lines share a DRAM page.
    blocks = tl.cdiv(channels * (T * T), BLOCK)
    index, rest = tl.program_id(0) % count, tl.program_id(0) // count
    batch, element = rest // blocks, rest % blocks * BLOCK + tl.arange(0, BLOCK)
    cell, valid = load_ids(ids, strides[1], batch, index, count, (height // T) * (width // T))
    y = cell // (width // T) * T + element // T % T
    column = cell % (width // T) * T + element % T
    inside = element < channels * (T * T)
    values = tl.load(at(x, strides[0], (batch, element // (T * T), y, column)), inside & valid, 0.0)
    tl.store(out + (batch.to(tl.int64) * count + index) * (channels * (T * T)) + element, values, inside)


@triton.jit
def tile_winners(ids, levels, winners, best, strides, count, cells, BLOCK: tl.constexpr):
    """For each cell of one map, the last tile of the highest level. Maxima do not depend on their order."""
    batch = tl.program_id(0)
    block = tl.arange(0, BLOCK)
    winners += batch.to(tl.int64) * cells
    if levels is not None:
        best += batch.to(tl.int64) * cells
    for start in range(0, cells, BLOCK):
        tl.store(winners + start + block, UNCOVERED, start + block < cells)
        if levels is not None:
            tl.store(best + start + block, LOWEST_LEVEL, start + block < cells)
    tl.debug_barrier()
    if levels is not None:
        for start in range(0, count, BLOCK):
            cell, valid = load_ids(ids, strides[0], batch, start + block, count, cells)
            level = tl.load(at(levels, strides[1], (batch, start + block)), start + block < count)
            tl.atomic_max(best + cell, level.to(tl.int64), valid, sem="relaxed")
        tl.debug_barrier()
    for start in range(0, count, BLOCK):
        cell, valid = load_ids(ids, strides[0], batch, start + block, count, cells)
        if levels is not None:
            level = tl.load(at(levels, strides[1], (batch, start + block)), start + block < count)
            valid = valid & (level == tl.load(best + cell, valid, volatile=True))
        tl.atomic_max(winners + cell, start + block, valid, sem="relaxed")


@triton.jit
def map_block(sizes, ROWS: tl.constexpr, COLS: tl.constexpr):
    """This program's batch, its column of channels, and its row of pixels with their y and x."""
    channels, height, width = sizes
    down, across = tl.cdiv(channels, ROWS), tl.cdiv(height * width, COLS)
    program = tl.program_id(0)
    channel = program // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    pixel = program % across * COLS + tl.arange(0, COLS)[None, :]
    return program // across // down, channel, pixel, pixel // width, pixel % width


@triton.jit
def store_map(out, sizes, batch, channel, pixel, values):
    area = sizes[1] * sizes[2]
    pointers = out + (batch.to(tl.int64) * sizes[0] + channel) * area + pixel
    tl.store(pointers, values.to(out.dtype.element_ty), (channel < sizes[0]) & (pixel < area))


@triton.jit
def store_plane(out, sizes, batch, channel, pixel, values):
    """Of the programs that share these pixels, the one with channel 0 does it."""
    area = sizes[1] * sizes[2]
    if tl.min(channel) == 0:
        tl.store(out + batch.to(tl.int64) * area + pixel, values.to(out.dtype.element_ty), pixel < area)


@triton.jit
def load_winners(winners, sizes, batch, pixel, y, T: tl.constexpr):
    """Triton sees runs of equal values in `pixel // T`, but not in `x // T`. Vector loads depend on them."""
    across = sizes[2] // T
    cell = (batch.to(tl.int64) * (sizes[1] // T) + y // T) * across + pixel // T % across
    return tl.load(winners + cell, pixel < sizes[1] * sizes[2], UNCOVERED)


@triton.jit
def store_priority(priority, levels, strides, sizes, batch, channel, pixel, winner):
    if levels is None:
        level = tl.where(winner >= 0, 0, UNCOVERED)
    else:
        level = tl.load(at(levels, strides, (batch, winner)), winner >= 0, UNCOVERED)
    store_plane(priority, sizes, batch, channel, pixel, level)


@triton.jit
def tile_unpack(
    base, tiles, levels, winners, out, priority, strides, sizes,
    T: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    batch, channel, pixel, y, x = map_block(sizes, ROWS, COLS)
    inside = (channel < sizes[0]) & (pixel < sizes[1] * sizes[2])
    winner = load_winners(winners, sizes, batch, pixel, y, T)
    covered = winner >= 0
    tile = tl.load(at(tiles, strides[1], (batch, winner, channel, y % T, pixel % T)), inside & covered)
    kept = tl.load(at(base, strides[0], (batch, channel, y, x)), inside & (winner < 0))
    store_map(out, sizes, batch, channel, pixel, tl.where(covered, tile, kept))
    store_priority(priority, levels, strides[2], sizes, batch, channel, pixel, winner)


@triton.jit
def fusion_gate(
    base, heavy, boundary, uncertainty, boundary_weight, uncertainty_weight, bias, levels, winners,
    out, priority, alphas, strides, given, sizes, T: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """With `winners`, only covered pixels are blended, and the other two maps are written."""
    batch, channel, pixel, y, x = map_block(sizes, ROWS, COLS)
    on_map = pixel < sizes[1] * sizes[2]
    inside = (channel < sizes[0]) & on_map
    values = tl.load(at(base, strides[0], (batch, channel, y, x)), inside).to(tl.float32)
    first = tl.zeros((1, 1), tl.int32)
    edges = tl.load(at(boundary, strides[2], (batch, first, y, x)), on_map).to(tl.float32)
    doubts = tl.load(at(uncertainty, strides[3], (batch, first, y, x)), on_map).to(tl.float32)
    if winners is not None:
        winner = load_winners(winners, sizes, batch, pixel, y, T)
        inside = inside & (winner >= 0)
    others = tl.load(at(heavy, strides[1], (batch, channel, y, x)), inside).to(tl.float32)
    logits = coefficient(boundary_weight, given[0], first, 1) * edges + coefficient(bias, given[2], first, 1)
    alpha = tl.sigmoid(logits + coefficient(uncertainty_weight, given[1], first, 1) * doubts)
    store_map(out, sizes, batch, channel, pixel, tl.where(inside, values + alpha * (others - values), values))
    if winners is not None:
        store_priority(priority, levels, strides[4], sizes, batch, channel, pixel, winner)
        store_plane(alphas, sizes, batch, channel, pixel, alpha)


@triton.jit
def pack_op_unpack(
    x, ids, a, b, c, d, winners, out, strides, given, sizes, count, steps,
    T: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, IDS: tl.constexpr,
):  # fmt: skip
    """A program takes COLS pixels across one row of cells, for `steps` blocks of ROWS (channel, y) lines.

    With no table of `winners`, it finds which of the at most 31 cells in reach are listed, as bits of an int.
    """
    channels, height, width = sizes
    across, down = tl.cdiv(width, COLS), tl.cdiv(channels * T, ROWS * steps)
    left, rest = tl.program_id(0) % across * COLS, tl.program_id(0) // across
    part, rest = rest % down, rest // down
    band, batch = rest % (height // T), rest // (height // T)

    column = left + tl.arange(0, COLS)[None, :]
    if winners is not None:
        cells = (batch.to(tl.int64) * (height // T) + band) * (width // T) + column // T
        listed = tl.load(winners + cells, column < width, UNCOVERED) >= 0
    else:
        bits = tl.zeros((IDS,), tl.int32)
        for start in range(0, count, IDS):
            index = start + tl.arange(0, IDS)
            cell, valid = load_ids(ids, strides[1], batch, index, count, (height // T) * (width // T))
            place = cell - (band * (width // T) + left // T)
            bits |= tl.where(valid & (place >= 0) & (place < 31), 1 << (place & 31), 0)
        listed = (tl.reduce_or(bits, 0) >> (column // T - left // T)) & 1 != 0

    for step in range(steps):
        line = (part * steps + step) * ROWS + tl.arange(0, ROWS)[:, None]
        channel, y = line // T, band * T + line % T
        inside = (channel < channels) & (column < width)
        values = tl.load(at(x, strides[0], (batch, channel, y, column)), inside).to(tl.float32)
        value = coefficient(a, given[0], channel, channels) * values
        value += coefficient(b, given[1], channel, channels)
        gate = coefficient(c, given[2], channel, channels) * values
        gate += coefficient(d, given[3], channel, channels)
        result = tl.where(listed, value * relu(gate), values).to(out.dtype.element_ty)
        tl.store(
            out + ((batch.to(tl.int64) * channels + channel) * height + y) * width + column, result, inside
        )
