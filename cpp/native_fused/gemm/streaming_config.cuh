// The sizes and arguments of one variant of the streaming GEMM, derived from its build's FV_ definitions.
#pragma once

#include "native_fused/gemm/variant.cuh"

namespace fv::streaming {

constexpr int kTokens = kMmaN;
// Of 64 weight rows, each for a warpgroup. When gated, group 0 is the gate weight and group 1 the up weight.
constexpr int kGroups = FV_WEIGHT_ROWS / kMmaM;
constexpr int kOutN = kGated ? kMmaM : kGroups * kMmaM;
#if FV_SCALED
constexpr int kConsumers = 256;  // see streaming_widened.cuh
// Teams of consumer warps take the steps in turn. In the smallest tile, that gives a warp enough to do for
// each wait on a stage. A stage is always the same team's.
constexpr int kTeams = kGroups == 1 && kTokens == 16 ? 2 : 1;
#else
constexpr int kConsumers = kGroups * 128;
constexpr int kTeams = 1;
#endif
constexpr int kThreads = kConsumers + 32;

constexpr int kWeightBytes = kGroups * kSquareBytes;
// Beside FP8 weights, a step of a 16-bit x takes two boxes.
constexpr int kXBoxes = sizeof(XInput) / sizeof(Input);
constexpr int kXBoxBytes = kTokens * kRowBytes;
constexpr int kStageBytes = kWeightBytes + kXBoxes * kXBoxBytes;
// Partial sums reuse the stages, as [token][weight row]. The padding spreads a warp's writes over all banks.
constexpr int kPartialPitch = kGroups * kMmaM + 4;
constexpr int kPartialBytes = kTokens * kPartialPitch * 4;
constexpr int kConsumerBarrier = 1;

static_assert(!kGated || kGroups == 2);

// A Job is as in tiled_kernel.cuh.
template <class Job>
struct Arguments {
  RowBoxes x;
  Job job;
  int splits;  // how many blocks share the K of one tile
  int token_tiles, stages, prefetch_steps;
  int trigger_lead;  // how many steps before the last one the next launch may start
};

// The scheduler: a block takes one span of K for one tile, and the blocks of a cluster share the tile.
struct SplitTile {
  int splits, rank, token, col, first_step, steps;

  template <class Element, class Job>
  static __device__ SplitTile of_this_block(const Arguments<Job>& args) {
    const uint32_t splits = args.splits;
    const uint32_t tile = blockIdx.x / splits;
    const int rank = blockIdx.x % splits;
    const int all_steps = steps_along<Element>(args.job.gemm().k);
    const int first_step = all_steps * rank / splits;
    return {args.splits,
            rank,
            static_cast<int>(tile % args.token_tiles * kTokens),
            static_cast<int>(tile / args.token_tiles * kOutN),
            first_step,
            static_cast<int>(all_steps * (rank + 1) / splits - first_step)};
  }
};

}  // namespace fv::streaming
