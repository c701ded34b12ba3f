// int4's decoder. A code is put into the low bits of a number whose last bit is worth 1, and its zero point
// likewise. Their difference is exact.
#pragma once

#include "native_fused/formats/four_bit.cuh"

namespace fv {

template <class T, class Stored, bool kZeros>
struct Int4 {
  using Scale = Stored;
  static constexpr bool kHasZeros = kZeros;
  static constexpr uint32_t kCodes = 0x000f000f;
  static constexpr uint32_t kBase = kIsFloat16<T> ? 0x64006400 : 0x43004300;  // 1024, or 128

  struct Group {
    Factor<T, Scale> factor;
    uint32_t zero;
  };

  static __device__ __forceinline__ Group group(uint32_t scale, uint32_t zero) {
    return {Factor<T, Scale>::of(scale), masked_or(twice_low(zero), kCodes, kBase)};
  }

  static __device__ __forceinline__ uint32_t zero_in(uint32_t word, int byte) {
    return __byte_perm(word, kBase, 0x5050 + 0x0101 * byte);
  }

  static __device__ __forceinline__ float scale(uint32_t stored) {
    if constexpr (sizeof(Scale) == 4) {
      return __uint_as_float(stored);
    } else {
      return unpack_pair<Scale>(stored).x;
    }
  }

  static __device__ __forceinline__ uint32_t unscaled_pair(uint32_t word, int j, uint32_t zero) {
    return subtract_pairs<T>(masked_or(word >> 4 * j, kCodes, kBase), kHasZeros ? zero : kBase | 0x00080008);
  }

  static __device__ __forceinline__ uint32_t pair(uint32_t word, int j, const Group& group) {
    return group.factor.times(unscaled_pair(word, j, group.zero));
  }
};

}  // namespace fv
