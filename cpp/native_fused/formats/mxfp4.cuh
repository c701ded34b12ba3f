// MXFP4's decoder. A code's bits are moved to where a 16-bit number has them, which gives a tiny multiple of
// its value. bfloat16 holds every scale, so in that type a weight is exact.
#pragma once

#include "native_fused/formats/four_bit.cuh"

namespace fv {

template <class T>
__device__ __forceinline__ uint32_t tiny_pair(uint32_t word, int j) {
  if constexpr (kIsFloat16<T>) {
    const uint32_t codes = word >> 4 * j & 0x000f000f;
    return (codes << 12 | codes << 9) & 0x8e008e00;
  } else {
    // One multiplication makes both copies, the sign's and the magnitude's. They do not overlap.
    const uint32_t codes = word >> j / 2 * 8 & 0x000f000f << j % 2 * 4;
    return codes * (0x1040 >> j % 2 * 4) & 0x81c081c0;
  }
}

template <class T, class Stored = uint8, bool kZeros = false>
struct Mxfp4 {
  using Scale = Stored;
  static constexpr bool kHasZeros = kZeros;
  static_assert(sizeof(Scale) == 1 && !kHasZeros);

  struct Group {
    Factor<T, bfloat16> factor;
    uint32_t zero;  // unused
  };

  // In bfloat16. 0 is a subnormal power of two, and 255 is NaN.
  static __device__ __forceinline__ uint32_t bits_of(uint32_t scale) {
    return scale << 7 | (scale - 1 >= 254 ? 0x40 : 0);
  }

  static __device__ __forceinline__ Group group(uint32_t scale, uint32_t) {
    return {Factor<T, bfloat16>::of(bits_of(scale))};
  }

  static __device__ __forceinline__ float scale(uint32_t stored) {
    return __uint_as_float(bits_of(stored) << 16);
  }

  // The factor is 2^14 or 2^126, by which the biases of the exponents differ.
  static __device__ __forceinline__ uint32_t unscaled_pair(uint32_t word, int j, uint32_t) {
    return multiply_pairs<T>(tiny_pair<T>(word, j), kIsFloat16<T> ? 0x74007400 : 0x7e807e80);
  }

  static __device__ __forceinline__ uint32_t pair(uint32_t word, int j, const Group& group) {
    return group.factor.times(unscaled_pair(word, j, 0));
  }
};

// The same values with one multiplication less, for the scales that a single number of T can carry together
// with that difference. They reach weights of 12, so few of a model's are left out.
template <class T>
struct UsualMxfp4 {
  static constexpr uint32_t kLeast = kIsFloat16<T> ? 99 : 0, kMost = 128;
  using Group = uint32_t;

  static __device__ __forceinline__ bool takes(uint32_t scale) { return scale - kLeast <= kMost - kLeast; }

  static __device__ __forceinline__ Group group(uint32_t scale, uint32_t) {
    return kIsFloat16<T> ? (scale - 98) * 0x04000400 : (scale + 126) * 0x00800080;
  }

  static __device__ __forceinline__ uint32_t pair(uint32_t word, int j, Group group) {
    return multiply_pairs<T>(tiny_pair<T>(word, j), group);
  }
};

}  // namespace fv
