// Deals the tiles of one dense matrix to persistent blocks.
//
// A scheduler is planned on the host and passed to the kernel. It numbers the tiles of a whole cluster. A
// cluster starts at first() and moves on by stride() while that is below count().
#pragma once

#include "common/abi.h"

namespace fv {

// A corner in the output.
struct Corner {
  int row, col;
};

// Tiles are visited in horizontal bands, column by column, so that those in flight share operands in L2.
// Every second band runs backwards, starting with the weights that the last one left there.
template <int kRows, int kCols, int kClusterSize>
struct BandScheduler {
  // A wave of tiles from a band this high is about square, which needs the least from DRAM.
  static constexpr int kBandRows = 2048;

  int high, wide, band_height;  // counted in tiles
  int rounds;

  // `room` is how many clusters the GPU runs at once.
  static BandScheduler plan(int m, int n, int room) {
    const int high = ceil_div(m, kRows), wide = ceil_div(n, kCols);
    return {high, wide, lesser(kBandRows / kRows, high), int(ceil_div(int64_t{high} * wide, room))};
  }

  // The fewest that need no extra round. They stay in step, so they share more in L2.
  int clusters() const { return ceil_div(int64_t{high} * wide, rounds); }
  bool reads_weights_once() const { return high == 1; }

  __device__ int first() const { return blockIdx.x / kClusterSize; }
  __device__ int stride() const { return gridDim.x / kClusterSize; }
  __device__ int count() const { return high * wide; }

  __device__ Corner corner(int tile) const {
    const int band_tiles = band_height * wide;
    const int band = tile / band_tiles;
    const int in_band = tile - band * band_tiles;
    const int height = min(band_height, high - band * band_height);
    const int column = in_band / height;
    const int row = band * band_height + in_band - column * height;
    return {row * kRows, (band % 2 ? wide - 1 - column : column) * kCols};
  }

  // This cluster's place among those whose first tiles read the same operand.
  struct Sharers {
    int place, count;
  };
  __device__ Sharers of_weights() const { return {first() % band_height, band_height}; }
  __device__ Sharers of_x() const { return {first() / band_height, max(1, stride() / band_height)}; }
};

}  // namespace fv
