// The sizes and arguments of the two grouped products, derived from their build's FV_ definitions.
#pragma once

#include "common/epilogue.cuh"
#include "common/launch.cuh"
#include "native_fused/moe/group_scheduler.cuh"
#include "native_fused/moe/layer.cuh"
#include "native_fused/pipeline/main_loop.cuh"
#include "native_fused/sm90/tma_stack.cuh"
#if FV_FOUR_BIT
#include "native_fused/moe/four_bit_weights.cuh"
#endif

namespace fv::moe {

using Input = FV_INPUT_DTYPE;  // of the rows, and of the weights that multiply them, once those are widened
constexpr bool kFp8 = std::is_same_v<Input, float8_e4m3fn>, kFourBit = FV_FOUR_BIT;

// A step has this many boxes of the rows, each 128 bytes wide.
constexpr int kStepBoxes = kFourBit ? 2 : 1, kRowsBoxBytes = kTileRows * kRowBytes;
constexpr int kWeightRowBytes = kFourBit ? kStepBoxes * kStepDepth<Input> / 2 : kRowBytes;
constexpr int kBlockBytes = kMmaM * kWeightRowBytes;

__device__ __forceinline__ int steps_of(int k) {
  constexpr int kDepth = kStepBoxes * kStepDepth<Input>;
  return (k + kDepth - 1) / kDepth;
}

// Each consumer warpgroup multiplies blocks of 64 rows of the weights by all of a tile's rows.
constexpr int kWarpgroups = FV_WARPGROUPS;
constexpr int kLoaders = 128;
using Warps = Roles<kWarpgroups, kFp8 || kFourBit ? 40 : 56>;
constexpr int kThreads = Warps::kThreads;
// A block with one consumer warpgroup leaves half of its SM to another, of this launch or the next.
constexpr int kBlocksPerSm = kWarpgroups == 1 ? 2 : 1;
constexpr int kSharedBytes = kWarpgroups == 1 ? 113 * 1024 : kMaxSharedBytes;
// The next launch may start when this many steps are left to load.
constexpr int kTriggerLead = kWarpgroups == 1 ? 4 : 1;
constexpr int kMostStages = 12;
constexpr int kBoxRows = lesser(32, kTileRows);
static_assert(kTileRows % kBoxRows == 0, "TMA would write past a stage's rows");

template <bool kFirst, bool kStoredTransposed, bool kByThreads>
struct Product {
  // The first product is gated: a warpgroup has a block of gate rows and the matching block of up rows.
  static constexpr bool kGated = kFirst;
  // Or both blocks have alternating rows, which the epilogue parts.
  static constexpr bool kInterleaved = kGated && FV_INTERLEAVED;
  static constexpr bool kTransposed = kStoredTransposed;  // each expert's weight is stored as [K, N]
  static constexpr bool kGathers = kByThreads;            // or else TMA loads the rows
  static constexpr int kBlocks = 2;
  static constexpr int kOutBlocks = kGated ? 1 : kBlocks;
  static constexpr int kWarpgroupCols = kOutBlocks * kMmaM;
  static constexpr int kTileCols = kWarpgroups * kWarpgroupCols;
  static constexpr int kWeightBytes = kWarpgroups * kBlocks * kBlockBytes;
  // In FP8 a stage ends with this step's scales: one for each row of the weights, then one for each of x.
  static constexpr int kWeightRows = kWeightBytes / kWeightRowBytes;
  static constexpr int kScalesOffset = kWeightBytes + kStepBoxes * kRowsBoxBytes;
  static constexpr int kStageBytes =
      ceil_div(kScalesOffset + kFp8 * (kWeightRows + kTileRows) * 4, 1024) * 1024;
  // It follows a launch of ours that writes only its x. Nothing earlier still runs by then, so it reads the
  // routing and its first weights without waiting, and DRAM need not rest.
  static constexpr bool kStartsEarly = !kFirst || kFp8;

  // Which row of an expert's weight is this row of a tile's.
  static __device__ int weight_row(int column, int row, int n) {
    if constexpr (kInterleaved) return column * kWeightRows + row;
    return column * kTileCols +
           (kGated ? row / (2 * kMmaM) * kMmaM + row % kMmaM + row / kMmaM % 2 * n : row);
  }
};

using Up = Product<true, FV_TRANSPOSED_GATE_UP, true>;
using UpOfCopiedRows = Product<true, FV_TRANSPOSED_GATE_UP, !FV_LOADS_ROWS_BY_TMA>;
using Down = Product<false, FV_TRANSPOSED_DOWN, !FV_LOADS_ROWS_BY_TMA>;

// Shared memory starts with this, and the stages follow.
struct alignas(1024) Header {
  uint64_t full[kMostStages], empty[kMostStages];
  Tile tiles[kMostStages];  // the one that starts in each stage
  FewTables few;
};

// Of an FP8 product, in float32. A column serves one step of K, and a stride is 0 where a scale stays the
// same.
struct Scales {
  Operand x, weight;    // the weight's has a batch for each expert
  int log_weight_rows;  // how many rows of the weight share a row of its scale
};

struct ProductArguments {
  CUtensorMap weight_map, x_map;
  GemmParams gemm;  // x and out have rows for all experts
  Scales scales;
  Routing routing;
  Tables tables;
  Columns columns;
  int stages;
  GateOptions gate;
#if FV_FOUR_BIT
  GroupParts parts;
#endif

  // A constant 0 where threads gather the rows, which leaves clusters out of those kernels.
  template <class Kind>
  __device__ Columns columns_of() const {
    return {columns.clusters, Kind::kGathers ? 0 : columns.log_cluster};
  }
};

}  // namespace fv::moe
