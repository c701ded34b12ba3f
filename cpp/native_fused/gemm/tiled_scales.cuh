// How the tiled GEMM loads FP8 scales: for the epilogue if they hold for all of K, and else for each step.
#pragma once

#include "native_fused/gemm/scaled_loop.cuh"
#include "native_fused/gemm/tiled_config.cuh"

namespace fv::tiled {

// A thread has sums in two rows of each block of 64.
constexpr int kThreadRows = 2 * kMmaBlocks;

// Rows past the matrix repeat its last one. Their results are never stored.
__device__ __forceinline__ int thread_row(const GemmParams& gemm, int warp_row, int lane, int i) {
  return min(warp_row + lane / 4 + i % 2 * 8 + i / 2 * kMmaM, gemm.m - 1);
}

template <class Part>
class RowScaleReader {
 public:
  static __device__ void prefetch(const GemmParams&, int) {}  // they have only just been written
  static bool has_fast_way(const GemmParams&) { return true; }

  template <class Plan>
  __device__ __forceinline__ void load(const GemmParams& gemm, const Plan&, int, int warp_row) {
    const Operand& scales = Part::operand(gemm);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      scales_[i] = scales.as<float>()[thread_row(gemm, warp_row, fresh_lane_index(), i) * scales.row_stride];
    }
  }

  template <class Use>
  __device__ __forceinline__ void read(std::nullptr_t, Use&& use) const {
#pragma unroll
    for (int i = 0; i < kMmaBlocks * kOutN / 2; ++i) use(i, scales_[i / (kOutN / 2) * 2 + i % 4 / 2]);
  }

 private:
  float scales_[kThreadRows];
};

// As with the bias, each lane loads a share of the tile's columns.
template <class Part>
class ColumnScaleReader {
  static constexpr int kPerLane = ceil_div(kOutN, 32);

 public:
  static __device__ void prefetch(const GemmParams& gemm, int tile_col) {
    const int64_t place = index(gemm, tile_col + lane_index() * kOutN / 31);
    prefetch_to_l2(StoredScale::locate(Part::operand(gemm).data, place, Part::type(gemm)));
  }

  static bool has_fast_way(const GemmParams&) { return true; }

  template <class Plan>
  __device__ __forceinline__ void load(const GemmParams& gemm, const Plan&, int tile_col, int) {
    type_ = Part::type(gemm);
    const int col = tile_col + fresh_lane_index();
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      scales_[i] = StoredScale::load(Part::operand(gemm).data, index(gemm, col + 32 * i), type_);
    }
  }

  template <class Use>
  __device__ __forceinline__ void read(std::nullptr_t, Use&& use) const {
#pragma unroll
    for (int j = 0; j < kOutN / 8; ++j) {
      const float held = scales_[j / 4].value(type_);
      const int lane = j % 4 * 8 + lane_index() % 4 * 2;
      const float left = __shfl_sync(~0u, held, lane), right = __shfl_sync(~0u, held, lane + 1);
#pragma unroll
      for (int i = 4 * j; i < kMmaBlocks * kOutN / 2; i += kOutN / 2) {
        use(i, left), use(i + 1, right), use(i + 2, left), use(i + 3, right);
      }
    }
  }

 private:
  static __device__ int64_t index(const GemmParams& gemm, int col) {
    return min(col, gemm.n - 1) * Part::operand(gemm).row_stride;
  }

  StoredScale scales_[kPerLane];
  ScaleType type_;
};

#if FV_SCALED
// What a warp multiplies each step's products by. `warp` is the corner of its rows.
class StepFactors {
  // The tile's columns come in strips, none of which crosses from one block of the weights into another.
  static constexpr int kStripWidth = kWeightsByStep ? lesser(kOutN & -kOutN, kScaleSpan) : kTileN;
  static constexpr int kStrips = kTileN / kStripWidth;

  static __device__ __forceinline__ auto x_loader(const GemmParams& gemm, Corner warp) {
    return [&gemm, warp](int i, int step) {
      const Operand& scales = gemm.x_scale;
      const int row = thread_row(gemm, warp.row, fresh_lane_index(), i);
      return StoredScale{scales.as<uint32_t>()[row * scales.row_stride + step * scales.col_stride]};
    };
  }

  static __device__ __forceinline__ auto weight_loader(const GemmParams& gemm, Corner warp) {
    return [&gemm, warp](int strip, int step) {
      const int col = strip * kStripWidth;
      return load_block_scale(gemm, col >= kOutN, warp.col + col % kOutN, step);
    };
  }

 public:
  struct Factors {
    float of_rows[kThreadRows], of_strips[kStrips];

    __device__ __forceinline__ float of(int block, int sum) const {
      const float of_row = of_rows[2 * block + sum % 4 / 2];
      return kWeightsByStep ? of_row * of_strips[2 * sum / kStripWidth] : of_row;
    }
  };

  // Call it well before the tile's first step.
  __device__ __forceinline__ void request(const GemmParams& gemm, Corner warp) {
    const int steps = steps_along<Input>(gemm.k);
    of_x_.request(0, steps, x_loader(gemm, warp));
    if constexpr (kWeightsByStep) of_weights_.request(0, steps, weight_loader(gemm, warp));
  }

  __device__ __forceinline__ Factors take(const GemmParams& gemm, Corner warp, int step) {
    const int steps = steps_along<Input>(gemm.k);
    Factors factors;
    of_x_.take(factors.of_rows, step, steps, ScaleType::kFloat32, x_loader(gemm, warp));
    if constexpr (kWeightsByStep) {
      of_weights_.take(factors.of_strips, step, steps, gemm.weight_scale_type, weight_loader(gemm, warp));
    }
    return factors;
  }

 private:
  ScalesOfSteps<kThreadRows> of_x_;
  ScalesOfSteps<kStrips> of_weights_;
};
#else
class StepFactors {};
#endif

}  // namespace fv::tiled
