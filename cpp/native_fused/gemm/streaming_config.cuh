// The sizes and arguments of one variant of the streaming GEMM, derived from its build's FV_ definitions.
#pragma once

#include "native_fused/gemm/input_norm.cuh"
#include "native_fused/gemm/variant.cuh"

namespace fv::streaming {

constexpr int kTokens = kMmaN;
// Of 64 weight rows, each for a warpgroup. When gated, group 0 is the gate weight and group 1 the up weight.
constexpr int kGroups = FV_WEIGHT_ROWS / kMmaM;
constexpr int kOutN = kGated ? kMmaM : kGroups * kMmaM;
#if FV_SCALED || defined(FV_DECODER)
constexpr int kConsumers = 256;  // they widen the weights, which is most of the work
// Teams of consumer warps take the steps in turn. In the smallest tile, that gives a warp enough to do for
// each wait on a stage. A stage is always the same team's.
constexpr int kTeams = kGroups == 1 && kTokens == 16 ? 2 : 1;
#else
constexpr int kConsumers = kGroups * 128;
constexpr int kTeams = 1;
#endif

constexpr int kWeightBytes = kGroups * kSquareBytes;
// Beside FP8 weights, a step of a 16-bit x takes two boxes.
constexpr int kXBoxes = sizeof(XInput) / sizeof(Input);
constexpr int kXBoxBytes = kTokens * kRowBytes;
constexpr int kStageBytes = kWeightBytes + kXBoxes * kXBoxBytes;
// Partial sums reuse the stages, as [token][weight row]. The padding spreads a warp's writes over all banks.
constexpr int kPartialPitch = kGroups * kMmaM + 4;
constexpr int kPartialBytes = kTokens * kPartialPitch * 4;
constexpr int kConsumerBarrier = 1;
// A norm's warps meet each other at the first, and the consumers at the second.
constexpr int kNormBarrier = 2, kSquaresBarrier = 3;

static_assert(!kGated || kGroups == 2);

#if FV_NORMS_X
using Norm = StageNorm<XInput, FV_X_NORM_DTYPE, kTokens, kXBoxes>;
constexpr int kFillers = 2;  // of a stage: the producer, and one of the norm's warps

// What a kernel's parameters hold besides its job's.
struct Settings {
  int64_t splits;
  InputNorm norm;
  int32_t prefetch_percent;  // of the usual depth
  // To load the first weights while the previous kernel runs, which must then not be the one to write them.
  int32_t loads_early;
};
#else
using Norm = NoNorm;
constexpr int kFillers = 1;

struct Settings {
  int64_t splits;
};
#endif

constexpr int kThreads = kConsumers + 32 + Norm::kThreads;
constexpr int kBytesPerStep = kStageBytes + Norm::kStepBytes;

// A Job is as in tiled_kernel.cuh.
template <class Job>
struct Arguments {
  RowBoxes x;
  Job job;
  int splits;  // how many blocks share the K of one tile
  int token_tiles, stages, prefetch_steps;
  int trigger_lead;  // how many steps before the last one the next launch may start
#if FV_NORMS_X
  InputNorm norm;
  int early_steps;
#endif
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

// The norm's barriers follow the ring's, its squares precede the stages, and its weight follows them.
template <class Job>
__device__ __forceinline__ Norm norm_of(const Arguments<Job>& args, const SplitTile& tile, const Ring& ring) {
#if FV_NORMS_X
  const GemmParams& gemm = args.job.gemm();
  return {args.norm,
          gemm.k,
          min(kTokens, gemm.m - tile.token),
          ring.empty[ring.stages],
          ring.first_stage + ring.stages * kStageBytes,
          static_cast<float*>(__cvta_shared_to_generic(ring.first_stage - Norm::kSquaresBytes))};
#else
  return {};
#endif
}

}  // namespace fv::streaming
