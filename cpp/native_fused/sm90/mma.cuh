// The matrix instruction of a single warp: 16 x 8 sums, 16 values deep, with both operands in registers.
#pragma once

#include "common/elements.cuh"

namespace fv {

// d += a @ b.T. Lane t holds four values of row t/4 of a, the same four of row t/4 + 8, and those of row t/4
// of b. Its sums are laid out as in wgmma.cuh.
template <class Element>
__device__ __forceinline__ void warp_mma(float (&d)[4], uint2 a_upper, uint2 a_lower, uint2 b) {
#define FV_WARP_MMA(types)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types                         \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a_upper.x), "r"(a_lower.x), "r"(a_upper.y), "r"(a_lower.y), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<Element, float16>) {
    FV_WARP_MMA("f16.f16");
  } else {
    FV_WARP_MMA("bf16.bf16");
  }
#undef FV_WARP_MMA
}

}  // namespace fv
