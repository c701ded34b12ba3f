// The streaming kernel's products for more than 16 tokens, in the same form as those of few_products.cuh.
#pragma once

#include "native_fused/packed/products.cuh"

namespace fv::packed {

class PanelProducts : public Products {
 public:
  using Products::Products;

  __device__ __forceinline__ void multiply(const Rings& rings, int) {
    Positions at;
    add_to(sums_, rings, at);
  }

  __device__ __forceinline__ void leave_sums(float* partials) const {
    using streaming::kPartialPitch;
    sync_threads(streaming::kConsumerBarrier, streaming::kConsumers);  // no warp still reads the stages
    float* mine = partials + lane_index() % 4 * 2 * kPartialPitch + threadIdx.x / 32 * 16 + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i)
      mine[(i / 4 * 8 + i % 2) * kPartialPitch + i % 4 / 2 * 8] = sums_[0][i];
  }

 private:
  Accumulators sums_ = {};
};

}  // namespace fv::packed
