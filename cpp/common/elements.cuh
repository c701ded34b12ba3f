// Conversions between stored elements and the fp32 that all arithmetic uses.
#pragma once

#include <cstdint>
#include <type_traits>

namespace fv {

// Named as in torch, so that a build can choose one by its dtype.
struct float16 {
  uint16_t bits;
};
struct bfloat16 {
  uint16_t bits;
};
struct float8_e4m3fn {
  uint8_t bits;
};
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
    float2 pair;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(pair.x), "=f"(pair.y)
        : "r"(bits));
    return pair;
  } else {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
  }
}

template <class Element>
__device__ __forceinline__ float widen(Element value) {
  if constexpr (std::is_same_v<Element, float>) {
    return value;
  } else {
    return unpack_pair<Element>(value.bits).x;
  }
}

template <class Element>
__device__ __forceinline__ Element narrow(float value) {
  if constexpr (std::is_same_v<Element, float>) {
    return value;
  } else {
    return {static_cast<uint16_t>(pack_pair<Element>(value, 0))};
  }
}

// Neighbouring elements, kept as they are stored: nothing waits for a load until they are unpacked.
template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount < 16 ? sizeof(Element) * kCount : 16) Packed {
  static constexpr int kPerWord = 4 / sizeof(Element);
  static constexpr int kWords = kCount / kPerWord;
  uint32_t words[kWords];

  // Reads one by one, where a vector load cannot. Element i lies at locate(i) if holds(i), and is else zero.
  template <class Locate, class Holds>
  static __device__ Packed gather(Locate&& locate, Holds&& holds) {
    using Bits =
        std::conditional_t<kPerWord == 1, uint32_t, std::conditional_t<kPerWord == 2, uint16_t, uint8_t>>;
    Packed result = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t bits = holds(i) ? *reinterpret_cast<const Bits*>(locate(i)) : 0;
      result.words[i / kPerWord] |= bits << (i % kPerWord * 8 * sizeof(Element));
    }
    return result;
  }

  template <class Locate, class Holds>
  __device__ void scatter(Locate&& locate, Holds&& holds) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (holds(i)) *locate(i) = get(i);
    }
  }

  __device__ Element get(int i) const {
    const uint32_t bits = words[i / kPerWord] >> (i % kPerWord * 8 * sizeof(Element));
    return reinterpret_cast<const Element&>(bits);
  }

  __device__ void unpack(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPerWord == 1) {
        values[i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = unpack_pair<Element>(words[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      }
    }
  }

  static __device__ Packed pack(const float* values) {
    Packed result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPerWord == 1) {
        result.words[i] = __float_as_uint(values[i]);
      } else {
        result.words[i] = pack_pair<Element>(values[2 * i], values[2 * i + 1]);
      }
    }
    return result;
  }

  template <class Target>
  __device__ Packed<Target, kCount> converted() const {
    if constexpr (std::is_same_v<Target, Element>) {
      return *this;
    } else {
      float values[kCount];
      unpack(values);
      return Packed<Target, kCount>::pack(values);
    }
  }
};

}  // namespace fv
