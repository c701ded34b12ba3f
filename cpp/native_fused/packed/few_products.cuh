// A consumer warp's share of a tile of few tokens: 32 weight rows, and one half of each step. In a panel of
// one block, two teams of warps take the steps in turn.
//
// With so few, the time goes into widening. 16-bit arithmetic shares its pipe with the tensor cores, so here
// the scale multiplies each group's sum, in float32, and not each weight. The warp's own matrix instruction
// makes that cheap, and leaves out the tokens from 8 on if there are none.
#pragma once

#include "native_fused/packed/scale_rows.cuh"
#include "native_fused/pipeline/release.cuh"
#include "native_fused/sm90/mma.cuh"

namespace fv::packed {

class PanelProducts {
  static constexpr int kStrips = 2, kWarpRows = 16 * kStrips, kTokenTiles = kTileTokens / 8;
  static constexpr int kHalfBoxes = kPackedBoxes / 2, kHalfGroups = kPackedDepth / 2 / kGroupSize;
  static constexpr int kRowWarps = kTileBlocks * kMmaM / kWarpRows, kShares = 2 * kTeams;
  static constexpr int kGroupChunks = kGroupSize / kChunkDepth;
  // More small groups at once would not fit in the registers.
  static constexpr int kBoxesAtOnce = kGroupSize <= kBoxDepth ? 1 : kHalfBoxes;
  using Scales = GroupScales<ForSums<Decoder>, 2 * kStrips, kHalfGroups>;
  using Square = Packed<T, 8>;
  using Sums = float[kStrips][kTokenTiles][4];

  static_assert(kTurnsPerStep == 1 && kHalfBoxes == 2);

 public:
  template <class Job>
  __device__ PanelProducts(const Operands<Job>& operands, int tile_col, Span span, int warp)
      : first_row_(warp % kRowWarps * kWarpRows),
        share_(warp / kRowWarps),
        steps_(span.turns(operands.gemm().k)),
        rows_(operands, span, [&](int strip) {
          const WeightBlock block = operands.block(tile_col, first_row_ / kMmaM);
          return WeightBlock{block.index, block.row + first_row_ % kMmaM + 16 * strip};
        }) {}

  __device__ __forceinline__ void prefetch_scales() const {
    if (share_ == 0) rows_.prefetch(steps_);
  }

  __device__ __forceinline__ void multiply(const Rings& rings, int tokens) {
    if (tokens <= kTileTokens / 2) return add_steps<kTokenTiles / 2>(rings);
    add_steps<kTokenTiles>(rings);
  }

  // Puts the sums where the Output takes them from. All consumers call it together.
  __device__ __forceinline__ void leave_sums(float* partials) const {
    using streaming::kPartialPitch;
    float* mine = partials + lane_index() % 4 * 2 * kPartialPitch + first_row_ + lane_index() / 4;
#pragma unroll
    for (int share = 0; share < kShares; ++share) {
      sync_threads(streaming::kConsumerBarrier,
                   streaming::kConsumers);  // no warp still reads the stages, or adds
      if (share != share_) continue;
#pragma unroll
      for (int i = 0; i < kStrips * kTokenTiles * 4; ++i) {
        const int strip = i / 4 / kTokenTiles, tile = i / 4 % kTokenTiles;
        float& partial = mine[(8 * tile + i % 2) * kPartialPitch + 16 * strip + i % 4 / 2 * 8];
        partial = share == 0 ? sums_[strip][tile][i % 4] : partial + sums_[strip][tile][i % 4];
      }
    }
  }

