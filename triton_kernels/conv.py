"""Convolution in any number of dimensions, as an implicit GEMM with `linear`'s epilogue.

A row is an output position and a column a filter. K runs over channels and taps, with the channels inside if
they are so in x. Tuples hold the spatial dimensions innermost first; the strides of x and of the weight start
with those of their first two dimensions.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.gemm import accumulate, finish, load_block, no_sums, store_block, tile_corner


@triton.jit
def conv(
    x, weight, bias, scale, residual, out, strides, m, sizes, out_sizes,
    GROUPS: tl.constexpr, FILTERS: tl.constexpr, CHANNELS: tl.constexpr, K: tl.constexpr, TAPS: tl.constexpr,
    STEPS: tl.constexpr, PADDING: tl.constexpr, DILATION: tl.constexpr, PADDED: tl.constexpr,
    CHANNELS_INSIDE: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, PRECISE: tl.constexpr,
    PTX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
):  # fmt: skip
    """FILTERS and CHANNELS are those of one group."""
    GROUP_TILES: tl.constexpr = (FILTERS + BLOCK_N - 1) // BLOCK_N
    row, tile = tile_corner(tl.program_id(0), m, GROUPS * GROUP_TILES, BLOCK_M, 1, BAND)
    group = tile // GROUP_TILES
    col = group * FILTERS + tile % GROUP_TILES * BLOCK_N
    n = (group + 1) * FILTERS

    # Rows and columns beyond the end repeat others, so that the loop needs no mask for them. They wrap
    # around: were they all the last one, its loads would queue at one L2 slice.
    rest = (row + tl.arange(0, BLOCK_M)[:, None]) % m
    repeated = group * FILTERS + (col + tl.arange(0, BLOCK_N)[:, None]) % FILTERS
    filters = weight + repeated.to(tl.int64) * strides[1][0]
    windows = x + (group * CHANNELS).to(tl.int64) * strides[0][1] + tl.zeros((BLOCK_M, 1), tl.int32)
    corners = ()
    for d in tl.static_range(len(sizes)):
        corners += (rest % out_sizes[d] * STEPS[d] - PADDING[d],)
        windows += corners[d].to(tl.int64) * strides[0][d + 2]
        rest //= out_sizes[d]
    windows += rest.to(tl.int64) * strides[0][0]

    sums, dropped = no_sums(BLOCK_M, BLOCK_N)
    for step in range(tl.cdiv(K, BLOCK_K)):
        index = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        if CHANNELS_INSIDE:
            channel, tap = index % CHANNELS, index // CHANNELS
        else:
            channel, tap = index // (K // CHANNELS), index % (K // CHANNELS)
        in_x = channel.to(tl.int64) * strides[0][1]
        in_weight = channel.to(tl.int64) * strides[1][1]
        in_depth = (index < K) | (K % BLOCK_K == 0)
        inside = in_depth
        for d in tl.static_range(len(sizes)):
            shift = tap % TAPS[d] * DILATION[d]
            in_x += shift.to(tl.int64) * strides[0][d + 2]
            in_weight += (tap % TAPS[d]).to(tl.int64) * strides[1][d + 2]
            if PADDED[d]:
                inside = inside & (corners[d] + shift >= 0) & (corners[d] + shift < sizes[d])
            tap //= TAPS[d]
        inputs = tl.load(windows + in_x, inside, 0.0)
        weights = tl.load(filters + in_weight, in_depth, 0.0)
        sums, dropped = accumulate(sums, dropped, inputs, weights.T, PRECISION)
    finish(sums, bias, scale, residual, out, strides, row, col, m, n, ACTIVATION, PRECISE, PTX)


@triton.jit
def to_channels_last(x, out, strides, m, n, ROWS: tl.constexpr, COLS: tl.constexpr):
    row, col = tile_corner(tl.program_id(0), m, n, ROWS, COLS, 16)
    store_block(out, strides[1], row, col, m, n, load_block(x, strides[0], row, col, m, n, ROWS, COLS))
