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

// The tables may lie in shared or global memory. These loads read past L1, so that they may come before the
// wait for a kernel that does not write the tables.
__device__ __forceinline__ int load_entry(const int* entry) {
  return *static_cast<const volatile int*>(entry);
}

__device__ __forceinline__ Group load_entry(const Group* entry) {
  Group group;
  asm volatile("ld.volatile.v4.s32 {%0, %1, %2, %3}, [%4];"
               : "=r"(group.expert), "=r"(group.first_tile), "=r"(group.first_row), "=r"(group.rows)
               : "l"(entry)
               : "memory");
  return group;
}

struct GroupScheduler {
  // A wave of tiles from a band this high is about square, which needs the least from DRAM.
  static constexpr uint32_t kBandTiles = 2304 / kTileRows;

  int first, count;
  int stride;  // the fewest blocks that need no extra round: they stay in step, and end together

  static __device__ __forceinline__ GroupScheduler of_this_block(const Tables& tables, int column_tiles) {
    const uint32_t count = __shfl_sync(~0u, load_entry(tables.row_tiles), 0) * column_tiles;
    const uint32_t rounds = max(1u, (count + gridDim.x - 1) / gridDim.x),
                   stride = (count + rounds - 1) / rounds;
    return {static_cast<int>(blockIdx.x < stride ? blockIdx.x : count), static_cast<int>(count),
            static_cast<int>(stride)};
  }

  struct Found {
    Tile tile;
    bool shares_weights;  // with other tiles
  };

  static __device__ __forceinline__ Found find(const Tables& tables, uint32_t column_tiles, uint32_t index) {
    const Group group = load_entry(tables.groups + index / column_tiles);
    const uint32_t in_group = index - group.first_tile * column_tiles, high = tiles_of(group.rows);
    if (high == 1) return {{group.expert, group.first_row, group.rows, static_cast<int>(in_group)}, false};
    const uint32_t top = (index / column_tiles - group.first_tile) / kBandTiles * kBandTiles;
    const uint32_t in_band = in_group - top * column_tiles, band_height = min(kBandTiles, high - top);
    const uint32_t column = in_band / band_height, place = top + in_band - column * band_height;
    // Tiles of nearly equal height take equally long, so those that share weights read them at the same time.
    const uint32_t units = (group.rows + kWidthStep - 1u) / kWidthStep, each = units / high,
                   spare = units - each * high;
    const int row = (place * each + min(place, spare)) * kWidthStep;
    const int rows = min(static_cast<int>(each + (place < spare)) * kWidthStep, group.rows - row);
    return {{group.expert, group.first_row + row, rows, static_cast<int>(column)}, true};
  }
};

}  // namespace fv::moe
