// What the decoders of 4-bit weights share. fused_vendor/core/formats/four_bit.py has the order of the codes.
//
// A decoder turns a lane's word of a chunk into four registers of a tensor core's left operand. Each holds a
// pair of weights in T: their exact values, rounded once. It has:
//   Scale                   the type of a stored scale
//   kHasZeros               whether the weight has zero points
//   Group                   what it keeps of a group's scale and zero point
//   group(scale, zero)      makes that from their stored bits
//   pair(word, j, group)    register j
//   zero_in(word, byte)     if it has zero points, the Group's from that byte, whose high half is 0
// A kernel can instead scale each group's sum, in float32. For that it has:
//   scale(stored)                  the scale
//   unscaled_pair(word, j, zero)   register j without it, where `zero` is the Group's
#pragma once

#include "common/elements.cuh"

namespace fv {

constexpr int kChunkDepth = 32, kChunkBytes = 16;

using uint8 = uint8_t;  // as torch names it

template <class T>
constexpr bool kIsFloat16 = std::is_same_v<T, float16>;

// (a & b) | c. With two constants the compiler would take two instructions.
__device__ __forceinline__ uint32_t masked_or(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ __forceinline__ uint32_t twice_low(uint32_t bits) { return __byte_perm(bits, 0, 0x1010); }
__device__ __forceinline__ uint32_t twice_high(uint32_t bits) { return __byte_perm(bits, 0, 0x3232); }

template <class T>
__device__ __forceinline__ uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  if constexpr (kIsFloat16<T>) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

template <class T>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  if constexpr (kIsFloat16<T>) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// A scale, in the form that multiplies numbers of up to 4 bits with one rounding. It is never first rounded
// to T, since float16 scales are common in models that run in bfloat16.
template <class T, class Scale>
struct Factor {
  static constexpr bool kIsSame = std::is_same_v<T, Scale>;
  // Two bfloat16 hold a float16 between them, and the product with the smaller one is exact.
  static constexpr bool kIsSplit = !kIsSame && kIsFloat16<Scale>;

  uint32_t bits;

  static __device__ __forceinline__ Factor of(uint32_t stored) {
    if constexpr (kIsSame) {
      return {twice_low(stored)};
    } else if constexpr (kIsSplit) {
      const float whole = unpack_pair<float16>(stored).x;
      const float large = __uint_as_float(__float_as_uint(whole) & 0xffff0000u);
      return {pack_pair<T>(whole - large, large)};
    } else {
      return {stored << (32 - 8 * sizeof(Scale))};
    }
  }

  __device__ __forceinline__ uint32_t times(uint32_t pair) const {
    if constexpr (kIsSame) {
      return multiply_pairs<T>(pair, bits);
    } else if constexpr (kIsSplit) {
      const uint32_t small = multiply_pairs<T>(pair, twice_low(bits));
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(twice_high(bits)), "r"(small));
      return pair;
    } else {
      const float2 values = unpack_pair<T>(pair);
      return pack_pair<T>(values.x * __uint_as_float(bits), values.y * __uint_as_float(bits));
    }
  }
};

}  // namespace fv
