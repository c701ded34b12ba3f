// Deals the tiles of one dense matrix to persistent blocks.
//
// A scheduler is planned on the host and passed to the kernel. It numbers the tiles of a whole cluster, from
// 0 to count(). Cluster c starts at tile c, and moves on by the number of clusters.
#pragma once

#include "common/abi.h"

namespace fv {

// A corner in the output.
struct Corner {
  int row, col;
};

// A cluster's place among those whose first tiles read the same operand.
struct Sharers {
  int place, count;
};

// Divides by multiplying. A real division takes hundreds of cycles, which nothing hides when K is short.
struct Divisor {
  int value;
  uint32_t multiplier, shift;

  static Divisor of(int value) {
    uint32_t shift = 0;
    while (int64_t{1} << shift < value) ++shift;
    return {value, static_cast<uint32_t>((((uint64_t{1} << shift) - value) << 32) / value + 1), shift};
  }

  __device__ int divide(int dividend) const { return (__umulhi(dividend, multiplier) + dividend) >> shift; }
};

// Tiles are visited in horizontal bands, column by column, so that those in flight share operands in L2.
// Every second band runs backwards, starting with the weights that the last one left there.
struct BandScheduler {
  // A wave of tiles from a band this high is about square, which needs the least from DRAM.
  static constexpr int kBandRows = 2048;

  int tile_rows, tile_cols;
  int high, wide;  // this and the rest count tiles
  Divisor band_tiles, band_height, last_band_height;
  int rounds;
  int clusters;  // the fewest that need no extra round: they stay in step, so they share more in L2

  // `room` is how many clusters the GPU runs at once.
  static BandScheduler plan(int m, int n, int tile_rows, int tile_cols, int room) {
    const int high = ceil_div(m, tile_rows), wide = ceil_div(n, tile_cols);
    const int height = lesser(kBandRows / tile_rows, high), rounds = ceil_div(high * wide, room);
    return {tile_rows,
            tile_cols,
            high,
            wide,
            Divisor::of(height * wide),
            Divisor::of(height),
            Divisor::of((high - 1) % height + 1),
            rounds,
            static_cast<int>(ceil_div(high * wide, rounds))};
  }

  bool reads_weights_once() const { return high == 1; }

  __device__ int count() const { return high * wide; }

  __device__ Corner corner(int tile) const {
    const int band = band_tiles.divide(tile), top = band * band_height.value;
    const int in_band = tile - band * band_tiles.value;
    const Divisor height = top + band_height.value < high ? band_height : last_band_height;
    const int column = height.divide(in_band);
    return {(top + in_band - column * height.value) * tile_rows,
            (band % 2 ? wide - 1 - column : column) * tile_cols};
  }

  __device__ Sharers of_weights(int cluster) const {
    return {cluster - band_height.divide(cluster) * band_height.value, band_height.value};
  }
  __device__ Sharers of_x(int cluster) const {
    return {band_height.divide(cluster), max(1, band_height.divide(clusters))};
  }
};

}  // namespace fv
