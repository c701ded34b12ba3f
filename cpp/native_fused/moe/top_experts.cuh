// One warp turns a token's logits into its experts and their weights.
//
// Softmax and sigmoid keep the logits' order, so the choice is made on those. A 16-bit logit and its expert's
// number make one key, and each choice is one maximum over the warp. Of equal logits the lower number wins,
// and NaN ranks highest, as in torch.topk. So the ids are distinct experts, whatever the values.
#pragma once

#include "common/elements.cuh"
#include "native_fused/sm90/threads.cuh"

namespace fv::router {

// fused_vendor/backends/native/router.py fills this in. Both results are dense, with top_k columns.
struct Choices {
  void* weights;
  int64_t* ids;
  int32_t experts, top_k;  // top_k is at most 32
  int32_t is_sigmoid, renormalises, fp32_weights, tokens;
};

// Larger for a larger value, and never zero.
template <class T>
__device__ __forceinline__ uint32_t key_of(T logit, int expert) {
  const uint32_t ordered =
      isnan(widen(logit)) ? 0xffff : logit.bits ^ (logit.bits & 0x8000 ? 0xffff : 0x8000);
  return ordered << 16 | (0xffff - expert);
}

template <class T>
__device__ __forceinline__ float logit_of(uint32_t key) {
  return widen(T{static_cast<uint16_t>(key >> 16 ^ (key >> 31 ? 0x8000 : 0xffff))});
}

__device__ __forceinline__ float sum_of_warp(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// logit_at(expert) gives a T. There are at most 32 * kPerLane experts.
template <class T, int kPerLane, class LogitAt>
__device__ __forceinline__ void choose_experts(const Choices& out, int64_t token, LogitAt&& logit_at) {
  const int lane = lane_index();
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = 32 * i + lane;
    keys[i] = expert < out.experts ? key_of(logit_at(expert), expert) : 0;
  }

  uint32_t chosen = 0, bound = ~0u;  // lane j keeps the j-th choice
  for (int choice = 0; choice < out.top_k; ++choice) {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t key : keys) best = max(best, key <= bound ? key : 0);
    best = __reduce_max_sync(~0u, best);
    if (lane == choice) chosen = best;
    bound = best - 1;
  }

  const float largest = logit_of<T>(__shfl_sync(~0u, chosen, 0));
  const auto score = [&](uint32_t key) {
    if (key == 0) return 0.0f;
    return out.is_sigmoid ? 1 / (1 + expf(-logit_of<T>(key))) : expf(logit_of<T>(key) - largest);
  };
  float weight = score(chosen);
  if (out.renormalises) {
    weight /= sum_of_warp(weight);
  } else if (!out.is_sigmoid) {
    float total = 0;
#pragma unroll
    for (const uint32_t key : keys) total += score(key);
    weight /= sum_of_warp(total);
  }

  if (lane >= out.top_k) return;
  const int64_t index = token * out.top_k + lane;
  out.ids[index] = 0xffff - (chosen & 0xffff);
  if (out.fp32_weights) {
    static_cast<float*>(out.weights)[index] = weight;
  } else {
    static_cast<T*>(out.weights)[index] = narrow<T>(weight);
  }
}

}  // namespace fv::router
