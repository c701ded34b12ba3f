// The running softmax of a thread's two rows, which it shares with the three other lanes of its quad.
#pragma once

#include "common/activations.cuh"
#include "native_fused/attention/prefill_config.cuh"

namespace fv::attention::prefill {

using Logits = float[kAccumulators];

// Where a row's i-th value is among a thread's accumulators.
__device__ constexpr int accumulator_of(int row, int i) { return i / 2 * 4 + row * 2 + i % 2; }

__device__ __forceinline__ float minus_infinity() { return __uint_as_float(0xff800000u); }

__device__ __forceinline__ float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// This thread's logits whose key comes before `key` in the block.
__device__ __forceinline__ Bits bits_before(int key) {
  key = clamped(key, 0, kKeys);
  const int count = key / 8 * 2 + clamped(key % 8 - lane_index() % 4 * 2, 0, 2);
  return count == 8 * sizeof(Bits) ? ~Bits{0} : (Bits{1} << count) - 1;
}

__device__ __forceinline__ void hide(Logits& logits, int row, Bits shown) {
#pragma unroll
  for (int i = 0; i < kAccumulators / 2; ++i) {
    if (!(uint32_t(shown >> i / 32 * 32) & 1u << i % 32)) logits[accumulator_of(row, i)] = minus_infinity();
  }
}

// Leaves tanh(scale * logit / softcap). The tanh instruction's error, times a cap of 50, would show.
__device__ __forceinline__ void cap(Logits& logits, const Arguments& args) {
#pragma unroll
  for (float& logit : logits) logit = fmaf(-2, fast_inverse(1 + fast_exp2(logit * args.to_tanh_exponent)), 1);
}

// What a tile's result needs of a row, once all its keys are in.
struct RowSum {
  float largest, sum;  // the sum is this thread's part, and its weights are relative to the largest logit
};

__device__ __forceinline__ RowSum no_keys() { return {minus_infinity(), 0}; }

// Before any key is seen, weights are relative to 0, since -inf less -inf is NaN.
__device__ __forceinline__ float base_of(float largest) { return largest == minus_infinity() ? 0 : largest; }

// Turns logits into weights. `take_factor` gets each row with the factor for its earlier sums.
template <class TakeFactor>
__device__ __forceinline__ void weigh(Logits& logits, RowSum (&rows)[2], float to_exponent,
                                      TakeFactor&& take_factor) {
  constexpr int kCount = kAccumulators / 2;
  float bases[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float even = rows[row].largest, odd = logits[accumulator_of(row, 1)];
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      even = fmaxf(even, logits[accumulator_of(row, i)]);
      if (i > 0) odd = fmaxf(odd, logits[accumulator_of(row, i + 1)]);
    }
    float largest = fmaxf(even, odd);
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
    bases[row] = base_of(largest);
    const float factor = fast_exp2((rows[row].largest - bases[row]) * to_exponent);
    take_factor(row, factor);
    rows[row] = {largest, rows[row].sum * factor};
  }
  // One fused operation scales a logit and takes off the scaled base. That is rounded, and if it is large,
  // its error could overflow the weights. Such a row takes its base off first.
  constexpr float kLargeExponent = 512;
  float offsets[2] = {bases[0] * to_exponent, bases[1] * to_exponent};
  if (__any_sync(~0u, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > kLargeExponent)) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const bool is_large = fabsf(offsets[row]) > kLargeExponent;
      const float base = is_large ? bases[row] : 0;
      if (is_large) offsets[row] = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) logits[accumulator_of(row, i)] -= base;
    }
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float sums[2] = {rows[row].sum};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float& value = logits[accumulator_of(row, i)];
      value = fast_exp2(fmaf(value, to_exponent, -offsets[row]));
      sums[i % 2] = i == 1 ? value : sums[i % 2] + value;
    }
    rows[row].sum = sums[0] + sums[1];
  }
}

}  // namespace fv::attention::prefill
