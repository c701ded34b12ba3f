// The scales of a grouped product in FP8, for pipeline/scaled_loop.cuh. The loaders put them in each stage.
#pragma once

#include "native_fused/moe/product_config.cuh"
#include "native_fused/sm90/shared_memory.cuh"

namespace fv::moe {

template <class Kind>
class StageScales {
 public:
  static constexpr bool kLieInStage = true, kComeInBatches = false;

  struct Factors {
    float of_weights[Kind::kBlocks][2];
    uint32_t of_x;  // their address: a thread has sums for too many rows of x to hold them

    template <int kCount>
    __device__ __forceinline__ void add(float* sums, const float (&partial)[kCount], int block) const {
#pragma unroll
      for (int j = 0; j < kCount / 4; ++j) {
        const float2 pair = load_shared_pair(of_x + 8 * j * sizeof(float));
#pragma unroll
        for (int i = 4 * j; i < 4 * j + 4; ++i)
          sums[i] = fmaf(partial[i] * of_weights[block][i % 4 / 2], i % 2 ? pair.y : pair.x, sums[i]);
      }
    }
  };

  __device__ explicit StageScales(int warpgroup)
      : own_row_(warpgroup * Kind::kBlocks * kMmaM + threadIdx.x / 32 % 4 * 16 + lane_index() / 4) {}

  __device__ __forceinline__ Factors take(int, uint32_t stage) const {
    const auto address = [&](int index) -> uint32_t {
      return stage + Kind::kScalesOffset + index * sizeof(float);
    };
    Factors factors;
#pragma unroll
    for (int i = 0; i < 2 * Kind::kBlocks; ++i)
      factors.of_weights[i / 2][i % 2] = load_shared<float>(address(own_row_ + i / 2 * kMmaM + i % 2 * 8));
    factors.of_x = address(Kind::kWeightRows + lane_index() % 4 * 2);
    return factors;
  }

 private:
  const int own_row_;
};

}  // namespace fv::moe
