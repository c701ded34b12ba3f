// Conversions between stored elements and the fp32 that all arithmetic uses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace fv {

// Named as in torch, so that a build can choose one by its dtype.
using float16 = __half;
using bfloat16 = __nv_bfloat16;
using float32 = float;

template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

template <class T>
__device__ __forceinline__ float2 unpack_pair(uint32_t bits) {
  if constexpr (std::is_same_v<T, float16>) {
    return __half22float2(reinterpret_cast<const __half2&>(bits));
  } else {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
  }
}

// Calls `body` with a value of the output's type, which is T or float.
template <class T, class Body>
__device__ __forceinline__ void with_output_type(bool fp32, Body&& body) {
  if (fp32) {
    body(float{});
  } else {
    body(T{});
  }
}

}  // namespace fv
