// The activations, in fp32. Unless kPrecise, each costs at most one special-function instruction, and is
// accurate enough for a 16-bit result.
#pragma once

#include <cstdint>

namespace fv {

// In the order of fused_vendor.core.activations.ACTIVATIONS.
enum class Activation : int32_t { kNone, kGelu, kGeluTanh, kQuickGelu, kSilu, kRelu };

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// fmaxf would turn NaN into 0.
__device__ __forceinline__ float relu(float x) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
#else
  return x < 0.0f ? 0.0f : x;
#endif
}

// Three activations are x * sigmoid(2 * x * (linear + cubic * x * x)). They share their machine code, which
// makes a GEMM a fifth faster to compile.
struct HalfLogit {
  float linear, cubic;

  static __device__ __forceinline__ constexpr bool describes(Activation activation) {
    return activation == Activation::kGeluTanh || activation == Activation::kQuickGelu ||
           activation == Activation::kSilu;
  }

  static __device__ __forceinline__ constexpr HalfLogit of(Activation activation) {
    if (activation == Activation::kGeluTanh) return {0.797884560803f, 0.0356774081363f};
    // A cubic term of zero would give NaN when x * x overflows. This one counts only where sigmoid is flat.
    return {activation == Activation::kQuickGelu ? 0.851f : 0.5f, 1e-30f};
  }
};

// The error of tanh.approx is absolute, so it shows in the tiny results of a very negative x. Exp2 and a
// reciprocal would mend that, and cost large GEMMs 2 to 5%.
template <bool kPrecise>
__device__ __forceinline__ float sigmoid_gate(float x, HalfLogit terms) {
  float half_logit = x * fmaf(x * x, terms.cubic, terms.linear);
  if constexpr (kPrecise) return x / (1.0f + expf(-2.0f * half_logit));
  asm("tanh.approx.f32 %0, %0;" : "+f"(half_logit));
  const float half = 0.5f * x;
  return fmaf(half, half_logit, half);
}

// The coefficients come from scripts/fit_gelu.py. The clamp keeps infinity from meeting zero.
__device__ __forceinline__ float fast_gelu(float x) {
  const float a = fminf(fabsf(x), 16.0f);
  float q = fmaf(a, -0.000376556622f, 0.00634520687f);
  q = fmaf(a, q, -0.049891863f);
  q = fmaf(a, q, -0.461995929f);
  q = fmaf(a, q, -1.15011334f);
  q = fmaf(a, q, -1.00005591f);
  return fmaf(-a, fast_exp2(q), relu(x));
}

// One branch for many values, so that choosing at run time costs next to nothing.
// Returns whether it knows the activation, which only the check below asks.
template <int kCount, bool kPrecise = false>
__device__ __forceinline__ constexpr bool activate_all(Activation activation, float* values) {
  const auto apply = [&](auto&& function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = function(values[i]);
  };
  if (activation == Activation::kNone) return true;
  if (activation == Activation::kGelu) {
    apply([](float x) { return kPrecise ? 0.5f * x * (1.0f + erff(0.70710678119f * x)) : fast_gelu(x); });
  } else if (activation == Activation::kRelu) {
    apply([](float x) { return relu(x); });
  } else {
    const HalfLogit terms = HalfLogit::of(activation);
    apply([&](float x) { return sigmoid_gate<kPrecise>(x, terms); });
    return HalfLogit::describes(activation);
  }
  return true;
}

__device__ constexpr bool knows_the_first(int count) {
  return count == 0 || (activate_all<0>(Activation(count - 1), nullptr) && knows_the_first(count - 1));
}
static_assert(knows_the_first(FV_ACTIVATION_COUNT), "one of ACTIVATIONS has no branch in activate_all");

}  // namespace fv
