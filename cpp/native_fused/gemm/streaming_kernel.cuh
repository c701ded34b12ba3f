// The fused GEMM for few rows, whose time is the time to read the weights.
//
// The operands are swapped, so that weights fill the tensor core's fixed 64 rows and tokens its narrow side.
// The blocks of a cluster split K, and add their fp32 partial sums through distributed shared memory, in
// rank order. Shortly before its last load a block lets the next launch start, and that one prefetches its
// own weights into L2: DRAM stays busy from one call to the next.
#pragma once

#include "native_fused/gemm/streaming_output.cuh"
#if FV_SCALED
#include "native_fused/gemm/streaming_widened.cuh"
#endif

namespace fv::streaming {

// About what DRAM delivers between two launches. More would evict weights before they are used.
constexpr int kPrefetchBytes = (sizeof(Input) == 1 ? 3 : 6) << 20;
constexpr int kMostPrefetchSteps = 16;

template <class Element, class Job>
__device__ __forceinline__ void produce(const Arguments<Job>& args, const SplitTile& tile, const Ring& ring) {
  const TileWeights weights = args.job.weights_at(tile.col);
  const auto depth = [&](int step) { return (tile.first_step + step) * kStepDepth<Element>; };
  const auto for_weight_boxes = [&](int step, auto&& box) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const CUtensorMap& map = weights.maps[kGated && group == 1];
      const int n = weights.col + group * kMmaM % kOutN, k = depth(step);
      box(map, kTransposedWeight ? k : n, kTransposedWeight ? n : k, group * kSquareBytes);
    }
  };
  // The previous kernel may still be writing the weights: they can be prefetched, but not yet loaded.
  const auto prefetch = [](const CUtensorMap& map, int row, int col, int) { tma_prefetch(map, row, col); };
  const int first_prefetch = tile.token / kTokens;
  for (int step = first_prefetch; step < min(args.prefetch_steps, tile.steps); step += args.token_tiles) {
    for_weight_boxes(step, prefetch);
  }
  // All column tiles read the same x, so each prefetches a share.
  const CUtensorMap& x_map = args.x.map_at(tile.token);
  const int column_tiles = (args.job.columns() + kOutN - 1) / kOutN;
  for (int step = tile.col / kOutN; step < min(tile.steps, kMostPrefetchSteps); step += column_tiles) {
#pragma unroll
    for (int box = 0; box < kXBoxes; ++box)
      tma_prefetch(x_map, tile.token, depth(step) + box * kStepDepth<XInput>);
  }
  wait_for_previous_kernel();

  const Eviction eviction = args.token_tiles == 1 ? Eviction::kFirst : Eviction::kNormal;
  const int trigger_step = max(0, tile.steps - args.trigger_lead);
  const int bytes = kWeightBytes + min(kTokens, args.job.gemm().m - tile.token) * kXBoxes * kRowBytes;
  RingPosition position;
  for (int step = 0; step < tile.steps; ++step, position.advance(ring.stages)) {
    const uint32_t stage = ring.address(position);
    const Mbarrier full = ring.full[position.stage];
    ring.wait_until_empty(position);
    if (step == trigger_step) let_next_kernel_start();
    full.arrive_expecting(bytes);
    for_weight_boxes(step, [&](const CUtensorMap& map, int row, int col, int offset) {
      tma_load(stage + offset, map, row, col, full, eviction);
    });
#pragma unroll
    for (int box = 0; box < kXBoxes; ++box) {
      tma_load(stage + kWeightBytes + box * kXBoxBytes, x_map, tile.token,
               depth(step) + box * kStepDepth<XInput>, full);
    }
  }
}

#if FV_SCALED
using Products = WidenedProducts;
#else
// Each warpgroup multiplies its 64 weight rows, straight from the stages.
class Products {
 public:
  __device__ Products(const GemmParams&, const SplitTile& tile, int warp) : tile_(tile), warp_(warp) {}

  __device__ void prefetch() const {}

  __device__ __forceinline__ void multiply(const Ring& ring, float* partials) const {
    float sums[1][kAccumulators] = {};
    pin_accumulators(sums[0]);
    RingPosition position;
    const auto release = [&](int stage) {
      if (lane_index() == 0) ring.empty[stage].arrive();
    };
    start_products<Input>(sums, ring, position, tile_.steps,
                          StageTile<kTransposedWeight>{warp_ / 4 * kSquareBytes},
                          StageTile<false>{kWeightBytes}, release, [](int) {});
    finish_products(sums);

    sync_threads(kConsumerBarrier, kConsumers);  // no warp still reads the stages
    float* mine = partials + lane_index() % 4 * 2 * kPartialPitch + warp_ * 16 + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i)
      mine[(i / 4 * 8 + i % 2) * kPartialPitch + i % 4 / 2 * 8] = sums[0][i];
  }

 private:
  const SplitTile& tile_;
  const int warp_;
};
#endif

