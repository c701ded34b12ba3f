// How the streaming GEMM multiplies FP8 weights: it widens them to 16 bits in registers. So a 16-bit x needs
// no quantising, and all sums are in fp32.
//
// It uses the warp's own matrix instruction, which keeps up with DRAM for this few tokens.
#pragma once

#include "native_fused/formats/fp8_scales.cuh"
#include "native_fused/gemm/streaming_config.cuh"
#include "native_fused/pipeline/release.cuh"
#include "native_fused/sm90/mma.cuh"
#include "native_fused/sm90/shared_memory.cuh"

namespace fv::streaming {

// Widening is most of the work, so it is spread over many warps. Each takes some of the tile's weight rows,
// and a share of each of its team's steps.
class WidenedProducts {
  static constexpr int kWarpRows = 32;
  static constexpr int kWarpsPerShare = kGroups * kMmaM / kWarpRows;
  static constexpr int kShares = kConsumers / 32 / kWarpsPerShare;
  static constexpr int kSlices = kScaleSpan * kTeams / kShares / 16;  // of 16 values along K, in a share
  static constexpr int kRowTiles = kWarpRows / 16, kTokenTiles = kTokens / 8;
  static constexpr bool kIsFp8X = sizeof(XInput) == 1;
  using Wide = std::conditional_t<kIsFp8X, float16, T>;
  // Scaling by step takes a second register for each sum. With many tokens, only half of those fit at once.
  static constexpr bool kByStep = kXByStep || kWeightsByStep, kIsTight = kByStep && kTokenTiles > 2;
  static constexpr int kRowTilesAtOnce = kIsTight ? 1 : kRowTiles;

  static_assert(kSlices % 2 == 0);

 public:
  __device__ WidenedProducts(const GemmParams& gemm, const SplitTile& tile, int warp)
      : gemm_(gemm), tile_(tile), row_(warp % kWarpsPerShare * kWarpRows), share_(warp / kWarpsPerShare) {}

  __device__ __forceinline__ void prefetch() const {
    if (kWeightsByStep && lane_index() < tile_.steps) {
      const int64_t index = block_scale_index(gemm_, is_up(), first_col(), tile_.first_step + lane_index());
      prefetch_to_l2(StoredScale::locate(weight_scale(gemm_, is_up()).data, index, gemm_.weight_scale_type));
    }
  }

  __device__ __forceinline__ void multiply(const Ring& ring, float* partials) const {
    const int team = share_ % kTeams, turns = (tile_.steps - team + kTeams - 1) / kTeams;
    const auto load_scale = [&](int, int turn) {
      return load_block_scale(gemm_, is_up(), first_col(), tile_.first_step + team + turn * kTeams);
    };
    ScalesOfSteps<1> weight_scales;
    if (kWeightsByStep && turns > 0) weight_scales.request(0, turns, load_scale);
    float sums[kRowTiles][kTokenTiles][4] = {};
    RingPosition position = {team};
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      const int step = team + turn * kTeams;
      float of_tokens[kTokenTiles][2], of_weights[1] = {1};
      if constexpr (kXByStep) load_token_scales(of_tokens, step);
      ring.wait_until_full(position);
      if constexpr (kWeightsByStep) {
        weight_scales.take(of_weights, turn, turns, gemm_.weight_scale_type, load_scale);
      }
      if constexpr (kByStep) {
#pragma unroll
        for (int first = 0; first < kRowTiles; first += kRowTilesAtOnce) {
          float products[kRowTilesAtOnce][kTokenTiles][4] = {};
          add_step(products, ring.address(position), first);
          for_sums<kRowTilesAtOnce>([&](int r, int t, int i) {
            const float factor = kXByStep ? of_tokens[t][i % 2] * of_weights[0] : of_weights[0];
            sums[first + r][t][i] = fmaf(products[r][t][i], factor, sums[first + r][t][i]);
          });
        }
      } else {
        add_step(sums, ring.address(position), 0);
      }
      release_after(ring, position, witness_of(sums));
      position.stage += kTeams;
      if (position.stage >= ring.stages) position = {team, position.parity ^ 1};
    }

