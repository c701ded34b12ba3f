// The sizes and arguments of one variant of the streaming GEMM, derived from its build's FV_ definitions.
#pragma once

#include "native_fused/gemm/variant.cuh"

namespace fv::streaming {

constexpr int kTokens = kMmaN;
// The consumer warpgroups. When gated, group 0 takes the gate weight and group 1 the up weight.
constexpr int kGroups = FV_WEIGHT_ROWS / kMmaM;
constexpr int kOutN = kGated ? kMmaM : kGroups * kMmaM;
constexpr int kConsumers = kGroups * 128;
constexpr int kThreads = kConsumers + 32;

constexpr int kWeightBytes = kGroups * kSquareBytes;
constexpr int kStageBytes = kWeightBytes + kTokens * kRowBytes;
// Partial sums reuse the stages, as [token][weight row]. The padding spreads a warp's writes over all banks.
constexpr int kPartialPitch = kGroups * kMmaM + 4;
constexpr int kPartialBytes = kTokens * kPartialPitch * 4;
constexpr int kConsumerBarrier = 1;

static_assert(!kGated || kGroups == 2);

struct Params : GemmParams {
  int64_t splits;  // how many blocks share the K of one tile
};

struct Arguments {
  RowBoxes x;
  CUtensorMap weight_map, up_weight_map;
  GemmParams gemm;
  int splits, token_tiles, stages, prefetch_steps;
  int trigger_lead;  // how many steps before the last one the next launch may start
  int is_in_quads;   // whether the output and the epilogue's operands move as vectors of four neighbours
};

// The scheduler: a block takes one span of K for one tile, and the blocks of a cluster share the tile.
struct SplitTile {
  int rank, token, col, first_step, steps;

  template <class Element>
  static __device__ SplitTile of_this_block(const Arguments& args) {
    const uint32_t splits = args.splits;
    const uint32_t tile = blockIdx.x / splits;
    const int rank = blockIdx.x % splits;
    const int all_steps = steps_along<Element>(args.gemm.k);
    const int first_step = all_steps * rank / splits;
    return {rank, static_cast<int>(tile % args.token_tiles * kTokens),
            static_cast<int>(tile / args.token_tiles * kOutN), first_step,
            static_cast<int>(all_steps * (rank + 1) / splits - first_step)};
  }
};

}  // namespace fv::streaming
