// A consumer warp's share of a tile: 16 rows of each of its warpgroup's blocks, times all the tile's tokens.
#pragma once

#include "native_fused/formats/group_scales.cuh"
#include "native_fused/packed/config.cuh"

namespace fv::packed {

using Accumulators = float[kBlocks][kAccumulators];

struct Positions {
  RingPosition weights, x;
};

class Products {
  using Scale = Decoder::Scale;
  using Scales = GroupScales<Decoder, 2 * kBlocks, kTurnDepth / kGroupSize>;

 public:
  template <class Job>
  __device__ Products(const Operands<Job>& operands, int tile_col, Span span, int warp)
      : warp_(warp),
        turns_(span.turns(operands.gemm().k)),
        first_group_(span.depth() / kGroupSize),
        last_group_(static_cast<uint32_t>(operands.gemm().k - 1) / kGroupSize) {
#pragma unroll
    for (int row = 0; row < 2 * kBlocks; ++row) {
      const WeightBlock block = operands.block(tile_col, warp / 4 * kBlocks + row / 2);
      const Weight weight = operands.job.weight(block.index);
      // Rows past the weight repeat its last one.
      const int in_weight = min(block.row + warp % 4 * 16 + row % 2 * 8 + lane_index() / 4, weight.n - 1);
      row_offsets_[row] = in_weight * static_cast<uint32_t>(weight.scale.row_stride);
      parts_[row / 2] = {weight.scale.as<Scale>(), weight.zeros.as<uint8_t>()};
      group_strides_[row / 2] = weight.scale.col_stride;
    }
  }

  // A sector at a time.
  __device__ __forceinline__ void prefetch_scales() const {
    constexpr int kInSector = 32 / sizeof(Scale);
    const int groups = turns_ * (kTurnDepth / kGroupSize);
#pragma unroll 1
    for (int group = lane_index() % 4 * kInSector; group < groups; group += 4 * kInSector) {
#pragma unroll
      for (int row = 0; row < 2 * kBlocks; ++row) {
        prefetch_to_l2(locate(row, group).scale);
        if constexpr (Decoder::kHasZeros) prefetch_to_l2(locate(row, group).zero);
      }
    }
  }

  __device__ __forceinline__ void add_to(Accumulators& sums, const Rings& rings, Positions& at) const {
    const auto place = [&](int row, int group) { return locate(row, group); };
    const auto release = [](const Ring& ring, RingPosition& position) {
      if (lane_index() == 0) ring.empty[position.stage].arrive();
      position.advance(ring.stages);
    };
    Scales scales;
    scales.request(0, place);
    for (auto& block : sums) pin_accumulators(block);
    uint32_t turn = 0;
#pragma unroll 1
    do {
      const int in_step = turn % kTurnsPerStep;
      const uint32_t own_blocks = rings.weights.address(at.weights) + warp_ / 4 * kBlocks * kSquareBytes;
      scales.advance(turn, place);
      if (in_step == 0) rings.weights.wait_until_full(at.weights);
      ++turn;
      add_widened_boxes<T, Decoder, kTileTokens, kBoxes, kXBoxBytes>(
          sums,
          [&](int block, int box) {
            return own_blocks + block * kSquareBytes + packed_offset(warp_ % 4, in_step * kBoxes + box);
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
  __device__ __forceinline__ Scales::Place locate(int row, int group) const {
    const uint32_t offset =
        row_offsets_[row] + min(first_group_ + group, last_group_) * group_strides_[row / 2];
    return {parts_[row / 2].scale + offset, parts_[row / 2].zero + offset};
  }

  const int warp_;
  const uint32_t turns_;
  const int first_group_, last_group_;
  // To save registers, the zero points have the scales' strides, and offsets have 32 bits.
  Scales::Place parts_[kBlocks];
  uint32_t row_offsets_[2 * kBlocks], group_strides_[kBlocks];
};

}  // namespace fv::packed