template <class Output>
__device__ __forceinline__ void consume(Output& output, const GemmParams& gemm, const SplitTile& tile,
                                        const Ring& ring, float* partials, int warp) {
  const Products products(gemm, tile, warp);
  output.prefetch();
  products.prefetch();
  wait_for_previous_kernel();
  output.load_operands();
  products.multiply(ring, partials);
  if (tile.splits > 1) {
    cluster_arrive();
    cluster_wait();
  } else {
    sync_threads(kConsumerBarrier, kConsumers);
  }
  output.write(partials);
}

template <class Element, class Job>
__global__ void __launch_bounds__(kThreads, 2) streaming_gemm(const __grid_constant__ Arguments<Job> args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Mbarrier barriers = {shared_address(shared)};
  const int stages = args.stages;
  const Ring ring = {shared_address(shared + kBarrierBytes), kStageBytes, stages, barriers, barriers[stages]};
  const SplitTile tile = SplitTile::of_this_block<Element>(args);
  const int warp = warp_index();
  if (elect_one()) {
    if (warp < 2) {
      for (int i = 0; i < stages; ++i)
        barriers[warp * stages + i].init(warp == 0 ? 1 : kConsumers / 32 / kTeams);
      Mbarrier::publish_inits();
    } else if (warp == 2) {
      args.x.prefetch_maps();
      prefetch_tensor_map(*args.job.weights_at(tile.col).maps);
    }
  }
  __syncthreads();

  float* partials = reinterpret_cast<float*>(shared + kBarrierBytes);
  if (warp == kConsumers / 32) {
    if (elect_one()) produce<Element>(args, tile, ring);
    __syncwarp();
    if (args.splits > 1) {
      cluster_arrive_relaxed();
      cluster_wait();
    }
  } else {
    args.job.with_output(tile,
                         [&](auto output) { consume(output, args.job.gemm(), tile, ring, partials, warp); });
  }
  // A block must outlive its neighbours' reads of its partial sums.
  if (args.splits > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
}

constexpr int kLongSteps = 48;

template <class Job, class JobParams>
void launch_job(const JobParams& params, int splits, cudaStream_t stream) {
  Arguments<Job> args = {};
  args.job.plan(params);
  args.job.map_weights(kMmaM, kStepDepth<Input>, true);
  const GemmParams& gemm = args.job.gemm();
  args.x.describe(gemm.x.as<XInput>(), gemm.m, gemm.k, gemm.x.row_stride, kTokens, true);
  args.splits = splits;
  args.token_tiles = ceil_div(gemm.m, kTokens);
  const dim3 grid = grid_of(ceil_div(args.job.columns(), kOutN) * args.token_tiles * args.splits);
  const int blocks = grid.x;

  // A block that takes all of K, or a long part of it, does best with a whole SM's memory for loads in
  // flight, unless that would leave room for only some blocks of the next launch.
  const int steps = ceil_div(steps_along<Input>(gemm.k), args.splits), sms = gemm.sm_count;
  const bool crowds_next = blocks > sms / 2 && blocks <= sms;
  const bool has_sm_alone = args.splits == 1 ? !crowds_next : steps >= kLongSteps && blocks <= sms;
  // In FP8, one wave of two blocks to an SM is faster than two waves.
  const bool pairs_up = sizeof(Input) == 1 && args.splits == 1 && blocks > sms && blocks <= 2 * sms;
  const int ring_bytes = (pairs_up ? 72 : has_sm_alone ? 160 : 112) * 1024;
  args.stages = lesser(steps, ring_bytes / kStageBytes / kTeams * kTeams);
  const int resident = lesser(blocks, sms * (has_sm_alone ? 1 : 2));
  args.prefetch_steps = min(kMostPrefetchSteps, max(2, kPrefetchBytes / (resident * kWeightBytes)));
  args.trigger_lead = args.splits == 1 ? 12 : 4;

  constexpr auto kKernel = streaming_gemm<Input, Job>;
  allow_shared_bytes<kKernel>(kMaxSharedBytes);
  const int shared_bytes = kBarrierBytes + max(args.stages * kStageBytes, kPartialBytes);
  DependentLaunch(grid, kThreads, args.splits, shared_bytes, stream)(kKernel, args);
}

}  // namespace fv::streaming
