// The warpgroup matrix instruction for a left operand that was widened in registers, at any width.
#pragma once

#include "native_fused/sm90/wgmma_registers.cuh"

#define FV_LEFT_16 "%10, %11, %12, %13"
#define FV_LEFT_48 "%26, %27, %28, %29"
#define FV_LEFT_112 "%58, %59, %60, %61"
#define FV_LEFT_144 "%74, %75, %76, %77"
#define FV_LEFT_160 "%82, %83, %84, %85"
#define FV_LEFT_176 "%90, %91, %92, %93"

#define FV_WGMMA_WIDENED(width, types)                                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." types " {" FV_NAMES_##width \
               "}, "                                                                             \
               "{" FV_LEFT_##width "}, %0, 1, 1, 1, 0;"                                          \
               : "+l"(b.bits), "=r"(unused), FV_VALUES_##width                                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define FV_WGMMA_WIDENED_AT(width)                                   \
  if constexpr (kWidth == width && std::is_same_v<Element, float16>) \
    FV_WGMMA_WIDENED(width, "f16.f16");                              \
  else if constexpr (kWidth == width)                                \
  FV_WGMMA_WIDENED(width, "bf16.bf16")

namespace fv {

// Adds a @ b.T to the first kWidth columns of d. The product goes on reading `a` until it has been waited
// for.
template <class Element, int kWidth>
__device__ __forceinline__ void mma_of_widened(float (&d)[kAccumulators], const uint32_t (&a)[4],
                                               MmaOperand<false> b) {
  static_assert(kWidth % 16 == 0 && kWidth <= kMmaN && kWidth <= 192);
  uint32_t unused;  // gives the accumulators the numbers that wgmma.cuh lists
  FV_WGMMA_WIDENED_AT(16);
  FV_WGMMA_WIDENED_AT(32);
  FV_WGMMA_WIDENED_AT(48);
  FV_WGMMA_WIDENED_AT(64);
  FV_WGMMA_WIDENED_AT(80);
  FV_WGMMA_WIDENED_AT(96);
  FV_WGMMA_WIDENED_AT(112);
  FV_WGMMA_WIDENED_AT(128);
  FV_WGMMA_WIDENED_AT(144);
  FV_WGMMA_WIDENED_AT(160);
  FV_WGMMA_WIDENED_AT(176);
  FV_WGMMA_WIDENED_AT(192);
}

}  // namespace fv
