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
// A team of consumer warpgroups shares a tile. Teams take tiles in turn, so that one's epilogue runs under
// another's main loop, which is called ping-pong. A single team has room for larger tiles.
//
// A lone warp gets under half an instruction a cycle out of the unrolled epilogue: it waits to fetch them,
// and for the registers that wgmma uses. So with a short K, two teams of two warpgroups beat two of one.
constexpr int kTeams = FV_TEAMS;
constexpr int kGroupsPerTeam = FV_GROUPS_PER_TEAM;
constexpr bool kPingPong = kTeams > 1;

constexpr int kWarpsPerTile = 4 * kGroupsPerTeam;
constexpr int kConsumerWarps = kTeams * kWarpsPerTile;
using Warps = Roles<kTeams * kGroupsPerTeam, 24>;
constexpr int kThreads = Warps::kThreads, kConsumerRegisters = Warps::kConsumerRegisters;
constexpr int kGroupRows = kTileM / kGroupsPerTeam;
constexpr int kMmaBlocks = kGroupRows / kMmaM;
// How many of those blocks of rows go through the epilogue together. No second team hides FP8's epilogue,
// and unrolled for all blocks it outgrows the instruction cache. A gated one is only half as long.
constexpr bool kIsFp8 = std::is_same_v<Input, float8_e4m3fn>;
constexpr int kOutBlocks = kIsFp8 && !kGated ? 1 : kMmaBlocks;
constexpr int kWarpRows = 16;
// What the sums, addresses and scales leave for FP8's partial sums.
constexpr int kPartialRegisters = kConsumerRegisters - kMmaBlocks * kAccumulators - 40;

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
constexpr int kLastTileBarrier = 1;
constexpr int kFirstTurnBarrier = 2;  // and the next ones: one for each team

static_assert(kGroupRows % kMmaM == 0 && kOutN % 16 == 0 && kStages >= 3);
static_assert(!kTransposedWeight || kOutN % kMmaM == 0);

using Accumulators = float[kOutBlocks][kAccumulators];

}  // namespace fv::tiled
