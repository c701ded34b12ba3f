// How a warp reads the scales and zero points of 4-bit weights.
//
// The four lanes of a quad have the same rows. Each loads another group's, a batch ahead, and they pass them
// round. That takes any strides, which TMA would not, and needs no shared memory.
#pragma once

#include "native_fused/formats/four_bit.cuh"
#include "native_fused/sm90/threads.cuh"

namespace fv {

template <class Scale>
struct GroupPlace {
  const Scale* scale;
  const uint8_t* zero;
};

// Stands in for a decoder where sums are scaled: a group's factor is then the bits of a float32.
template <class Decoder>
struct ForSums : Decoder {
  static __device__ __forceinline__ typename Decoder::Group group(uint32_t scale, uint32_t zero) {
    return {{__float_as_uint(Decoder::scale(scale))}, Decoder::group(scale, zero).zero};
  }
};

// A lane has kRows rows, and each turn of its main loop needs kGroups groups of them.
template <class Decoder, int kRows, int kGroups>
class GroupScales {
  using Bits =
      std::conditional_t<sizeof(typename Decoder::Scale) == 4, uint32_t,
                         std::conditional_t<sizeof(typename Decoder::Scale) == 2, uint16_t, uint8_t>>;
  static constexpr int kPerLane = (kGroups + 3) / 4, kTurnsPerBatch = 4 * kPerLane / kGroups;
  static_assert(4 * kPerLane % kGroups == 0 && kRows <= 4);

 public:
  using Group = typename Decoder::Group;

  // locate(row, group) gives a GroupPlace. It is asked for some groups beyond the last, and must stay inside.
  template <class Locate>
  __device__ __forceinline__ void request(int turn, Locate&& locate) {
#pragma unroll
    for (int i = 0; i < kRows * kPerLane; ++i) {
      const auto place = locate(i / kPerLane, turn * kGroups + i % kPerLane * 4 + lane_index() % 4);
      scales_[i] = *reinterpret_cast<const Bits*>(place.scale);
      if constexpr (Decoder::kHasZeros) zeros_[i] = *place.zero;
    }
  }

  // Call it at the start of each turn, after request(0, ...).
  template <class Locate>
  __device__ __forceinline__ void advance(uint32_t turn, Locate&& locate) {
    first_lane_ = turn % kTurnsPerBatch * kGroups;
    if (turn % kTurnsPerBatch != 0) return;
#pragma unroll
    for (int i = 0; i < kRows * kPerLane; ++i) factors_[i] = Decoder::group(scales_[i], 0).factor.bits;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      uint32_t word = 0;
#pragma unroll
      for (int row = 0; row < kRows; ++row) word += zeros_[row * kPerLane + i] << 8 * row;
      zero_words_[i] = word & 0x0f0f0f0f;
    }
    request(turn + kTurnsPerBatch, locate);
  }

  // One of this turn's groups, or a part of one.
  __device__ __forceinline__ Group get(int row, int group) const {
    return {{factor(row, group)}, zero(row, group)};
  }

  __device__ __forceinline__ uint32_t factor(int row, int group) const {
    return __shfl_sync(~0u, factors_[place_of(row, group)], first_lane_ + group % 4, 4);
  }

  __device__ __forceinline__ uint32_t zero(int row, int group) const {
    if constexpr (Decoder::kHasZeros) {
      const uint32_t word = __shfl_sync(~0u, zero_words_[place_of(0, group)], first_lane_ + group % 4, 4);
      return Decoder::zero_in(word, row);
    } else {
      return 0;
    }
  }

 private:
  // With one for each lane, the group need not be a constant.
  static __device__ int place_of(int row, int group) {
    return kPerLane == 1 ? row : row * kPerLane + group / 4;
  }

  uint32_t scales_[kRows * kPerLane], zeros_[kRows * kPerLane] = {};  // on their way
  uint32_t factors_[kRows * kPerLane] = {};
  uint32_t zero_words_[kPerLane] = {};  // a byte for each row, or the registers would not suffice
  int first_lane_;
};

}  // namespace fv
