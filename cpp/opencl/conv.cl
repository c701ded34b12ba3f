// A convolution as an implicit GEMM: positions by filters, with one product for each group. The matrix of
// windows is never stored, as its slices are gathered straight from the images.
//
// K counts through the taps, and within each through the channels, rounded up to whole quads. So a quad
// belongs to one tap. The weight is dense, as [filters, taps, channels].

#include "opencl/operands.cl"

#include "opencl/activations.cl"
#include "opencl/epilogue.cl"
#include "opencl/tiles.cl"
#include "opencl/windows.cl"

struct Source {
  global const Element *x, *weight;
  Windows windows;
  Corner corners[QUADS(TILE_M)];
  uint filter_starts[QUADS(TILE_N)];
};

INLINE int padded_channels(Windows windows) { return (windows.channels + 3) / 4 * 4; }

INLINE Quad fetch_quad(global const Element* data, uint at, uint step, int count) {
  if (step == 1 && count >= 4 && at % 4 == 0) return *(global const Quad*)(data + at);
  return gather(data, at, step, count);
}

INLINE void fetch_slices(Quad* a, Quad* b, const Source* source, int k) {
  const Windows windows = source->windows;
  const uint own_k = k + quad_place(0, TILE_M, true).y;  // all of a work-item's quads share it
  const uint tap = own_k / padded_channels(windows), channel = own_k % padded_channels(windows);
  const int down = tap / windows.taps[1], across = tap % windows.taps[1];
  const int count = down < windows.taps[0] ? windows.channels - (int)channel : 0;
  UNROLLED for (int i = 0; i < QUADS(TILE_M); ++i) {
    const int at = tap_offset(windows, source->corners[i], min(down, windows.taps[0] - 1), across);
    a[i] = fetch_quad(source->x, at + channel * windows.channel_stride, windows.channel_stride,
                      at < 0 ? 0 : count);
  }
  UNROLLED for (int i = 0; i < QUADS(TILE_N); ++i) {
    b[i] = fetch_quad(source->weight, source->filter_starts[i] + tap * windows.channels + channel, 1, count);
  }
}

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void tiled_conv(
    global const Element* restrict x, Layout x_layout, global const Element* restrict weight,
    Layout weight_layout, EPILOGUE_PARAMETERS, Windows windows, int positions, int filters) {
  local Pack stages[STAGES / PACK];
  const Tile tile = own_tile(positions, filters);
  const int taps = windows.taps[0] * windows.taps[1];
  // Rows and columns beyond the result repeat its last one, and are never stored.
  Source source = {x, weight, windows};
  UNROLLED for (int i = 0; i < QUADS(TILE_M); ++i) {
    source.corners[i] = corner_of(windows, min(tile.row + (int)quad_place(i, TILE_M, true).x, positions - 1));
    source.corners[i].image_start += tile.batch * windows.channels * windows.channel_stride;
  }
  UNROLLED for (int i = 0; i < QUADS(TILE_N); ++i) {
    const int filter = min(tile.col + (int)quad_place(i, TILE_N, true).x, filters - 1);
    source.filter_starts[i] = (tile.batch * filters + filter) * taps * windows.channels;
  }
  const int depth = taps * padded_channels(windows);
  compute_tile(&source, tile, positions, filters, depth, (local float*)stages, EPILOGUE_ARGUMENTS);
}