    float* mine = partials + row_ + lane_index() / 4;
#pragma unroll
    for (int share = 0; share < kShares; ++share) {
      sync_threads(kConsumerBarrier, kConsumers);  // no warp still reads the stages, or adds its share
      if (share != share_) continue;
      for_sums<kRowTiles>([&](int r, int t, int i) {
        float& partial = mine[token_of_sum(t, i) * kPartialPitch + 16 * r + i / 2 * 8];
        partial = share == 0 ? sums[r][t][i] : partial + sums[r][t][i];
      });
    }
  }

 private:
  __device__ bool is_up() const { return kGated && row_ >= kMmaM; }
  __device__ int first_col() const { return tile_.col + row_ % kOutN; }

  // The instruction's eight columns take the even tokens first. In their own order, pairs would share banks.
  static __device__ int token_of_column(int column) { return column % 4 * 2 + column / 4; }
  static __device__ int token_of_sum(int tile, int i) {
    return 8 * tile + token_of_column(lane_index() % 4 * 2 + i % 2);
  }

  template <int kRows, class Body>
  static __device__ __forceinline__ void for_sums(Body&& body) {
#pragma unroll
    for (int i = 0; i < kRows * kTokenTiles * 4; ++i) body(i / 4 / kTokenTiles, i / 4 % kTokenTiles, i % 4);
  }

  __device__ __forceinline__ void load_token_scales(float (&scales)[kTokenTiles][2], int step) const {
    const Operand& x_scale = gemm_.x_scale;
    const float* of_step = x_scale.as<float>() + (tile_.first_step + step) * x_scale.col_stride;
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const int token = min(tile_.token + token_of_sum(i / 2, i), gemm_.m - 1);
      scales[i / 2][i % 2] = of_step[token * x_scale.row_stride];
    }
  }

  static __device__ uint32_t swizzled(int row, int byte) { return row * kRowBytes + (byte ^ row % 8 * 16); }

  // The order of a sum's terms is free. So of each 16 values along K a lane takes four neighbours, in both
  // operands, and not the two pairs that the instruction's layout names.
  __device__ __forceinline__ uint2 load_x(uint32_t x, int token_tile, int slice) const {
    const int token = 8 * token_tile + token_of_column(lane_index() / 4);
    const uint32_t byte = (16 * slice + lane_index() % 4 * 4) * sizeof(XInput);
    const uint32_t address = x + byte / kRowBytes * kXBoxBytes + swizzled(token, byte % kRowBytes);
    if constexpr (kIsFp8X) return widen_fp8<Wide>(load_shared<uint32_t>(address));
    return load_shared<uint2>(address);
  }

  template <int kRows>
  __device__ __forceinline__ void add_step(float (&sums)[kRows][kTokenTiles][4], uint32_t stage,
                                           int first) const {
    constexpr int kLoadedAtOnce = kIsTight ? 2 : lesser(4, kSlices);
#pragma unroll
    for (int done = 0; done < kSlices; done += kLoadedAtOnce) {
      Packed<float16, 8> weights[kLoadedAtOnce / 2][kRows];  // each has two slices, of two rows
      uint2 x[kLoadedAtOnce][kTokenTiles];
#pragma unroll
      for (int slice = 0; slice < kLoadedAtOnce; ++slice) {
        const int in_step = share_ / kTeams * kSlices + done + slice;
#pragma unroll
        for (int r = 0; r < kRows && slice % 2 == 0; ++r) {
          const uint32_t offset =
              swizzled(row_ + 16 * (first + r) + lane_index() % 16, 16 * (in_step + lane_index() / 16));
          weights[slice / 2][r] = load_square<Packed<float16, 8>>(stage + offset);
        }
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) x[slice][t] = load_x(stage + kWeightBytes, t, in_step);
      }
#pragma unroll
      for (int slice = 0; slice < kLoadedAtOnce; ++slice) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const uint32_t* rows = weights[slice / 2][r].words + slice % 2 * 2;
          const uint2 upper = widen_fp8<Wide>(rows[0]), lower = widen_fp8<Wide>(rows[1]);
#pragma unroll
          for (int t = 0; t < kTokenTiles; ++t) warp_mma<Wide>(sums[r][t], upper, lower, x[slice][t]);
        }
      }
    }
  }

  const GemmParams& gemm_;
  const SplitTile& tile_;
  const int row_, share_;
};

}  // namespace fv::streaming
