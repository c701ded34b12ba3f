// Deals the tiles of a grouped product to persistent blocks, from the tables in routing.cuh.
//
// Tiles are numbered expert by expert. Within an expert they go in bands, column by column, so that those in
// flight share operands in L2.
#pragma once

#include "native_fused/moe/routing.cuh"
#include "native_fused/sm90/wgmma_widths.cuh"

namespace fv::moe {

struct alignas(16) Tile {
  int expert, row, rows, column;  // `column` counts tiles
};

// The blocks of a cluster take neighbouring tiles of the same rows, and each loads a part of those for all.
struct Columns {
  int clusters;     // side by side, across the result
  int log_cluster;  // of its blocks

  __host__ __device__ int cluster_size() const { return 1 << log_cluster; }
  __device__ int rank() const { return blockIdx.x & (cluster_size() - 1); }
  __device__ int tile_in(uint32_t cluster) const { return (cluster << log_cluster) + rank(); }
};

struct GroupScheduler {
  // A wave of tiles from a band this high is about square, which needs the least from DRAM.
  static constexpr uint32_t kBandTiles = 2304 / kTileRows;

  int first, count;
  int stride;  // the fewest blocks that need no extra round: they stay in step, and end together

  static __device__ __forceinline__ GroupScheduler of_this_block(const Tables& tables, Columns columns) {
    const uint32_t count = __shfl_sync(~0u, load_entry(tables.row_tiles), 0) * columns.clusters;
    const uint32_t cluster = blockIdx.x >> columns.log_cluster, clusters = gridDim.x >> columns.log_cluster;
    const uint32_t rounds = max(1u, (count + clusters - 1) / clusters),
                   stride = (count + rounds - 1) / rounds;
    return {static_cast<int>(cluster < stride ? cluster : count), static_cast<int>(count),
            static_cast<int>(stride)};
  }

  struct Found {
    Tile tile;
    bool shares_weights;  // with other tiles
  };

  static __device__ __forceinline__ Found find(const Tables& tables, Columns columns, uint32_t index) {
    const uint32_t wide = columns.clusters;
    const Group group = load_entry(tables.groups + index / wide);
    const uint32_t in_group = index - group.first_tile * wide, high = tiles_of(group.rows);
    if (high == 1) return {{group.expert, group.first_row, group.rows, columns.tile_in(in_group)}, false};
    const uint32_t top = (index / wide - group.first_tile) / kBandTiles * kBandTiles;
    const uint32_t in_band = in_group - top * wide, band_height = min(kBandTiles, high - top);
    const uint32_t column = in_band / band_height, place = top + in_band - column * band_height;
    // Tiles of nearly equal height take equally long, so those that share weights read them at the same time.
    const uint32_t units = (group.rows + kWidthStep - 1u) / kWidthStep, each = units / high,
                   spare = units - each * high;
    const int row = (place * each + min(place, spare)) * kWidthStep;
    const int rows = min(static_cast<int>(each + (place < spare)) * kWidthStep, group.rows - row);
    return {{group.expert, group.first_row + row, rows, columns.tile_in(column)}, true};
  }
};

}  // namespace fv::moe
