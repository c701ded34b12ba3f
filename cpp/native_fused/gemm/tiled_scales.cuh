// How the tiled GEMM loads FP8 scales: for the epilogue if they hold for all of K, and else for each step.
#pragma once

#include "native_fused/formats/fp8_scales.cuh"
#include "native_fused/gemm/tiled_config.cuh"
#include "native_fused/pipeline/scaled_loop.cuh"

namespace fv::tiled {

// A thread has sums in two rows of each block of 64.
constexpr int kThreadRows = 2 * kOutBlocks;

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
    for (int i = 0; i < 2 * kMmaBlocks; ++i) {
      scales_[i] = scales.as<float>()[thread_row(gemm, warp_row, fresh_lane_index(), i) * scales.row_stride];
    }
  }

  template <class Use>
  __device__ __forceinline__ void read(std::nullptr_t, Use&& use) const {
#pragma unroll
    for (int i = 0; i < kOutBlocks * kOutN / 2; ++i) use(i, scales_[i / (kOutN / 2) * 2 + i % 4 / 2]);
  }

  __device__ __forceinline__ void move_down() {
#pragma unroll
    for (int i = kThreadRows; i < 2 * kMmaBlocks; ++i) scales_[i - kThreadRows] = scales_[i];
  }

 private:
  float scales_[2 * kMmaBlocks];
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
  __device__ void move_down() const {}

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
      for (int i = 4 * j; i < kOutBlocks * kOutN / 2; i += kOutN / 2) {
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

// For the scaled loop, when the epilogue applies all scales.
struct UnitScales {
  static constexpr bool kLieInStage = false, kComeInBatches = false;

  static __device__ void prefetch(const GemmParams&, int) {}
  __device__ void request(const GemmParams&, Corner) const {}
  __device__ UnitScales take(int, uint32_t) const { return {}; }

  __device__ __forceinline__ void add(float* sums, const float* partial, int) const {
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) sums[i] += partial[i];
  }
};

#if FV_SCALED
// The scales of each step, for one warp.
//
// The four lanes of a quad each load one step's, and a batch of four steps is asked for while the one before
// is used. That hides the loads, takes any strides, and needs no shared memory, of which the largest tiles
// leave none.
class StepScales {
  static constexpr int kBatch = kBatchSteps, kRows = 2 * kMmaBlocks;
  // The tile's columns come in strips, none of which crosses from one block of the weights into another.
  // Each quad loads the scales of one strip.
  static constexpr int kStripWidth = kWeightsByStep ? lesser(kOutN & -kOutN, kScaleSpan) : kTileN;
  static constexpr int kStrips = kTileN / kStripWidth;
  static_assert(!kXByStep || kStrips <= 32 / kBatch);

 public:
  static constexpr bool kLieInStage = false, kComeInBatches = true;

  struct Factors {
    float of_rows[kRows], of_strips[kStrips];

    __device__ __forceinline__ void add(float* sums, const float* partial, int block) const {
#pragma unroll
      for (int i = 0; i < kAccumulators; ++i) {
        const float of_row = of_rows[2 * block + i % 4 / 2];
        sums[i] = fmaf(partial[i], kStrips > 1 ? of_row * of_strips[2 * i / kStripWidth] : of_row, sums[i]);
      }
    }
  };

  // Asks L2 for the first scales of the weights, which no earlier kernel has touched.
  static __device__ void prefetch(const GemmParams& gemm, int tile_col) {
    const int step = lane_index() % kBatch * 8;
    if (kWeightsByStep && step < steps_along<Input>(gemm.k)) prefetch_to_l2(of_weights(gemm, tile_col, step));
  }

  // Call it well before the tile's first step. `warp` is the corner of the warp's rows.
  __device__ __forceinline__ void request(const GemmParams& gemm, Corner warp) {
    const int lane = fresh_lane_index(), row = warp.row + lane / kBatch, step = lane % kBatch;
    gemm_ = &gemm;
    rows_left_ = gemm.m - row;
    own_steps_ = steps_along<Input>(gemm.k) - step;
    next_of_x_ = gemm.x_scale.as<float>() + row * gemm.x_scale.row_stride + step * gemm.x_scale.col_stride;
    if constexpr (kWeightsByStep) next_of_weights_ = of_weights(gemm, warp.col, step);
    load_batch(0);
  }

  // A batch is asked for one step after the last one was taken over. In the same step, ptxas would load into
  // other registers and copy them, which waits for the loads.
  __device__ __forceinline__ Factors take(int step, uint32_t) {
    if (step % kBatch == 0) {
      held_of_weights_ = kWeightsByStep ? coming_of_weights_.value(gemm_->weight_scale_type) : 1;
#pragma unroll
      for (int i = 0; i < kRows; ++i) held_[i] = coming_[i] * (kStrips == 1 ? held_of_weights_ : 1);
    }
    Factors factors;
#pragma unroll
    for (int i = 0; i < kRows; ++i) factors.of_rows[i] = __shfl_sync(~0u, held_[i], step, kBatch);
#pragma unroll
    for (int i = 0; i < kStrips && kStrips > 1; ++i)
      factors.of_strips[i] = __shfl_sync(~0u, held_of_weights_, i * kBatch + step % kBatch);
    if (step % kBatch == 1) load_batch(step - 1 + kBatch);
    return factors;
  }

 private:
  static __device__ const void* of_weights(const GemmParams& gemm, int tile_col, int step) {
    const int col = fresh_lane_index() / kBatch % kStrips * kStripWidth;
    const int64_t index = block_scale_index(gemm, col >= kOutN, tile_col + col % kOutN, step);
    return StoredScale::locate(weight_scale(gemm, col >= kOutN).data, index, gemm.weight_scale_type);
  }

  // Rows past the matrix, and steps past its end, keep stale scales. Their sums are never stored or made.
  __device__ __forceinline__ void load_batch(int first_step) {
    const Operand& x_scale = gemm_->x_scale;
    const bool has_step = first_step < own_steps_;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = i % 2 * 8 + i / 2 * kMmaM;
      load_if(has_step && row < rows_left_, coming_[i], next_of_x_ + row * x_scale.row_stride);
    }
    next_of_x_ += kBatch * x_scale.col_stride;
    if constexpr (kWeightsByStep) {
      const ScaleType type = gemm_->weight_scale_type;
      const bool is_up = kGated && lane_index() / kBatch % kStrips >= kStrips / 2;
      coming_of_weights_.load_if(has_step, next_of_weights_, type);
      next_of_weights_ =
          StoredScale::locate(next_of_weights_, kBatch * weight_scale(*gemm_, is_up).col_stride, type);
    }
  }

  const GemmParams* gemm_;
  const float* next_of_x_;
  const void* next_of_weights_;
  int rows_left_, own_steps_;
  float coming_[kRows] = {}, held_[kRows] = {}, held_of_weights_ = 0;
  ComingScale coming_of_weights_;
};

using Scales = std::conditional_t<kXByStep, StepScales, UnitScales>;
#else
using Scales = UnitScales;
#endif

}  // namespace fv::tiled
