// Deals tiles so that all those of a row are worked on at once, by neighbouring blocks.
#pragma once

#include "native_fused/gemm/band_scheduler.cuh"

namespace fv {

struct RowScheduler {
  int tile_rows, tile_cols;
  int high;  // this and `wide` count tiles
  Divisor wide;
  int rounds, clusters;

  // `room` must hold a row.
  static RowScheduler plan(int m, int n, int tile_rows, int tile_cols, int room) {
    const int high = ceil_div(m, tile_rows), wide = ceil_div(n, tile_cols);
    const int rounds = ceil_div(high, room / wide);
    return {tile_rows,         tile_cols, high,
            Divisor::of(wide), rounds,    static_cast<int>(ceil_div(high, rounds)) * wide};
  }

  bool reads_weights_once() const { return high == 1; }

  __device__ int count() const { return high * wide.value; }

  __device__ Corner corner(int tile) const {
    const int row = wide.divide(tile);
    return {row * tile_rows, (tile - row * wide.value) * tile_cols};
  }

  __device__ Sharers of_weights(int cluster) const { return {wide.divide(cluster), wide.divide(clusters)}; }
  __device__ Sharers of_x(int cluster) const {
    return {cluster - wide.divide(cluster) * wide.value, wide.value};
  }
};

}  // namespace fv
