// Where a consumer warp finds the scales and zero points of its weight rows.
#pragma once

#include "native_fused/formats/group_scales.cuh"
#include "native_fused/packed/config.cuh"

namespace fv::packed {

// For kStrips strips of 16 rows. A lane has two rows of each, which lie 8 apart.
template <int kStrips>
class ScaleRows {
  using Scale = Decoder::Scale;

 public:
  // strip(i) gives that strip's weight, and its first row there.
  template <class Job, class Strip>
  __device__ ScaleRows(const Operands<Job>& operands, Span span, Strip&& strip)
      : last_group_(static_cast<uint32_t>(operands.gemm().k - 1 - span.depth()) / kGroupSize) {
#pragma unroll
    for (int row = 0; row < 2 * kStrips; ++row) {
      const WeightBlock start = strip(row / 2);
      const Weight weight = operands.job.weight(start.index);
      // Rows past the weight repeat its last one.
      const int in_weight = min(start.row + row % 2 * 8 + lane_index() / 4, weight.n - 1);
      parts_[row / 2] = {weight.scale.as<Scale>(), weight.zeros.as<uint8_t>()};
      group_strides_[row / 2] = weight.scale.col_stride;
      row_offsets_[row] = in_weight * static_cast<uint32_t>(weight.scale.row_stride) +
                          span.depth() / kGroupSize * group_strides_[row / 2];
    }
  }

  // Groups count from the span's first.
  __device__ __forceinline__ GroupPlace<Scale> locate(int row, int group) const {
    const uint32_t offset = row_offsets_[row] + min(group, last_group_) * group_strides_[row / 2];
    return {parts_[row / 2].scale + offset, parts_[row / 2].zero + offset};
  }

  // A sector at a time.
  __device__ __forceinline__ void prefetch(int turns) const {
    constexpr int kInSector = 32 / sizeof(Scale);
    const int groups = turns * (kTurnDepth / kGroupSize);
#pragma unroll 1
    for (int group = lane_index() % 4 * kInSector; group < groups; group += 4 * kInSector) {
#pragma unroll
      for (int row = 0; row < 2 * kStrips; ++row) {
        prefetch_to_l2(locate(row, group).scale);
        if constexpr (Decoder::kHasZeros) prefetch_to_l2(locate(row, group).zero);
      }
    }
  }

 private:
  const int last_group_;
  // To save registers, the zero points have the scales' strides, and offsets have 32 bits.
  GroupPlace<Scale> parts_[kStrips];
  uint32_t row_offsets_[2 * kStrips], group_strides_[kStrips];
};

}  // namespace fv::packed
