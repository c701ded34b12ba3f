// The GEMM on 4-bit weights for few tiles. As in gemm/streaming_kernel.cuh, a cluster splits the K of one
// panel, and the next launch prefetches its weights while this one ends.
#pragma once

#include "native_fused/gemm/streaming_output.cuh"
#include "native_fused/packed/loaders.cuh"
#if FV_MMA_N == 16
#include "native_fused/packed/few_products.cuh"
#else
#include "native_fused/packed/panel_products.cuh"
#endif

namespace fv::packed {

constexpr int kConsumers = 32 * kConsumerWarps, kThreads = kConsumers + 64;
// Two blocks share an SM, of this launch or the next, if that leaves each enough stages.
constexpr int kHalfOfSm = 112 * 1024, kMostXStages = 4;
constexpr int kBlocksPerSm = kMostXStages * kXBytes + 3 * kWeightBytes <= kHalfOfSm ? 2 : 1;
constexpr int kRingBytes = 2 * kHalfOfSm / kBlocksPerSm;
// About what DRAM delivers between two launches.
constexpr int kPrefetchBytes = 3 << 20;
constexpr int kTriggerLead = 4;

static_assert(kPanels == 1 && kConsumers == streaming::kConsumers);

template <class Job>
struct Arguments {
  Operands<Job> operands;
  uint32_t splits, token_tiles;
  int weight_stages, x_stages, prefetch_steps;

  __device__ streaming::SplitTile tile_of_this_block() const {
    const uint32_t tile = blockIdx.x / splits, rank = blockIdx.x % splits, all = steps_of(operands.gemm().k);
    const int first_step = all * rank / splits;
    return {static_cast<int>(splits),
            static_cast<int>(rank),
            static_cast<int>(tile % token_tiles * kTileTokens),
            static_cast<int>(tile / token_tiles * kOutN),
            first_step,
            static_cast<int>(all * (rank + 1) / splits - first_step)};
  }
};

template <class Job>
__device__ __forceinline__ void load_weights(const Arguments<Job>& args, const streaming::SplitTile& tile,
                                             const Ring& ring) {
  WeightLoader<Job> loader = {args.operands, ring};
  const int end = min(args.prefetch_steps, tile.steps);
#pragma unroll 1
  for (int step = tile.token / kTileTokens; step < end; step += args.token_tiles)
    loader.prefetch(tile.col, tile.first_step + step);
  wait_for_previous_kernel();
  loader.load(tile.col, {tile.first_step, tile.steps},
              args.token_tiles == 1 ? Eviction::kFirst : Eviction::kNormal,
              max(0, tile.steps - kTriggerLead));
}

template <class Job>
__device__ __forceinline__ void load_x(const Arguments<Job>& args, const streaming::SplitTile& tile,
                                       const Ring& ring) {
  XLoader<Job> loader = {args.operands, ring};
  const Span span = {tile.first_step, tile.steps};
  // All panels read the same x, so the first few prefetch a turn each.
  const int turn = tile.col / kOutN;
  if (turn < span.turns(args.operands.gemm().k))
    loader.prefetch(tile.col, tile.token, span.depth() + turn * kTurnDepth);
  wait_for_previous_kernel();
  loader.load(tile.col, tile.token, span);
}

template <class Job>
__device__ __forceinline__ void consume(const Operands<Job>& operands, const streaming::SplitTile& tile,
                                        const Rings& rings, float* partials, int warp) {
  PanelProducts products(operands, tile.col, {tile.first_step, tile.steps}, warp);
  products.prefetch_scales();
  operands.job.with_output(tile, [](auto output) { output.prefetch(); });
  wait_for_previous_kernel();
  products.multiply(rings, operands.gemm().m - tile.token);
  // The main loop leaves no registers for the epilogue's operands, so they come while the blocks meet.
  operands.job.with_output(tile, [&](auto output) {
    output.load_operands();
    products.leave_sums(partials);
    if (tile.splits > 1) {
      cluster_arrive();
      cluster_wait();
    } else {
      sync_threads(streaming::kConsumerBarrier, kConsumers);
    }
    output.write(partials, NoNorm{});
  });
}

template <class Job>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    packed_streaming_gemm(const __grid_constant__ Arguments<Job> args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Rings rings = Rings::at(shared_address(shared), args.weight_stages, args.x_stages);
  const streaming::SplitTile tile = args.tile_of_this_block();
  const int warp = warp_index();
  const auto meet_cluster = [&] {
    if (args.splits == 1) return;
    cluster_arrive_relaxed();
    cluster_wait();
  };
  rings.set_up(args.operands, warp);

  if (warp >= kConsumerWarps) {
    if (elect_one())
      warp == kConsumerWarps ? load_weights(args, tile, rings.weights) : load_x(args, tile, rings.x);
    __syncwarp();
    meet_cluster();
  } else {
    consume(args.operands, tile, rings, reinterpret_cast<float*>(shared + kBarrierBytes), warp);
  }
  meet_cluster();  // a block must outlive its neighbours' reads of its partial sums
}

// How many stages each ring gets. Teams need even counts.
struct Depths {
  int weights, x;
};

// With few tokens, a deep ring holds x's first loads up behind the weights', and pays only on a long K.
inline Depths depths_for(int steps, bool shares_sms) {
  const int x = lesser(kMostXStages, (kRingBytes - 2 * kWeightBytes) / kXBytes);
  if (kTeams == 2) return steps <= 12 || shares_sms ? Depths{4, 4} : Depths{8, 6};
  if (kXBytes <= 8 * 1024 && shares_sms) return {3, 3};
  return {(kRingBytes - x * kXBytes) / kWeightBytes, x};
}

template <class Job, class JobParams>
void launch_job(const JobParams& params, int splits, cudaStream_t stream) {
  Arguments<Job> args = {};
  args.operands.describe(params, true);
  const GemmParams& gemm = args.operands.job.gemm();
  args.splits = splits;
  args.token_tiles = ceil_div(gemm.m, kTileTokens);
  const dim3 grid = grid_of(ceil_div(args.operands.job.columns(), kOutN) * args.token_tiles * splits);

  const int steps = ceil_div(steps_of(gemm.k), splits);
  const Depths depths = depths_for(steps, grid.x > gemm.sm_count);
  args.x_stages = lesser(depths.x, steps * kTurnsPerStep);
  args.weight_stages = lesser(depths.weights, steps);
  // Tiles of the same panel share a prefetch.
  const int panels = ceil_div(lesser(grid.x, gemm.sm_count * kBlocksPerSm), args.token_tiles);
  args.prefetch_steps = max(1, kPrefetchBytes / (panels * kWeightBytes));

  constexpr auto kKernel = packed_streaming_gemm<Job>;
  allow_shared_bytes<kKernel>(kMaxSharedBytes);
  const int ring_bytes = args.weight_stages * kWeightBytes + args.x_stages * kXBytes;
  DependentLaunch(grid, kThreads, splits, kBarrierBytes + max(ring_bytes, streaming::kPartialBytes), stream)(
      kKernel, args);
}

}  // namespace fv::packed
