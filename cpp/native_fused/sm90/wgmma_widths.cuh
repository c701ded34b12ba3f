// The warpgroup matrix instruction at less than the library's width, for tiles whose width is known only at
// run time. It sums into the first accumulators, and leaves the others alone.
#pragma once

#include "native_fused/sm90/wgmma.cuh"

#define FV_WGMMA_AT(width, depth_and_types, flags)                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width depth_and_types " {" FV_NAMES_##width \
               "}, %0, %1, " flags ";"                                                          \
               : "+l"(a.bits), "+l"(b.bits), FV_VALUES_##width)
#define FV_WGMMA_EITHER(width, depth_and_types, condition, flags_if_so, flags_if_not) \
  if constexpr (condition)                                                            \
    FV_WGMMA_AT(width, depth_and_types, flags_if_so);                                 \
  else                                                                                \
    FV_WGMMA_AT(width, depth_and_types, flags_if_not)
#define FV_WGMMA_16_BITS_AT(width)                                                              \
  if constexpr (kWidth == width && std::is_same_v<Element, float16>) {                          \
    FV_WGMMA_EITHER(width, "k16.f32.f16.f16", kTransposeA, "1, 1, 1, 1, 0", "1, 1, 1, 0, 0");   \
  } else if constexpr (kWidth == width) {                                                       \
    FV_WGMMA_EITHER(width, "k16.f32.bf16.bf16", kTransposeA, "1, 1, 1, 1, 0", "1, 1, 1, 0, 0"); \
  }
#define FV_WGMMA_FP8_AT(width)                                                \
  if constexpr (2 * kCount == width) {                                        \
    FV_WGMMA_EITHER(width, "k32.f32.e4m3.e4m3", kAdds, "1, 1, 1", "0, 1, 1"); \
  }

namespace fv {

constexpr int kWidthStep = 16;

// Given to the main loop in place of the type of its elements.
template <class Stored, int kColumns>
struct Narrowed {
  using Element = Stored;
  static constexpr int kWidth = kColumns;
};

template <class Kind, bool kTransposeA, int kWidth = Kind::kWidth>
__device__ __forceinline__ void mma(float (&d)[kAccumulators], MmaOperand<kTransposeA> a,
                                    MmaOperand<false> b) {
  using Element = typename Kind::Element;
  static_assert(kWidth % kWidthStep == 0 && kWidth <= kMmaN && kWidth <= 192);
  FV_WGMMA_16_BITS_AT(16);
  FV_WGMMA_16_BITS_AT(32);
  FV_WGMMA_16_BITS_AT(48);
  FV_WGMMA_16_BITS_AT(64);
  FV_WGMMA_16_BITS_AT(80);
  FV_WGMMA_16_BITS_AT(96);
  FV_WGMMA_16_BITS_AT(112);
  FV_WGMMA_16_BITS_AT(128);
  FV_WGMMA_16_BITS_AT(144);
  FV_WGMMA_16_BITS_AT(160);
  FV_WGMMA_16_BITS_AT(176);
  FV_WGMMA_16_BITS_AT(192);
}

// Its width is that of d. Unless kAdds, it overwrites d.
template <bool kAdds, int kCount>
__device__ __forceinline__ void mma_in_fp8(float (&d)[kCount], MmaOperand<false> a, MmaOperand<false> b) {
  static_assert(2 * kCount % kWidthStep == 0 && 2 * kCount <= 128);
  FV_WGMMA_FP8_AT(16);
  FV_WGMMA_FP8_AT(32);
  FV_WGMMA_FP8_AT(48);
  FV_WGMMA_FP8_AT(64);
  FV_WGMMA_FP8_AT(80);
  FV_WGMMA_FP8_AT(96);
  FV_WGMMA_FP8_AT(112);
  FV_WGMMA_FP8_AT(128);
}

// Calls body with `width` rounded up to a step, as a constant. All of a warpgroup must have the same.
template <int kLeast = kWidthStep, int kMost = kMmaN, class Body>
__device__ __forceinline__ void with_width(int width, Body&& body) {
  constexpr int kMiddle = (kLeast + kMost) / 2 / kWidthStep * kWidthStep;
  if constexpr (kLeast == kMost) {
    body(std::integral_constant<int, kMost>{});
  } else if (width <= kMiddle) {
    with_width<kLeast, kMiddle>(width, body);
  } else {
    with_width<kMiddle + kWidthStep, kMost>(width, body);
  }
}

}  // namespace fv
