// The fused GEMM for few rows, whose time is the time to read the weights.
//
// The operands are swapped, so that weights fill the tensor core's fixed 64 rows and tokens its narrow side.
// The blocks of a cluster split K, and add their fp32 partial sums through distributed shared memory, in
// rank order. Shortly before its last load a block lets the next launch start, and that one prefetches its
// own weights into L2: DRAM stays busy from one call to the next.
//
// With FV_NORMS_X, x goes through an RMSNorm on its way: see input_norm.cuh.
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
__device__ __forceinline__ void produce(const Arguments<Job>& args, const SplitTile& tile, const Ring& ring,
                                        const Norm& norm) {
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
#if FV_NORMS_X
  const Eviction eviction = args.token_tiles == 1 ? Eviction::kFirst : Eviction::kNormal;
  const int early_steps = min(args.early_steps, tile.steps);
  const auto load_weights = [&](int step, RingPosition at) {
    ring.full[at.stage].arrive_expecting(kWeightBytes);
    for_weight_boxes(step, [&](const CUtensorMap& map, int row, int col, int offset) {
      tma_load(ring.address(at) + offset, map, row, col, ring.full[at.stage], eviction);
    });
  };
#pragma unroll 1
  for (int step = 0; step < early_steps; ++step) load_weights(step, {step});
#else
  constexpr int early_steps = 0;
#endif
  // The previous kernel may still be writing the weights: they can be prefetched, but not yet loaded.
  const auto prefetch = [](const CUtensorMap& map, int row, int col, int) { tma_prefetch(map, row, col); };
  const int first_prefetch = early_steps + tile.token / kTokens;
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

#if FV_NORMS_X
  RingPosition position;
#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step, position.advance(ring.stages)) {
    ring.wait_until_empty(position);
    if (step == max(0, tile.steps - args.trigger_lead)) let_next_kernel_start();
    // x goes first, and on a barrier of its own, so that it is normalised while the weights come.
    const Mbarrier landed = norm.request(position.stage, depth(step));
#pragma unroll
    for (int box = 0; box < kXBoxes; ++box) {
      tma_load(ring.address(position) + kWeightBytes + box * kXBoxBytes, x_map, tile.token,
               depth(step) + box * kStepDepth<XInput>, landed);
    }
    if (step >= early_steps) load_weights(step, position);
  }
#else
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
#endif
}

#if FV_NORMS_X
__device__ __forceinline__ void normalise(const Norm& norm, const SplitTile& tile, const Ring& ring,
                                          int warp) {
  const int first_col = tile.first_step * kStepDepth<Input>;
  if (tile.col == 0) norm.prefetch(warp, first_col, tile.steps);
  if constexpr (Norm::kMeasuresFirst) sync_threads(kSquaresBarrier, kConsumers + Norm::kThreads);
  norm.apply(ring, kWeightBytes, first_col, tile.steps, warp, kNormBarrier);
  if (Norm::kScalesSums && tile.splits == 1) sync_threads(kSquaresBarrier, kConsumers + Norm::kThreads);
}
#endif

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
                                        const Ring& ring, const Norm& norm, float* partials, int warp) {
  const Products products(gemm, tile, warp);
  output.prefetch();
  products.prefetch();
  wait_for_previous_kernel();
  output.load_operands();
#if FV_NORMS_X
  if constexpr (Norm::kMeasuresFirst) {
    norm.measure(gemm.x.at<XInput>(tile.token, 0), gemm.x.row_stride, warp, kConsumers / 32);
    sync_threads(kSquaresBarrier, kConsumers + Norm::kThreads);
  }
#endif
  products.multiply(ring, partials);
  if (tile.splits > 1) {
    cluster_arrive();
    cluster_wait();
  } else if constexpr (Norm::kScalesSums) {
    sync_threads(kSquaresBarrier, kConsumers + Norm::kThreads);
  } else {
    sync_threads(kConsumerBarrier, kConsumers);
  }
  output.write(partials, norm);
}

