// Conversions to and from FP8, and the reading of its scales.
#pragma once

#include "common/elements.cuh"

namespace fv {

constexpr float kFp8Max = 448.0f;
// The values of one group, and the rows and the columns of one block.
constexpr int kScaleSpan = 128;

// Rounds to the nearest, and saturates. NaN stays NaN.
__device__ __forceinline__ uint32_t pack_fp8(float first, float second, float third, float fourth) {
  uint32_t bits;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(bits)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return bits;
}

// Of some pairs of 16-bit values. It passes over NaN.
template <class T, int kPairs>
__device__ __forceinline__ float largest_magnitude(const uint32_t (&pairs)[kPairs]) {
  uint32_t largest = 0;
#pragma unroll
  for (const uint32_t pair : pairs) {
    if constexpr (std::is_same_v<T, float16>) {
      asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(largest) : "r"(pair));
    } else {
      asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(largest) : "r"(pair));
    }
  }
  const float2 halves = unpack_pair<T>(largest);
  return fmaxf(fabsf(halves.x), fabsf(halves.y));
}

// The largest among this many neighbouring lanes.
template <int kLanes>
__device__ __forceinline__ float largest_of_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// As Python's `quantize_input` has it. An infinity gives an infinite scale, under which it becomes NaN.
__device__ __forceinline__ float fp8_scale_for(float largest) {
  return fmaxf(largest * (1.0f / kFp8Max), 0x1p-126f);
}

// Four FP8 values as two pairs of a 16-bit type, which holds them exactly.
template <class T>
__device__ __forceinline__ uint2 widen_fp8(uint32_t bits) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\n"
      "cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(bits));
  if constexpr (std::is_same_v<T, float16>) return pairs;
  // Hopper has no direct way to bfloat16. Moving the bits would be no quicker, and would lose NaN.
  const auto upper_halves = [](uint32_t pair) {
    const float2 values = unpack_pair<float16>(pair);
    return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
  };
  return {upper_halves(pairs.x), upper_halves(pairs.y)};
}

// Checkpoints differ in this, and few scales are read, so it is an argument and not part of a build.
// The order is that of SCALE_DTYPES in fused_vendor/backends/abi.py.
enum class ScaleType : int64_t { kFloat32, kBfloat16, kFloat16 };

// A scale as it is stored: nothing waits for its load until the value is asked for.
struct StoredScale {
  uint32_t bits;

  static __device__ __forceinline__ const void* locate(const void* scales, int64_t index, ScaleType type) {
    return static_cast<const char*>(scales) + index * (type == ScaleType::kFloat32 ? 4 : 2);
  }

  static __device__ __forceinline__ StoredScale load(const void* scales, int64_t index, ScaleType type) {
    StoredScale scale;
    // Two predicated loads into one register. A choice between their results would wait for them.
    asm volatile(
        "{ .reg .pred wide; setp.ne.u32 wide, %2, 0;\n"
        "@wide ld.global.u32 %0, [%1];\n"
        "@!wide ld.global.u16 %0, [%1]; }"
        : "=r"(scale.bits)
        : "l"(locate(scales, index, type)), "r"(static_cast<uint32_t>(type == ScaleType::kFloat32)));
    return scale;
  }

  __device__ __forceinline__ float value(ScaleType type) const {
    const float narrow =
        type == ScaleType::kFloat16 ? unpack_pair<float16>(bits).x : unpack_pair<bfloat16>(bits).x;
    return type == ScaleType::kFloat32 ? __uint_as_float(bits) : narrow;
  }
};

}  // namespace fv
