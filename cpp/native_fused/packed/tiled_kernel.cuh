// The GEMM on 4-bit weights for many tiles. It is persistent, and each of two warpgroups has a panel.
//
// A tile is twice as wide as it is high, since codes cost L2 little. So it needs no cluster to share its x.
// Its Job brings two more functions than the streaming kernel's, for the panel at a corner:
//   job.move(staging, corner) is for a thread that has nothing else to do, and starts with the panel.
//   job.write(sums, staging, corner) is for the panel's warpgroup.
#pragma once

#include "native_fused/gemm/band_scheduler.cuh"
#include "native_fused/packed/loaders.cuh"
#include "native_fused/packed/products.cuh"
#include "native_fused/packed/staging.cuh"

namespace fv::packed {

using Warps = Roles<2, 24>;
constexpr int kWeightStages = 2;
constexpr int kFixedBytes = kBarrierBytes + kWeightStages * kWeightBytes + kPanels * kStagingBytes;
constexpr int kXStages = (kMaxSharedBytes - kFixedBytes) / kXBytes;
constexpr int kSharedBytes = kFixedBytes + kXStages * kXBytes;

static_assert(kPanels == 2 && kXStages >= 3);

template <class Job>
struct Arguments {
  Operands<Job> operands;
  BandScheduler scheduler;

  template <class Body>
  __device__ __forceinline__ void for_own_tiles(Body&& body) const {
#pragma unroll 1
    for (int tile = blockIdx.x; tile < scheduler.count(); tile += scheduler.clusters)
      body(scheduler.corner(tile));
  }

  __device__ Span all_of_k() const { return {0, steps_of(operands.gemm().k)}; }
};

template <class Job>
__device__ __forceinline__ void load_weights(const Arguments<Job>& args, const Ring& ring) {
  WeightLoader<Job> loader = {args.operands, ring};
  const int step = args.scheduler.of_weights(blockIdx.x).place;
  if (step < min(kWeightStages, args.all_of_k().steps))
    loader.prefetch(args.scheduler.corner(blockIdx.x).col, step);
  wait_for_previous_kernel();
  args.for_own_tiles([&](Corner at) { loader.load(at.col, args.all_of_k(), Eviction::kNormal); });
}

template <class Job>
__device__ __forceinline__ void load_x(const Arguments<Job>& args, const Ring& ring) {
  XLoader<Job> loader = {args.operands, ring};
  wait_for_previous_kernel();
  args.for_own_tiles([&](Corner at) { loader.load(at.col, at.row, args.all_of_k()); });
  let_next_kernel_start();
}

template <class Job>
__device__ __forceinline__ void move_results(const Arguments<Job>& args, Staging staging) {
  wait_for_previous_kernel();
  args.for_own_tiles([&](Corner at) {
    args.operands.job.move(staging, staging.panel_of(at));
    staging.parity ^= 1;
  });
}

template <class Job>
__device__ __forceinline__ void consume(const Arguments<Job>& args, const Rings& rings, Staging staging,
                                        int warp) {
  Positions positions;
  wait_for_previous_kernel();
  args.for_own_tiles([&](Corner at) {
    Accumulators sums = {};
    Products(args.operands, at.col, args.all_of_k(), warp).add_to(sums, rings, positions);
    args.operands.job.write(sums, staging, staging.panel_of(at));
    staging.parity ^= 1;
  });
}

template <class Job>
__global__ void __launch_bounds__(Warps::kThreads, 1)
    packed_tiled_gemm(const __grid_constant__ Arguments<Job> args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Rings rings = Rings::at(shared_address(shared), kWeightStages, kXStages);
  const auto staging_of = [&](int panel) -> Staging {
    const Mbarrier barriers = rings.x.empty[kXStages + 2 * panel];
    return {shared_address(shared) + kSharedBytes - (panel + 1) * kStagingBytes, panel, barriers[0],
            barriers[1]};
  };
  const int warp = warp_index();
  if (warp == 3 && elect_one()) {
    for (int panel = 0; panel < kPanels; ++panel)
      staging_of(panel).ready.init(1), staging_of(panel).written.init(4);
    Mbarrier::publish_inits();
  }
  rings.set_up(args.operands, warp);

  if (warp < Warps::kProducerWarps) {
    Warps::become_producer();
    if (!elect_one()) return;
    if (warp == 0) load_weights(args, rings.weights);
    if (warp == 1) load_x(args, rings.x);
    if (warp > 1) move_results(args, staging_of(warp - 2));
  } else {
    Warps::become_consumer();
    consume(args, rings, staging_of(warp / 4 - 1), warp - Warps::kProducerWarps);
  }
}

template <class Job, class JobParams>
void launch_job(const JobParams& params, int, cudaStream_t stream) {
  Arguments<Job> args = {};
  args.operands.describe(params, false);
  const Job& job = args.operands.job;
  args.scheduler =
      BandScheduler::plan(job.gemm().m, job.columns(), kTileTokens, kPanels * kOutN, job.gemm().sm_count);
  constexpr auto kKernel = packed_tiled_gemm<Job>;
  allow_shared_bytes<kKernel>(kSharedBytes);
  DependentLaunch(args.scheduler.clusters, Warps::kThreads, 1, kSharedBytes, stream)(kKernel, args);
}

}  // namespace fv::packed