// With a norm's warps, two blocks to an SM leave each thread 80 registers. Widening mostly needs 96.
#if FV_NORMS_X && FV_SCALED && !(FV_GATED && FV_MMA_N == 16)
#define FV_STREAMING_BOUNDS __maxnreg__(96)
#else
#define FV_STREAMING_BOUNDS __launch_bounds__(kThreads, 2)
#endif

template <class Element, class Job>
__global__ void FV_STREAMING_BOUNDS streaming_gemm(const __grid_constant__ Arguments<Job> args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Mbarrier barriers = {shared_address(shared)};
  const int stages = args.stages;
  const Ring ring = {shared_address(shared + kBarrierBytes), kStageBytes, stages, barriers, barriers[stages]};
  const SplitTile tile = SplitTile::of_this_block<Element>(args);
  const Norm norm = norm_of(args, tile, ring);
  const int warp = warp_index();
  if (elect_one()) {
    if (warp < 2) {
      for (int i = 0; i < stages; ++i)
        barriers[warp * stages + i].init(warp == 0 ? kFillers : kConsumers / 32 / kTeams);
      Mbarrier::publish_inits();
    } else if (warp == 2) {
      args.x.prefetch_maps();
      prefetch_tensor_map(*args.job.weights_at(tile.col).maps);
#if FV_NORMS_X
    } else if (warp == 3) {
      for (int i = 0; i < stages; ++i) norm.landed[i].init(1);
      Mbarrier::publish_inits();
#endif
    }
  }
  __syncthreads();

  float* partials = reinterpret_cast<float*>(shared + kBarrierBytes);
#if FV_NORMS_X
  if (warp >= kConsumers / 32) {
    if (warp > kConsumers / 32) {
      normalise(norm, tile, ring, warp - kConsumers / 32 - 1);
    } else if (elect_one()) {
      produce<Element>(args, tile, ring, norm);
    }
    __syncwarp();
    if (args.splits > 1) {
      cluster_arrive();
      cluster_wait();
    }
  } else {
#else
  if (warp == kConsumers / 32) {
    if (elect_one()) produce<Element>(args, tile, ring, norm);
    __syncwarp();
    if (args.splits > 1) {
      cluster_arrive_relaxed();
      cluster_wait();
    }
  } else {
#endif
    args.job.with_output(
        tile, [&](auto output) { consume(output, args.job.gemm(), tile, ring, norm, partials, warp); });
  }
  // A block must outlive its neighbours' reads of its partial sums.
  if (args.splits > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
}

constexpr int kLongSteps = 48;

template <class Job, class JobParams>
void launch_job(const JobParams& params, const Settings& settings, cudaStream_t stream) {
  Arguments<Job> args = {};
  args.job.plan(params);
  args.job.map_weights(kMmaM, kStepDepth<Input>, true);
  const GemmParams& gemm = args.job.gemm();
  args.x.describe(gemm.x.as<XInput>(), gemm.m, gemm.k, gemm.x.row_stride, kTokens, true);
  args.splits = settings.splits;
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
  args.stages = lesser(steps, ring_bytes / kBytesPerStep / kTeams * kTeams);
  const int resident = lesser(blocks, sms * (has_sm_alone ? 1 : 2));
  args.prefetch_steps = min(kMostPrefetchSteps, max(2, kPrefetchBytes / (resident * kWeightBytes)));
  args.trigger_lead = args.splits == 1 ? 12 : 4;
#if FV_NORMS_X
  static_assert(160 * 1024 / kBytesPerStep * 3 * 8 + Norm::kSquaresBytes <= kBarrierBytes);
  args.norm = settings.norm;
  args.early_steps = settings.loads_early ? args.stages : 0;
  args.prefetch_steps = args.prefetch_steps * settings.prefetch_percent / 100;
#endif

  constexpr auto kKernel = streaming_gemm<Input, Job>;
  allow_shared_bytes<kKernel>(kMaxSharedBytes);
  const int shared_bytes = kBarrierBytes + max(args.stages * kBytesPerStep, kPartialBytes);
  DependentLaunch(grid, kThreads, args.splits, shared_bytes, stream)(kKernel, args);
}

}  // namespace fv::streaming