 private:
  template <int kTiles>
  __device__ __forceinline__ void add_steps(const Rings& rings) {
    const auto place = [&](int row, uint32_t group) {
      return rows_.locate(row, (group / kHalfGroups * kShares + share_) * kHalfGroups + group % kHalfGroups);
    };
    const int half = share_ % 2, team = share_ / 2;
    Scales scales;
    scales.request(0, place);
    // A box's number changes only the bits that the swizzle does, so one offset serves for all.
    const uint32_t own_codes = first_row_ * kRowBytes + packed_offset(0, half * kHalfBoxes);
    const uint32_t own_x = first_row_ / kMmaM % kXTiles * kXTileBytes + half * kHalfBoxes * kXBoxBytes +
                           lane_index() % 8 * kRowBytes + (lane_index() / 8 ^ lane_index() % 8) * 16;
    Positions at = {{team}, {team}};
#pragma unroll 1
    for (uint32_t step = team; step < steps_; step += kTeams) {
      scales.advance(step / kTeams, place);
      rings.weights.wait_until_full(at.weights);
      rings.x.wait_until_full(at.x);
      float witness;
#pragma unroll 1
      for (int box = 0; box < kHalfBoxes; box += kBoxesAtOnce) {
        const uint32_t codes = rings.weights.address(at.weights) + (own_codes ^ box * 2 * kChunkBytes);
        witness = add_boxes<kTiles>(codes, rings.x.address(at.x) + own_x + box * kXBoxBytes, scales,
                                    box * kBoxDepth / kGroupSize);
      }
      release_after(rings.weights, at.weights, witness);
      release_after(rings.x, at.x, witness);
      advance(at.weights, rings.weights, team);
      advance(at.x, rings.x, team);
    }
  }

  // It gives a value that depends on all of its loads.
  template <int kTiles>
  __device__ __forceinline__ float add_boxes(uint32_t codes, uint32_t x, const Scales& scales,
                                             int first_group) {
    Square words[kStrips];  // both rows of one chunk, and then of the other
    float witness;
#pragma unroll
    for (int group = 0; group < kBoxesAtOnce * kBoxDepth / kGroupSize; ++group) {
      uint32_t zeros[2 * kStrips];
#pragma unroll
      for (int row = 0; row < 2 * kStrips; ++row) zeros[row] = scales.zero(row, first_group + group);
      float products[kStrips][kTiles][4] = {};
#pragma unroll
      for (int chunk = group * kGroupChunks; chunk < (group + 1) * kGroupChunks; ++chunk) {
#pragma unroll
        for (int strip = 0; strip < kStrips && chunk % 2 == 0; ++strip)
          words[strip] = load_square<Square>((codes ^ chunk * kChunkBytes) + strip * 16 * kRowBytes);
        add_chunk(products, words, chunk % 2, zeros, (x ^ chunk % 2 * 64) + chunk / 2 * kXBoxBytes);
      }
#pragma unroll
      for (int row = 0; row < 2 * kStrips; ++row) {
        const float scale = __uint_as_float(scales.factor(row, first_group + group));
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          float& sum = sums_[row / 2][i / 2][row % 2 * 2 + i % 2];
          sum = fmaf(products[row / 2][i / 2][row % 2 * 2 + i % 2], scale, sum);
        }
      }
      witness = witness_of(products);
    }
    return witness;
  }

  // A stage is always the same team's.
  static __device__ __forceinline__ void advance(RingPosition& position, const Ring& ring, int team) {
    position.stage += kTeams;
    if (position.stage >= ring.stages) position = {team, position.parity ^ 1};
  }

  template <int kTiles>
  static __device__ __forceinline__ void add_chunk(float (&products)[kStrips][kTiles][4],
                                                   const Square (&box)[kStrips], int chunk,
                                                   const uint32_t (&zeros)[2 * kStrips], uint32_t x) {
    Square right[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) right[tile] = load_square<Square>(x + tile * 8 * kRowBytes);
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int j = i / kStrips * 2, strip = i % kStrips;
      const auto left = [&](int row) -> uint2 {
        const uint32_t word = box[strip].words[2 * chunk + row], zero = zeros[2 * strip + row];
        return {Decoder::unscaled_pair(word, j, zero), Decoder::unscaled_pair(word, j + 1, zero)};
      };
      const uint2 upper = left(0), lower = left(1);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        warp_mma<T>(products[strip][tile], upper, lower, {right[tile].words[j], right[tile].words[j + 1]});
    }
  }

  const int first_row_, share_;
  const uint32_t steps_;
  const ScaleRows<kStrips> rows_;
  Sums sums_ = {};
};

}  // namespace fv::packed
