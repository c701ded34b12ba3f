"""Max and average pooling, on blocks of output positions by channels. Pairs are (height, width).

Where the width is contiguous, a stride of 2 would leave one element for each load. So each output gets PHASES
lanes, one for each input column up to the next window's start. The lanes load whole vectors, and are merged
at the end.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.gemm import store_block, tile_corner


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def take_in(
    result, planes, present, top, left, down, across, strides, sizes,
    MAX: tl.constexpr, SIZE: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,
    PHASES: tl.constexpr,
):  # fmt: skip
    if PHASES > 1:
        shift = (across - (PADDING[1] + PHASES - 1) // PHASES) * PHASES
    else:
        shift = across * DILATION[1]
    y, x = top + down * DILATION[0], left + shift
    inside = present & (y >= 0) & (y < sizes[0]) & (x >= 0) & (x < sizes[1])
    neutral = float("-inf") if MAX else 0.0
    pointers = planes + (y.to(tl.int64) * strides[2] + x.to(tl.int64) * strides[3])
    values = tl.load(pointers, inside, neutral).to(tl.float32)
    if PHASES > 1:
        tap = shift + PADDING[1] + tl.arange(0, result.shape[0])[:, None] % PHASES
        values = tl.where((tap >= 0) & (tap < SIZE[1]), values, neutral)
    return larger(result, values) if MAX else result + values


@triton.jit
def window_extent(
    index, size, SIZE: tl.constexpr, STEP: tl.constexpr, PAD: tl.constexpr, BORDER: tl.constexpr
):
    """BORDER is how much of the padding counts."""
    return tl.minimum(index * STEP - PAD + SIZE, size + BORDER) - tl.maximum(index * STEP - PAD, -BORDER)


@triton.jit
def pool(
    x, out, strides, m, n, sizes, out_sizes, divisor,
    MAX: tl.constexpr, SIZE: tl.constexpr, STEP: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr,
    BORDER: tl.constexpr, PHASES: tl.constexpr, ACROSS: tl.constexpr, UNROLLED: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """ACROSS is the number of loads along a window's width."""
    row, col = tile_corner(tl.program_id(0), m, n, ROWS, COLS, 1)
    lanes = row * PHASES + tl.arange(0, ROWS * PHASES)[:, None]
    cols = col + tl.arange(0, COLS)[None, :]
    line, left = lanes // (out_sizes[1] * PHASES), lanes % (out_sizes[1] * PHASES)
    if PHASES == 1:
        left = left * STEP[1] - PADDING[1]
    top = line % out_sizes[0] * STEP[0] - PADDING[0]
    planes = x + (line // out_sizes[0]).to(tl.int64) * strides[0][0] + cols.to(tl.int64) * strides[0][1]
    present = (lanes < m * PHASES) & (cols < n)

    result = tl.full((ROWS * PHASES, COLS), float("-inf") if MAX else 0.0, tl.float32)
    if UNROLLED:
        for tap in tl.static_range(SIZE[0] * ACROSS):
            result = take_in(
                result, planes, present, top, left, tap // ACROSS, tap % ACROSS, strides[0], sizes,
                MAX, SIZE, PADDING, DILATION, PHASES,
            )  # fmt: skip
    else:
        for tap in range(SIZE[0] * ACROSS):
            result = take_in(
                result, planes, present, top, left, tap // ACROSS, tap % ACROSS, strides[0], sizes,
                MAX, SIZE, PADDING, DILATION, PHASES,
            )  # fmt: skip
    for _ in tl.static_range((PHASES > 1) + (PHASES > 2)):
        even, odd = result.reshape(result.shape[0] // 2, 2, COLS).permute(0, 2, 1).split()
        result = larger(even, odd) if MAX else even + odd

    if divisor is not None:
        result *= 1.0 / divisor
    elif not MAX:
        rows = row + tl.arange(0, ROWS)[:, None]
        down, across = rows // out_sizes[1] % out_sizes[0], rows % out_sizes[1]
        height = window_extent(down, sizes[0], SIZE[0], STEP[0], PADDING[0], BORDER[0])
        width = window_extent(across, sizes[1], SIZE[1], STEP[1], PADDING[1], BORDER[1])
        result *= 1.0 / (height * width)
    store_block(out, strides[1], row, col, m, n, result)
