// The two threads that fill the rings, each for one tile at a time.
#pragma once

#include "native_fused/packed/config.cuh"

namespace fv::packed {

template <class Job>
struct WeightLoader {
  const Operands<Job>& operands;
  const Ring& ring;
  RingPosition position = {};

  // The previous kernel may still be writing the weights: they can be prefetched, but not yet loaded.
  __device__ __forceinline__ void prefetch(int tile_col, int step) const {
    for_boxes(tile_col, step,
              [](const CUtensorMap& map, int row, int col, int) { tma_prefetch(map, row, col); });
  }

  // The next launch may start once `trigger_step` of the span has its stage.
  __device__ __forceinline__ void load(int tile_col, Span span, Eviction eviction, int trigger_step = -1) {
#pragma unroll 1
    for (int step = 0; step < span.steps; ++step, position.advance(ring.stages)) {
      const Mbarrier full = ring.full[position.stage];
      ring.wait_until_empty(position);
      if (step == trigger_step) let_next_kernel_start();
      full.arrive_expecting(kWeightBytes);
      for_boxes(tile_col, span.first_step + step, [&](const CUtensorMap& map, int row, int col, int offset) {
        tma_load(ring.address(position) + offset, map, row, col, full, eviction);
      });
    }
  }

  template <class Box>
  __device__ __forceinline__ void for_boxes(int tile_col, int step, Box&& box) const {
#pragma unroll
    for (int number = 0; number < kTileBlocks; ++number) {
      const WeightBlock block = operands.block(tile_col, number);
      box(operands.job.weight_maps[block.index], block.row, step * (kRowBytes / 4), number * kSquareBytes);
    }
  }
};

// TMA fills what lies past K with zeros, so the codes there have no effect.
template <class Job>
struct XLoader {
  const Operands<Job>& operands;
  const Ring& ring;
  RingPosition position = {};

  __device__ __forceinline__ void prefetch(int tile_col, int token, int depth) const {
    for_boxes(tile_col, token, depth,
              [&](const CUtensorMap& map, int col, int) { tma_prefetch(map, token, col); });
  }

  __device__ __forceinline__ void load(int tile_col, int token, Span span) {
    const int bytes = min(kTileTokens, operands.gemm().m - token) * kXTiles * kBoxes * kRowBytes;
    const int turns = span.turns(operands.gemm().k);
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn, position.advance(ring.stages)) {
      const Mbarrier full = ring.full[position.stage];
      ring.wait_until_empty(position);
      full.arrive_expecting(bytes);
      for_boxes(tile_col, token, span.depth() + turn * kTurnDepth,
                [&](const CUtensorMap& map, int col, int offset) {
                  tma_load(ring.address(position) + offset, map, token, col, full);
                });
    }
  }

  template <class Box>
  __device__ __forceinline__ void for_boxes(int tile_col, int token, int depth, Box&& box) const {
#pragma unroll
    for (int i = 0; i < kXTiles * kBoxes; ++i)
      box(operands.x(tile_col, i / kBoxes).map_at(token), depth + i % kBoxes * kBoxDepth, i * kXBoxBytes);
  }
};

}  // namespace fv::packed
