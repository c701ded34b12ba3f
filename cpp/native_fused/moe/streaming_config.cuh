// The sizes and arguments of the streaming products, and how their work is dealt out.
//
// A *unit* is 16 rows of an expert's weight, for one tile of its pairs. A *segment* is 1024 of K, of which
// each consumer warp takes a *slice* of 128. A stage holds one segment of one unit.
#pragma once

#include "native_fused/moe/four_bit_weights.cuh"
#include "native_fused/pipeline/ring.cuh"

namespace fv::moe::streaming {

constexpr int kWarps = 8;  // that multiply
constexpr int kThreads = 32 * (kWarps + 1);
// Never more, or an SM that ends one launch early would take more than its share of the next.
constexpr int kBlocksPerSm = 2, kSharedBytes = 113 * 1024;
constexpr int kUnitRows = 16, kTokenTiles = kTileRows / 8;
constexpr int kSliceChunks = 4, kSegmentChunks = kWarps * kSliceChunks;
constexpr int kLineBytes = kSegmentChunks * kChunkBytes;

// Each warp keeps a sum of its own for every element of a run's units.
constexpr int kMostUnits = lesser(kWarps, 12 / kTokenTiles);
constexpr int kTileSumsBytes = 32 * sizeof(float4), kUnitSumsBytes = kTokenTiles * kTileSumsBytes;
constexpr int kWarpSumsBytes = kMostUnits * kUnitSumsBytes;
constexpr int kMostStages = 12;

// Shared memory starts with this, and the stages follow.
struct alignas(128) Header {
  uint8_t sums[kWarps * kWarpSumsBytes];
  uint64_t full[kMostStages], empty[kMostStages];
  FewTables few;
};

// A line's scales or zero points for one segment may start anywhere in a word, so it gets one word more. That
// also spreads the lines over the banks.
template <class Element>
constexpr int kPartPitch = kSegmentChunks * sizeof(Element) + 4;

template <bool kFirst>
struct Product {
  using Decoder = DecoderOf<kFirst>;
  using Scale = typename Decoder::Scale;
  static constexpr bool kGated = kFirst, kInterleaved = kGated && FV_INTERLEAVED;
  static constexpr bool kIsSplit = kGated && !kInterleaved;  // into 8 gate rows and their 8 up rows
  static constexpr int kUnitCols = kGated ? kUnitRows / 2 : kUnitRows;
  static constexpr int kBoxRows = kIsSplit ? kUnitRows / 2 : kUnitRows;

  static constexpr int kCodeBytes = kUnitRows * kLineBytes;
  static constexpr int kZerosOffset = kCodeBytes + kUnitRows * kPartPitch<Scale>;
  static constexpr int kStageBytes =
      ceil_div(kZerosOffset + Decoder::kHasZeros * kUnitRows * kPartPitch<uint8_t>, 128) * 128;
  static constexpr int kStages = lesser(kMostStages, (kSharedBytes - sizeof(Header)) / kStageBytes);

  // Which row of an expert's weight is this line of a stage. The two are equal modulo 4.
  static __device__ int weight_row(int unit, int line, int n) {
    return unit * kBoxRows + line % kBoxRows + line / kBoxRows * n;
  }

  // A lane's two lines. If gated, they are a feature's gate and up, however those are stored.
  static __device__ int own_line(int i) {
    return kInterleaved ? lane_index() / 4 * 2 + i : lane_index() / 4 + 8 * i;
  }
};

struct Arguments {
  CUtensorMap codes;
  GemmParams gemm;  // out has rows for all experts
  GroupParts parts;
  Routing routing;
  Tables tables;
  GateOptions gate;
};

// Neighbouring units for the same tile of pairs, which share their loads of x.
struct Run {
  int expert, row, rows, first_unit, units;
  bool shares_weights;  // with other tiles
};

// The blocks get equal stretches of all units. A row's sums do not depend on where those are cut.
template <class Kind, class Body>
__device__ __forceinline__ void for_own_runs(const Tables& tables, uint32_t n, Body&& body) {
  const uint32_t wide = n / Kind::kUnitCols, count = __shfl_sync(~0u, load_entry(tables.row_tiles), 0) * wide;
  const uint32_t each = count / gridDim.x, spare = count - each * gridDim.x;
  uint32_t at = blockIdx.x * each + min(blockIdx.x, spare);
  const uint32_t end = at + each + (blockIdx.x < spare);
#pragma unroll 1
  while (at < end) {
    const int tile = at / wide, first_unit = at - tile * wide;
    const int units = min(min(end - at, wide - first_unit), uint32_t{kMostUnits});
    const Group group = load_entry(tables.groups + tile);
    const int skipped = (tile - group.first_tile) * kTileRows;
    body(Run{group.expert, group.first_row + skipped, min(kTileRows, group.rows - skipped), first_unit, units,
             group.rows > kTileRows});
    at += units;
  }
}

template <class Kind>
__device__ __forceinline__ const uint16_t* bias_of(const GemmParams& gemm, int expert, int unit, int line) {
  return gemm.bias.as<uint16_t>() + expert * gemm.bias.row_stride +
         Kind::weight_row(unit, line, gemm.n) * gemm.bias.col_stride;
}

}  // namespace fv::moe::streaming
