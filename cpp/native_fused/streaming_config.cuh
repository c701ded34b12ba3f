// The sizes and arguments of one variant of the streaming GEMM, derived from its build's FV_ definitions.
#pragma once

#include <algorithm>

#include "common/elements.cuh"
#include "common/gemm_params.h"
#include "common/launch.cuh"
#include "native_fused/tma.cuh"
#include "native_fused/wgmma.cuh"

namespace fv::streaming {

using T = FV_DTYPE;

constexpr int kTokens = kMmaN;
constexpr int kGroups = FV_WEIGHT_ROWS / kMmaM;           // consumer warpgroups
constexpr bool kTransposedWeight = FV_TRANSPOSED_WEIGHT;  // stored as [K, N]
constexpr bool kGated = FV_GATED;                         // group 0 takes the gate, group 1 the up weight
constexpr int kOutN = kGated ? kMmaM : kGroups * kMmaM;
constexpr int kConsumers = kGroups * 128;
constexpr int kThreads = kConsumers + 32;

constexpr int kWeightBytes = kGroups * kSquareBytes;
constexpr int kStageBytes = kWeightBytes + kTokens * kRowBytes;
constexpr int kBarrierBytes = 1024;
// Partial sums reuse the stages, as [token][weight row]. The padding spreads a warp's writes over all banks.
constexpr int kPartialPitch = kGroups * kMmaM + 4;
constexpr int kPartialBytes = kTokens * kPartialPitch * 4;
constexpr int kConsumerBarrier = 1;

static_assert(!kGated || kGroups == 2);

struct Params {
  GemmParams gemm;
  int32_t splits;
  int32_t stages;
  int32_t prefetch_steps;
  int32_t trigger_lead;  // how many steps before the last one the next launch may start
};

struct Arguments {
  CUtensorMap x_map, weight_map, up_weight_map;
  Params all;
  GemmPointers<T> pointers;
  int token_tiles;
  int epilogue_in_quads;
};

// This block's part of the problem.
struct Work {
  int rank, token, col, first_step, steps;

  static __device__ Work of_this_block(const Arguments& args) {
    const uint32_t splits = args.all.splits;
    const uint32_t tile = blockIdx.x / splits;
    const int rank = blockIdx.x % splits;
    const int all_steps = (args.all.gemm.k + kBlockK - 1) / kBlockK;
    const int first_step = all_steps * rank / splits;
    return {rank, static_cast<int>(tile % args.token_tiles * kTokens),
            static_cast<int>(tile / args.token_tiles * kOutN), first_step,
            static_cast<int>(all_steps * (rank + 1) / splits - first_step)};
  }
};

}  // namespace fv::streaming
