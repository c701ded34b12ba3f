// The sizes of one variant of the tiled GEMM, derived from its build's FV_ definitions.
#pragma once

#include "native_fused/gemm/band_scheduler.cuh"
#include "native_fused/gemm/variant.cuh"

namespace fv::tiled {

using Out = FV_OUT_DTYPE;

constexpr int kTileM = FV_TILE_M;
// A gated tile is gate columns followed by the matching up columns, so each thread holds both of a pair.
constexpr int kTileN = kMmaN;
constexpr int kOutN = kGated ? kTileN / 2 : kTileN;
constexpr int kClusterM = FV_CLUSTER_M;
constexpr int kClusterN = FV_CLUSTER_N;
constexpr int kClusterSize = kClusterM * kClusterN;
// The blocks that load for a given one: those in its row and its column of the cluster.
constexpr int kPeers = kClusterM + kClusterN - 1;
// In ping-pong, the two consumer warpgroups take whole tiles in turn, so that one's epilogue runs under the
// other's main loop. Otherwise they share each tile, which allows larger tiles.
constexpr bool kPingPong = FV_PINGPONG;

constexpr int kThreads = 384;
constexpr int kConsumerWarps = 8;
constexpr int kWarpsPerTile = kPingPong ? 4 : 8;
constexpr int kGroupRows = kPingPong ? kTileM : kTileM / 2;
constexpr int kMmaBlocks = kGroupRows / kMmaM;
constexpr int kWarpRows = 16;

constexpr int kXBytes = kTileM * kRowBytes;
constexpr int kWeightBytes = kTileN * kRowBytes;
constexpr int kStageBytes = kXBytes + kWeightBytes;
// Each warp passes its results to global memory through slots of this size. It has two to four.
constexpr int kSlotBytes = kWarpRows * kSwizzledBytes;
constexpr int kUsableBytes = kMaxSharedBytes - kBarrierBytes;
constexpr int kStages = lesser(14, (kUsableBytes - kWarpsPerTile * 2 * kSlotBytes) / kStageBytes);
constexpr int kSlots = lesser(4, (kUsableBytes - kStages * kStageBytes) / (kWarpsPerTile * kSlotBytes));
constexpr int kSlotsOffset = kStages * kStageBytes;
constexpr int kBarriersOffset = kSlotsOffset + kWarpsPerTile * kSlots * kSlotBytes;
constexpr int kSharedBytes = kBarriersOffset + kBarrierBytes;

// Named barriers. Number 0 is __syncthreads.
constexpr int kFirstTurnBarrier = 1;  // and the next: one for each warpgroup
constexpr int kLastTileBarrier = 3;

static_assert(kGroupRows % kMmaM == 0 && kOutN % 16 == 0 && kStages >= 3);
static_assert(kClusterM <= 2 && kClusterN <= 4);
static_assert(!kTransposedWeight || kOutN % kMmaM == 0);

using Accumulators = float[kMmaBlocks][kAccumulators];

}  // namespace fv::tiled
