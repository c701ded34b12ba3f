// The main loop of a grouped product in FP8.
//
// The tensor cores keep only about 14 bits of a running sum, and the scales may change with each step of K.
// So each step is multiplied by itself, and then scaled and added in fp32. While one warpgroup does that, the
// other has the tensor cores.
#pragma once

#include "native_fused/moe/product_config.cuh"
#include "native_fused/sm90/shared_memory.cuh"

namespace fv::moe {

// As start_products, it releases every stage but the last, and returns that one. All products have ended.
template <class Kind, int kWidth, class Release>
__device__ __forceinline__ int add_scaled_products(float (&sums)[Kind::kBlocks][kAccumulators],
                                                   const Ring& ring, RingPosition& position, int steps,
                                                   int warpgroup, Release&& release) {
  constexpr int kBlocksAtOnce = kWidth <= 64 ? Kind::kBlocks : 1;  // as many as the registers hold
  const int first_row = warpgroup * Kind::kBlocks * kMmaM;
  const int own_row = first_row + threadIdx.x / 32 % 4 * 16 + lane_index() / 4;
  const uint32_t weight_scales = Kind::kScalesOffset + own_row * sizeof(float);
  const uint32_t x_scales = Kind::kScalesOffset + (Kind::kWeightRows + lane_index() % 4 * 2) * sizeof(float);
  float products[kBlocksAtOnce][kWidth / 2] = {};
  const auto pin_products = [&] {
#pragma unroll
    for (int i = 0; i < kBlocksAtOnce * kWidth / 2; ++i) {
      asm volatile("" : "+f"(products[i / (kWidth / 2)][i % (kWidth / 2)])::"memory");
    }
  };

#pragma unroll 1
  for (int steps_left = steps - 1;; --steps_left) {
    const int index = position.stage;
    const uint32_t stage = ring.address(position), weights = stage + first_row * kRowBytes;
    ring.full[index].wait(position.parity);
    position.advance(ring.stages);
#pragma unroll
    for (int first = 0; first < Kind::kBlocks; first += kBlocksAtOnce) {
      pin_products();
      mma_begin();
      static_for<kRowBytes / kMmaBytes>([&](auto slice) {
#pragma unroll
        for (int i = 0; i < kBlocksAtOnce; ++i) {
          mma_in_fp8<(slice > 0)>(products[i],
                                  MmaOperand<false>::at(weights + (first + i) * kSquareBytes, slice),
                                  MmaOperand<false>::at(stage + Kind::kWeightBytes, slice));
        }
      });
      mma_commit();
      float of_rows[kBlocksAtOnce][2];
#pragma unroll
      for (int i = 0; i < 2 * kBlocksAtOnce; ++i) {
        const int row = (first + i / 2) * kMmaM + i % 2 * 8;
        of_rows[i / 2][i % 2] = load_shared<float>(stage + weight_scales + row * sizeof(float));
      }
      mma_wait<0>();
      pin_products();
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) {
        const float2 of_x = load_shared_pair(stage + x_scales + 8 * j * sizeof(float));
#pragma unroll
        for (int i = 0; i < 4 * kBlocksAtOnce; ++i) {
          float& sum = sums[first + i / 4][4 * j + i % 4];
          sum =
              fmaf(products[i / 4][4 * j + i % 4] * of_rows[i / 4][i % 4 / 2], i % 2 ? of_x.y : of_x.x, sum);
        }
      }
    }
    if (steps_left == 0) return index;
    __syncwarp();
    release(index);
  }
}

}  // namespace fv::moe
