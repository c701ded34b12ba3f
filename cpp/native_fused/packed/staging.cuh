// Where the tiled kernel's results turn around. Its sums have a row for each of the weight's, and in shared
// memory they get one for each token, in T, as swizzled boxes of 64 columns.
#pragma once

#include "native_fused/gemm/band_scheduler.cuh"
#include "native_fused/packed/config.cuh"
#include "native_fused/sm90/transposed_loads.cuh"

namespace fv::packed {

constexpr int kOutBoxes = kOutN / kMmaM, kValues = kOutBoxes * kAccumulators;
constexpr int kOutBoxBytes = kTileTokens * kRowBytes, kStagingBytes = kOutBoxes * kOutBoxBytes;

// Of one panel.
struct Staging {
  using Square = Packed<T, 8>;  // a lane's share of 16 tokens by 16 columns
  static constexpr int kSquares = kValues / 8;

  uint32_t address;
  int panel;
  Mbarrier ready, written;  // for the warpgroup, and by its four warps
  uint32_t parity = 0;      // of this tile

  static __device__ int warp() { return threadIdx.x / 32 % 4; }

  __device__ Corner panel_of(Corner tile) const { return {tile.row, tile.col + panel * kOutN}; }

  __device__ uint32_t at(int token, uint32_t col) const {
    const uint32_t byte = col % kMmaM * sizeof(T);
    return address + col / kMmaM * kOutBoxBytes + token * kRowBytes + (byte ^ token % 8 * 16);
  }

  // What this lane names for the square that holds its values from 8 * number on.
  __device__ uint32_t square(int number) const {
    constexpr int kInBox = kSquares / kOutBoxes;
    const int lane = fresh_lane_index();
    return at(lane / 16 * 8 + lane % 8, 16 * warp() + lane / 8 % 2 * 8) + number / kInBox * kOutBoxBytes +
           number % kInBox * 16 * kRowBytes;
  }

  __device__ __forceinline__ void store(const float* values) const {
#pragma unroll
    for (int i = 0; i < kSquares; ++i) store_square_transposed(square(i), Square::pack(values + 8 * i));
  }
};

// For the epilogue's parts. A residual waits in the staging, and any other operand is the same for all
// tokens.
template <class Part>
struct PanelReader {
  static constexpr bool kIsStaged = Part::kExtent == Extent::kLikeOutput;
  T columns[2 * kOutBoxes];

  __device__ __forceinline__ void load(const GemmParams& gemm, int first_col) {
    const Operand& operand = Part::operand(gemm);
#pragma unroll
    for (int i = 0; i < 2 * kOutBoxes && !kIsStaged; ++i) {
      const int col = first_col + i / 2 * kMmaM + 16 * Staging::warp() + i % 2 * 8 + fresh_lane_index() / 4;
      columns[i] = operand.as<T>()[min(col, gemm.n - 1) * operand.col_stride];
    }
  }

  template <class Use>
  __device__ __forceinline__ void read(const Staging& staging, Use&& use) const {
#pragma unroll
    for (int square = 0; square < Staging::kSquares; ++square) {
      float values[8];
      if constexpr (kIsStaged) load_square_transposed<Staging::Square>(staging.square(square)).unpack(values);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        use(8 * square + i,
            kIsStaged ? values[i] : widen(columns[8 * square / kAccumulators * 2 + i / 2 % 2]));
    }
  }
};

}  // namespace fv::packed
