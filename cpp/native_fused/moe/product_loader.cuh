// The warpgroup that fills a grouped product's stages. One of its threads loads the weights by TMA, and all
// of them gather the tile's rows.
#pragma once

#include "native_fused/moe/product_config.cuh"
#include "native_fused/sm90/gather.cuh"
#if FV_FOUR_BIT
#include "native_fused/moe/product_widening.cuh"
#endif

namespace fv::moe {

// Eight threads share a row, and each copies a piece of every 16th row.
template <bool kFromTokens>
class RowGatherer {
  static constexpr int kPiecesPerRow = kRowBytes / kPieceBytes;
  static constexpr int kRowsAtOnce = kLoaders / kPiecesPerRow;
  static constexpr int kTurns = kTileRows / kRowsAtOnce;
  // The hidden rows are quantised where they lie, which leaves a gap after each step.
  static constexpr uint32_t kStepPitch = kStepDepth<Input> * (kFp8 && !kFromTokens ? 2 : 1);

 public:
  __device__ __forceinline__ RowGatherer(const Tile& tile, const int* token_of_row)
      : rows_left_(tile.rows - line()) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int row = tile.row + min(line() + turn * kRowsAtOnce, tile.rows - 1);
      sources_[turn] = kFromTokens ? token_of_row[row] : row;
    }
  }

  // What lies below the tile's last row keeps stale values, whose sums are never stored.
  __device__ __forceinline__ void copy(const GemmParams& gemm, int step, uint32_t rows_tile) const {
    const int in_step = piece() * static_cast<int>(kPieceBytes / sizeof(Input));
    const bool inside = step * kStepDepth<Input> + in_step < gemm.k;
    const char* start =
        reinterpret_cast<const char*>(gemm.x.as<Input>() + (inside ? step * kStepPitch + in_step : 0));
    const uint32_t row_bytes = gemm.x.row_stride * sizeof(Input);
    const uint32_t target = rows_tile + line() * kRowBytes + (piece() ^ line() % 8) * kPieceBytes;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn * kRowsAtOnce >= rows_left_) continue;
      copy_piece(target + turn * kRowsAtOnce * kRowBytes, start + uint64_t{sources_[turn]} * row_bytes,
                 inside);
    }
  }

 private:
  static __device__ int line() { return threadIdx.x / kPiecesPerRow; }
  static __device__ int piece() { return threadIdx.x % kPiecesPerRow; }

  const int rows_left_;
  uint32_t sources_[kTurns];
};

// A thread copies the scales of one row of x, and of one row of each warpgroup's weights.
template <class Kind>
class ScaleGatherer {
  static constexpr int kTurns = Kind::kWeightRows / kLoaders;

 public:
  __device__ __forceinline__ ScaleGatherer(const ProductArguments& args, const Tile& tile,
                                           const int* token_of_row) {
    if constexpr (kFp8) {
      static_assert(!kFp8 || (kTileRows <= kLoaders && Kind::kWeightRows % kLoaders == 0 && Kind::kGathers));
      const auto& [x, weight, log_weight_rows] = args.scales;
      const int row = tile.row + min(static_cast<int>(threadIdx.x), tile.rows - 1);
      of_x_ = x.template as<float>() + (Kind::kGated ? token_of_row[row] : row) * x.row_stride;
      const int n = args.gemm.n, last = (Kind::kGated ? 2 * n : n) - 1;
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const int line =
            min(Kind::weight_row(tile.column, turn * kLoaders + threadIdx.x, n), last) >> log_weight_rows;
        of_weights_[turn] =
            weight.template as<float>() + tile.expert * weight.batch_stride + line * weight.row_stride;
      }
    }
  }

  __device__ __forceinline__ void copy_next(const Scales& scales, uint32_t stage) {
    const uint32_t target = stage + Kind::kScalesOffset + threadIdx.x * sizeof(float);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      copy_float(target + turn * kLoaders * sizeof(float), of_weights_[turn]);
      of_weights_[turn] += scales.weight.col_stride;
    }
    if (threadIdx.x < kTileRows) copy_float(target + Kind::kWeightRows * sizeof(float), of_x_);
    of_x_ += scales.x.col_stride;
  }

 private:
  const float *of_x_, *of_weights_[kFp8 ? kTurns : 1];
};

template <class Kind>
struct Loader {
  static constexpr int kDepth = kStepDepth<Input>;
  static constexpr int kArrivals = Kind::kGathers ? kLoaders + 1 : 1;

