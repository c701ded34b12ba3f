// How kernels read FP8 scales that change along K.
#pragma once

#include "common/fp8.cuh"
#include "native_fused/sm90/threads.cuh"

namespace fv {

// Otherwise it leaves `value` alone. There is no branch, and nothing waits for the load.
__device__ __forceinline__ void load_if(bool is_inside, float& value, const void* source) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.f32 %0, [%1]; }"
               : "+f"(value)
               : "l"(source), "r"(int{is_inside}));
}

// A scale of any type that is on its way. Each width has a register of its own: with one for both, the load
// that is skipped can still wait for the one that is made.
class ComingScale {
 public:
  __device__ __forceinline__ void load_if(bool is_inside, const void* scale, ScaleType type) {
    const bool is_wide = type == ScaleType::kFloat32;
    fv::load_if(is_inside && is_wide, wide_, scale);
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
                 : "+r"(narrow_.bits)
                 : "l"(scale), "r"(int{is_inside && !is_wide}));
  }

  __device__ __forceinline__ float value(ScaleType type) const {
    return type == ScaleType::kFloat32 ? wide_ : narrow_.value(type);
  }

 private:
  float wide_ = 0;
  StoredScale narrow_ = {};
};

// For each step, kCount scales that are the same in the four lanes of a quad.
//
// Those lanes each load one step's, and a batch of four steps is asked for while the one before is used. That
// hides the loads, takes any strides, and needs no shared memory, of which the largest tiles leave none.
template <int kCount>
class ScalesOfSteps {
 public:
  static constexpr int kBatch = 4;

  // load(i, step) gives a StoredScale.
  template <class Load>
  __device__ __forceinline__ void request(int first_step, int steps, Load&& load) {
    const int step = min(first_step + fresh_lane_index() % kBatch, steps - 1);
#pragma unroll
    for (int i = 0; i < kCount; ++i) coming_[i] = load(i, step);
  }

  // Call it for each step in turn, after request(0, ...).
  template <class Load>
  __device__ __forceinline__ void take(float (&scales)[kCount], int step, int steps, ScaleType type,
                                       Load&& load) {
    if (step % kBatch == 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) held_[i] = coming_[i].value(type);
      if (step + kBatch < steps) request(step + kBatch, steps, load);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) scales[i] = __shfl_sync(~0u, held_[i], step, kBatch);
  }

 private:
  StoredScale coming_[kCount];
  float held_[kCount] = {};
};

}  // namespace fv
