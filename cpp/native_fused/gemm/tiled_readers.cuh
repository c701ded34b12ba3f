// How the tiled GEMM loads each extent of operand for the epilogue in common/epilogue.cuh.
#pragma once

#include "native_fused/gemm/tiled_scales.cuh"
#include "native_fused/gemm/tiled_slots.cuh"

namespace fv::tiled {

// What the host has found out about the output and the epilogue's operands.
struct OutputPlan {
  ChunkMaps out_maps, staged_maps;
  int stores_by_tma;
  int stages_by_tma;  // whether the operand that is like the output is there, and TMA loads it
  // Whether a lane can read two neighbours at a time, of the vectors and of the other matrices.
  int vectors_in_pairs, matrices_in_pairs;
  Eviction out_eviction;
};

// It is loaded before the main loop, which hides the wait. The sums leave few registers, so each lane loads
// only a share of the tile's columns, and later fetches those that it needs from its neighbours.
template <class Part>
class ColumnReader {
  static_assert(Part::kExtent == Extent::kPerColumn);
  static constexpr int kPairsPerLane = ceil_div(kOutN, 64);

 public:
  static __device__ void prefetch(const GemmParams& gemm, int tile_col) {
    prefetch_to_l2(locate(gemm, tile_col + lane_index() * kOutN / 31));
  }

  static bool has_fast_way(const GemmParams& gemm) {
    return gemm.n % 2 == 0 && Part::operand(gemm).template has_aligned_rows<T>(4);
  }

  template <class Plan>
  __device__ __forceinline__ void load(const GemmParams& gemm, const Plan& plan, int tile_col, int) {
    const int col = tile_col + 2 * lane_index();
    if (plan.vectors_in_pairs) {
      const T* vector = Part::operand(gemm).template as<T>();
#pragma unroll
      for (int i = 0; i < kPairsPerLane; ++i) {
        pairs_[i] = *reinterpret_cast<const uint32_t*>(vector + min(col + 64 * i, gemm.n - 2));
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      const auto at = [&](int side) { return locate(gemm, col + 64 * i + side); };
      pairs_[i] = Packed<T, 2>::gather(at, [](int) { return true; }).words[0];
    }
  }

  // To the next blocks of rows.
  __device__ void move_down() const {}

  // For all of the thread's sums.
  template <class Use>
  __device__ __forceinline__ void read(std::nullptr_t, Use&& use) const {
#pragma unroll
    for (int j = 0; j < kOutN / 8; ++j) {
      const float2 pair = unpack_pair<T>(__shfl_sync(~0u, pairs_[j / 8], j % 8 * 4 + lane_index() % 4));
#pragma unroll
      for (int i = 4 * j; i < kOutBlocks * kOutN / 2; i += kOutN / 2) {
        use(i, pair.x), use(i + 1, pair.y), use(i + 2, pair.x), use(i + 3, pair.y);
      }
    }
  }

 private:
  // Columns past the matrix repeat its last one. Their results are never stored.
  static __device__ const T* locate(const GemmParams& gemm, int col) {
    const Operand& vector = Part::operand(gemm);
    return vector.as<T>() + min(col, gemm.n - 1) * vector.col_stride;
  }

  uint32_t pairs_[kPairsPerLane];
};

template <class Part>
using VectorReader = std::conditional_t<
    Part::kExtent == Extent::kRowScale, RowScaleReader<Part>,
    std::conditional_t<Part::kExtent == Extent::kColumnScale, ColumnScaleReader<Part>, ColumnReader<Part>>>;

// It is read for one round of chunks at a time. If the fast way cannot read it, threads put it in the slots.
template <class Part>
class MatrixReader {
  static_assert(Part::kExtent == Extent::kPerElement || Part::kExtent == Extent::kLikeOutput);
  using Element = typename Part::template Element<T, Out>;

 public:
  static constexpr bool kIsStaged = Part::kExtent == Extent::kLikeOutput;

  static __host__ __device__ const Operand& operand(const GemmParams& gemm) { return Part::operand(gemm); }

  static bool has_fast_way(const GemmParams& gemm) {
    return kIsStaged ? ChunkMaps::can_describe(gemm, operand(gemm))
                     : gemm.n % 2 == 0 && operand(gemm).template has_aligned_rows<Element>(4);
  }

  // For a matrix that threads will load.
  static __device__ void prefetch(const GemmParams& gemm, Corner corner) {
    if (operand(gemm).col_stride != 1) return;
    const int cols = min(kOutN, gemm.n - corner.col);
#pragma unroll 1
    for (int block = 0; block < kOutBlocks; ++block) {
      const int row = min(corner.row + block * kMmaM + lane_index() % kWarpRows, gemm.m - 1);
      const Element* start = operand(gemm).template at<Element>(row, corner.col);
#pragma unroll 1
      for (int col = lane_index() / kWarpRows * 32; col < cols; col += 64) prefetch_to_l2(start + col);
    }
  }

  template <class Round, class Use>
  __device__ __forceinline__ void read(const Round& round, Use&& use) const {
    const bool is_fast =
        !kThreadsCanMove || (kIsStaged ? round.plan.stages_by_tma : round.plan.matrices_in_pairs);
    if (!kIsStaged && is_fast) {
      round.for_chunks([&](const Chunk& chunk, int first, auto width) {
        read_pairs<width>(round.gemm, chunk, [&](int i, float value) { use(first + i, value); });
      });
      return;
    }
    if (is_fast) {
      round.wait_for_staged();
    } else {
      round.wait_for_slots();
      round.loop_over_chunks([&](const Chunk& chunk) {
        chunk.fill_by_threads<Element, kIsStaged>(round.gemm, operand(round.gemm));
      });
      __syncwarp();
    }
    round.for_chunks([&](const Chunk& chunk, int first, auto width) {
      chunk.read_slot<width>([&](int i, float value) { use(first + i, value); });
    });
  }

 private:
  template <int kWidth, class Use>
  static __device__ __forceinline__ void read_pairs(const GemmParams& gemm, const Chunk& chunk, Use&& use) {
    // The branch also keeps the loads of several chunks from being hoisted together, which would spill.
    if (chunk.col >= gemm.n || chunk.row >= gemm.m) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(chunk.row + lane_index() / 4 + 8 * half, gemm.m - 1);
      const int col = chunk.col + lane_index() % 4 * 2;
      const T* first = operand(gemm).template as<T>() + operand(gemm).row_offset(row) + col;
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) {
        const uint32_t bits = col + 8 * j < gemm.n ? *reinterpret_cast<const uint32_t*>(first + 8 * j) : 0;
        const float2 pair = unpack_pair<T>(bits);
        use(4 * j + 2 * half, pair.x), use(4 * j + 2 * half + 1, pair.y);
      }
    }
  }
};

}  // namespace fv::tiled
