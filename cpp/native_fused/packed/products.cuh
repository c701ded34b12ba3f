// A consumer warp's share of a tile: 16 rows of each of its warpgroup's blocks, times all the tile's tokens.
#pragma once

#include "native_fused/packed/scale_rows.cuh"

namespace fv::packed {

using Accumulators = float[kBlocks][kAccumulators];

class Products {
  using Scales = GroupScales<Decoder, 2 * kBlocks, kTurnDepth / kGroupSize>;

 public:
  template <class Job>
  __device__ Products(const Operands<Job>& operands, int tile_col, Span span, int warp)
      : warp_(warp), turns_(span.turns(operands.gemm().k)), rows_(operands, span, [&](int strip) {
          const WeightBlock block = operands.block(tile_col, warp / 4 * kBlocks + strip);
          return WeightBlock{block.index, block.row + warp % 4 * 16};
        }) {}

  __device__ __forceinline__ void prefetch_scales() const { rows_.prefetch(turns_); }

  __device__ __forceinline__ void add_to(Accumulators& sums, const Rings& rings, Positions& at) const {
    const auto place = [&](int row, int group) { return rows_.locate(row, group); };
    const auto release = [](const Ring& ring, RingPosition& position) {
      if (lane_index() == 0) ring.empty[position.stage].arrive();
      position.advance(ring.stages);
    };
    Scales scales;
    scales.request(0, place);
    for (auto& block : sums) pin_accumulators(block);
    // A box's number changes only the bits that the swizzle does, so one register serves for all.
    uint32_t own_codes = warp_ / 4 * kBlocks * kSquareBytes + packed_offset(warp_ % 4, 0);
    asm("" : "+r"(own_codes));
    uint32_t turn = 0;
#pragma unroll 1
    do {
      const int in_step = turn % kTurnsPerStep;
      const uint32_t stage = rings.weights.address(at.weights);
      scales.advance(turn, place);
      if (in_step == 0) rings.weights.wait_until_full(at.weights);
      ++turn;
      add_widened_boxes<T, Decoder, kTileTokens, kBoxes, kXBoxBytes>(
          sums,
          [&](int block, int box) {
            return stage + (own_codes ^ (in_step * kBoxes + box) * 2 * kChunkBytes) + block * kSquareBytes;
          },
          [&](int row, int chunk) { return scales.get(row, chunk * kChunkDepth / kGroupSize); },
          [&] {
            rings.x.wait_until_full(at.x);
            return rings.x.address(at.x) + warp_ / 4 % kXTiles * kXTileBytes;
          },
          [&] {
            if (in_step == kTurnsPerStep - 1 || turn == turns_) release(rings.weights, at.weights);
          });
      release(rings.x, at.x);
    } while (turn < turns_);
  }

 private:
  const int warp_;
  const uint32_t turns_;
  const ScaleRows<kBlocks> rows_;
};

}  // namespace fv::packed
