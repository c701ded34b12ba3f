// One warp's running softmax over its steps of keys, for all rows of a tile.
#pragma once

#include "native_fused/attention/decode_loader.cuh"
#include "native_fused/sm90/mma.cuh"
#include "native_fused/sm90/shared_memory.cuh"
#include "native_fused/sm90/transposed_loads.cuh"

namespace fv::attention::decode {

constexpr float kHidden = -__builtin_huge_valf();

// exp(logit - largest), and 0 where both are hidden. It subtracts first, so logits may have any size.
__device__ __forceinline__ float weight_of(float logit, float largest) {
  float weight;
  asm("ex2.approx.ftz.f32 %0, %1;"
      : "=f"(weight)
      : "f"((logit - (largest == kHidden ? 0 : largest)) * kLog2E));
  return weight;
}

class Softmax {
 public:
  __device__ __forceinline__ Softmax(const Params& params, const Place& place, const Share& share)
      : params_(params) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int own = share.sequence.own_key(share.queries.first + place.query_of(row_of(i)));
      first_seen_[i] = own - params.left;
      last_seen_[i] = min(own + params.right, share.keys.first + share.keys.count - 1);
      largest_[i] = kHidden;
    }
  }

  __device__ __forceinline__ void add_step(uint32_t queries, uint32_t stage, int first_key,
                                           const uint32_t* rows_that_see) {
    if (kMasked && !__any_sync(~0u, rows_that_see[lane_index() % kStepKeys])) return;
    Logits logits = {};
    multiply_keys(logits, queries, stage);
    scale(logits);
    hide(logits, first_key, rows_that_see);
    turn_into_weights(logits);
    multiply_values(logits, stage + kStepBytes);
  }

  // As [row][kSumsPitch].
  __device__ __forceinline__ void store(float* sums, int rows) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      float total = total_[i] + __shfl_xor_sync(~0u, total_[i], 1);
      total += __shfl_xor_sync(~0u, total, 2);
      if (row_of(i) >= rows) continue;
      float2* pairs = reinterpret_cast<float2*>(sums + row_of(i) * kSumsPitch) + lane_index() % 4;
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j)
        pairs[4 * j] = {sums_[i / 2][j][i % 2 * 2], sums_[i / 2][j][i % 2 * 2 + 1]};
      pairs[kWidth / 2] = {largest_[i], total};
    }
  }

 private:
  // A lane has two rows of each square of 16, and two neighbouring columns of each 8.
  static constexpr int kSquares = kRows / 16, kOwnRows = 2 * kSquares, kOwnKeys = kStepKeys / 4;
  using Logits = float[kSquares][kStepKeys / 8][4];
  using Square = Packed<T, 8>;

  static __device__ int row_of(int i) { return 8 * i + lane_index() / 4; }
  static __device__ int key_of(int j) { return j / 2 * 8 + lane_index() % 4 * 2 + j % 2; }
  static __device__ float& at(Logits& logits, int i, int j) {
    return logits[i / 2][j / 2][i % 2 * 2 + j % 2];
  }

  // This lane's address for the 16 x 16 square that lies so many squares down and across.
  static __device__ uint32_t square_offset(int down, int across) {
    return piece_offset(lane_index() % 16, across % 4 * 2 + lane_index() / 16) + across / 4 * 128 +
           down * 16 * kHeadBytes;
  }

  __device__ __forceinline__ void multiply_keys(Logits& logits, uint32_t queries, uint32_t keys) const {
#pragma unroll
    for (int depth = 0; depth < kWidth / 16; ++depth) {
      Square q[kSquares];
#pragma unroll
      for (int m = 0; m < kSquares; ++m) q[m] = load_square<Square>(queries + square_offset(m, depth));
#pragma unroll
      for (int n = 0; n < kStepKeys / 16; ++n) {
        const Square k = load_square<Square>(keys + square_offset(n, depth));
#pragma unroll
        for (int m = 0; m < kSquares; ++m) {
          const uint2 upper = {q[m].words[0], q[m].words[2]}, lower = {q[m].words[1], q[m].words[3]};
          warp_mma<T>(logits[m][2 * n], upper, lower, {k.words[0], k.words[2]});
          warp_mma<T>(logits[m][2 * n + 1], upper, lower, {k.words[1], k.words[3]});
        }
      }
    }
  }

  // The product is rounded by itself: fused with the subtraction, the largest logit would not cancel.
  __device__ __forceinline__ void scale(Logits& logits) const {
    const auto change_all = [&](auto change) {
#pragma unroll
      for (int i = 0; i < kOwnRows * kOwnKeys; ++i)
        at(logits, i / kOwnKeys, i % kOwnKeys) = change(at(logits, i / kOwnKeys, i % kOwnKeys));
    };
    change_all([&](float logit) { return __fmul_rn(logit, params_.scale); });
    if (params_.softcap > 0) {
      const float inverse = __fdividef(1, params_.softcap);
      change_all([&](float logit) { return __fmul_rn(tanhf(logit * inverse), params_.softcap); });
    }
  }

  __device__ __forceinline__ void hide(Logits& logits, int first_key, const uint32_t* rows_that_see) const {
#pragma unroll
    for (int j = 0; j < kOwnKeys; ++j) {
      const int key = first_key + key_of(j);
      const uint32_t seeing = kMasked ? rows_that_see[key_of(j)] : ~0u;
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const bool is_shown = !kMasked || seeing >> row_of(i) & 1;
        if (key < first_seen_[i] || key > last_seen_[i] || !is_shown) at(logits, i, j) = kHidden;
      }
    }
  }

  __device__ __forceinline__ void turn_into_weights(Logits& logits) {
    float factors[kOwnRows];
    bool has_grown = false;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      float largest = largest_[i];
#pragma unroll
      for (int j = 0; j < kOwnKeys; ++j) largest = fmaxf(largest, at(logits, i, j));
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
      has_grown |= largest > largest_[i];
      factors[i] = weight_of(largest_[i], largest);
      largest_[i] = largest;
      total_[i] *= factors[i];
#pragma unroll
      for (int j = 0; j < kOwnKeys; ++j) total_[i] += at(logits, i, j) = weight_of(at(logits, i, j), largest);
    }
    if (!__any_sync(~0u, has_grown)) return;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int j = 0; j < kWidth / 4; ++j) sums_[i / 2][j / 2][i % 2 * 2 + j % 2] *= factors[i];
    }
  }

  __device__ __forceinline__ void multiply_values(Logits& weights, uint32_t values) {
#pragma unroll
    for (int depth = 0; depth < kStepKeys / 16; ++depth) {
      uint2 rounded[kOwnRows];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        rounded[i] = {pack_pair<T>(at(weights, i, 4 * depth), at(weights, i, 4 * depth + 1)),
                      pack_pair<T>(at(weights, i, 4 * depth + 2), at(weights, i, 4 * depth + 3))};
      }
#pragma unroll
      for (int n = 0; n < kWidth / 16; ++n) {
        const Square v = load_square_transposed<Square>(values + square_offset(depth, n));
#pragma unroll
        for (int m = 0; m < kSquares; ++m) {
          warp_mma<T>(sums_[m][2 * n], rounded[2 * m], rounded[2 * m + 1], {v.words[0], v.words[1]});
          warp_mma<T>(sums_[m][2 * n + 1], rounded[2 * m], rounded[2 * m + 1], {v.words[2], v.words[3]});
        }
      }
    }
  }

  const Params& params_;
  int first_seen_[kOwnRows], last_seen_[kOwnRows];
  float largest_[kOwnRows];
  float total_[kOwnRows] = {};  // of this lane's keys
  float sums_[kSquares][kWidth / 8][4] = {};
};

}  // namespace fv::attention::decode
