// The part of a grouped product's epilogue that only `extended_moe` has. In other builds it is empty.
//
// Interleaved gate and up rows are multiplied as they lie, since TMA cannot part them in a weight that is
// stored as [K, N]. So a feature's gate and up sums end in lanes that are four apart, which then swap half of
// what they hold.
#pragma once

#include "native_fused/moe/product_config.cuh"

namespace fv::moe {

// The swap leaves every 8 features in the order 0, 4, 1, 5, 2, 6, 3, 7.
template <class Piece>
__device__ __forceinline__ Piece in_order_after_parting(const Piece& piece) {
  const auto& [a, b, c, d] = piece.words;
  return {__byte_perm(a, b, 0x5410), __byte_perm(c, d, 0x5410), __byte_perm(a, b, 0x7632),
          __byte_perm(c, d, 0x7632)};
}

template <class Kind>
struct Extension {
  // A thread has two rows in each block of the weights.
  static constexpr int kRows = 2 * Kind::kBlocks;
  struct Biases {
    float of_rows[kRows];
  };

  const ProductArguments& args;
  const Tables& tables;
  const Tile& tile;
  const int warpgroup;

  // Registers are too scarce to hold the biases through the main loop.
  __device__ __forceinline__ void prefetch() const {
    if (kExtended && args.gemm.bias.data != nullptr) prefetch_to_l2(bias_of(fresh_lane_index() % kRows));
  }

  __device__ __forceinline__ Biases load_biases() const {
    Biases biases = {};
    if (kExtended && args.gemm.bias.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) biases.of_rows[i] = widen(T{__ldcg(bias_of(i))});
    }
    return biases;
  }

  // On kLines of the tile's rows. If gated, it leaves the gates in the first block and the ups in the second.
  template <int kTop, int kLines>
  __device__ __forceinline__ void apply(float (&sums)[Kind::kBlocks][kAccumulators],
                                        const Biases& biases) const {
#if FV_EXTENDED
    constexpr int kFirst = kTop / 2, kEnd = kFirst + kLines / 2;
    if (Kind::kGated && args.routing.input_shares.data != nullptr) {
      const volatile float* shares = tables.share_of_row + tile.row;
      const float of_own_line = shares[min(kTop + lane_index(), tile.rows - 1)];
#pragma unroll
      for (int line = 0; line < kLines; line += 8) {
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          const float share = __shfl_sync(~0u, of_own_line, line + lane_index() % 4 * 2 + odd);
          const int i = kFirst + line / 2 + odd;
          for (auto& block : sums) block[i] *= share, block[i + 2] *= share;
        }
      }
    }
#pragma unroll
    for (int block = 0; block < Kind::kBlocks; ++block) {
#pragma unroll
      for (int i = kFirst; i < kEnd; ++i) sums[block][i] += biases.of_rows[2 * block + i % 4 / 2];
    }
    if constexpr (Kind::kInterleaved) {
#pragma unroll
      for (int i = kFirst; i < kEnd; i += 4) part(sums, i), part(sums, i + 1);
    }
    if constexpr (Kind::kGated) {
#pragma unroll
      for (int i = kFirst; i < kEnd; ++i) args.gate.apply(sums[0][i], sums[1][i]);
    }
#endif
  }

 private:
  __device__ __forceinline__ const uint16_t* bias_of(int i) const {
    const GemmParams& gemm = args.gemm;
    const int in_tile = (warpgroup * Kind::kBlocks + i / 2) * kMmaM + threadIdx.x / 32 % 4 * 16 + i % 2 * 8 +
                        fresh_lane_index() / 4;
    const int row = min(Kind::weight_row(tile.column, in_tile, gemm.n), (Kind::kGated ? 2 : 1) * gemm.n - 1);
    return gemm.bias.as<uint16_t>() + tile.expert * gemm.bias.row_stride + row * gemm.bias.col_stride;
  }

  // The lane with the gates takes each block's upper feature, and the lane with the ups its lower one.
  static __device__ __forceinline__ void part(float (&sums)[Kind::kBlocks][kAccumulators], int i) {
    const bool has_ups = lane_index() / 4 % 2;
    float gates[2], ups[2];
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      const float upper = sums[block][i], lower = sums[block][i + 2];
      const float got = __shfl_xor_sync(~0u, has_ups ? upper : lower, 4);
      gates[block] = has_ups ? got : upper, ups[block] = has_ups ? lower : got;
    }
    sums[0][i] = gates[0], sums[0][i + 2] = gates[1];
    sums[1][i] = ups[0], sums[1][i + 2] = ups[1];
  }
};

}  // namespace fv::moe