  const ProductArguments& args;
  const Tables& tables;
  const Ring& ring;
  Header& header;
  const Columns columns;

  __device__ __forceinline__ void load_weights(const GroupScheduler::Found& found, int step,
                                               RingPosition at) const {
    const Mbarrier full = ring.full[at.stage];
    if (step == 0) header.tiles[at.stage] = found.tile;
    const int boxes = Kind::kGathers ? 0 : (found.tile.rows + kBoxRows - 1u) / kBoxRows;
    full.arrive_expecting(Kind::kWeightBytes + boxes * kBoxRows * kRowBytes * kStepBoxes);
    // In 4 bits a step takes only half of a cache line.
    const Eviction eviction = kFourBit || found.shares_weights ? Eviction::kNormal : Eviction::kFirst;
#pragma unroll
    for (int i = 0; i < kWarpgroups * Kind::kBlocks; ++i) {
      const int n = Kind::weight_row(found.tile.column, i * kMmaM, args.gemm.n);
      const int k = step * (kFourBit ? kWeightRowBytes / 4 : kDepth);
      const StackCorner corner = {found.tile.expert, Kind::kTransposed ? k : n, Kind::kTransposed ? n : k};
      tma_load(ring.address(at) + i * kBlockBytes, args.weight_map, corner, full, eviction);
    }
#if FV_FOUR_BIT
    if (step == 0) Widening<Kind>::prefetch_scales(args, found.tile);
#endif
  }

  __device__ __forceinline__ void load_rows(const Tile& tile, int step, uint32_t rows_tile,
                                            Mbarrier full) const {
    const int blocks = columns.cluster_size();
#pragma unroll 1
    for (int line = columns.rank() * kBoxRows; line < tile.rows; line += blocks * kBoxRows) {
      const uint32_t target = rows_tile + line * kRowBytes;
      if (blocks == 1) {
        tma_load(target, args.x_map, tile.row + line, step * kDepth, full);
      } else {
        tma_multicast(target, args.x_map, tile.row + line, step * kDepth, full, (1 << blocks) - 1);
      }
    }
  }

  __device__ __forceinline__ void start_early(int index, int loaded) const {
    const auto found = GroupScheduler::find(tables, columns, index);
#pragma unroll 1
    for (int step = 0; step < loaded; ++step) load_weights(found, step, {step});
  }

  __device__ __forceinline__ void run(const GroupScheduler& scheduler, int warp) const {
    const int steps = steps_of(args.gemm.k);
    const auto is_leader = [&] { return !Kind::kGathers || (warp == 0 && elect_one()); };
    int loaded = 0;
    if constexpr (Kind::kStartsEarly) {
      loaded = min(steps, ring.stages);
      if (scheduler.first < scheduler.count && is_leader()) start_early(scheduler.first, loaded);
      wait_for_previous_kernel();
    }

    RingPosition position;
    for (int index = scheduler.first; index < scheduler.count; index += scheduler.stride, loaded = 0) {
      const auto found = GroupScheduler::find(tables, columns, index);
      const RowGatherer<Kind::kGated> rows(found.tile, tables.token_of_row);
      ScaleGatherer<Kind> scales(args, found.tile, tables.token_of_row);
      const bool is_last = index + scheduler.stride >= scheduler.count;
      const int trigger_step = is_last ? max(0, steps - kTriggerLead) : steps;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, position.advance(ring.stages)) {
        const uint32_t rows_tile = ring.address(position) + Kind::kWeightBytes;
        const Mbarrier full = ring.full[position.stage];
        ring.wait_until_empty(position);
        if (is_leader()) {
          if (step >= loaded) load_weights(found, step, position);
          if (step == trigger_step) let_next_kernel_start();
        }
        if constexpr (Kind::kGathers) {
          rows.copy(args.gemm, step * kStepBoxes, rows_tile);
          if constexpr (kFourBit) rows.copy(args.gemm, step * kStepBoxes + 1, rows_tile + kRowsBoxBytes);
          if constexpr (kFp8) scales.copy_next(args.scales, ring.address(position));
          arrive_after_copies(full);
        } else {
          load_rows(found.tile, step * kStepBoxes, rows_tile, full);
          if constexpr (kFourBit)
            load_rows(found.tile, step * kStepBoxes + 1, rows_tile + kRowsBoxBytes, full);
        }
      }
    }
    if constexpr (Kind::kGathers) wait_for_copies();
    ring.drain(position, columns.log_cluster > 0);
  }
};

}  // namespace fv::moe
