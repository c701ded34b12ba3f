// The fused GEMM for few rows, whose time is the time to read the weights.
//
// The operands are swapped, so that weights fill the tensor core's fixed 64 rows and tokens its narrow side.
// The blocks of a cluster split K, and add their fp32 partial sums through distributed shared memory, in
// rank order. Shortly before its last load a block lets the next launch start, and that one prefetches its
// own weights into L2: DRAM stays busy from one call to the next.

#include "native_fused/gemm/streaming_output.cuh"

namespace fv::streaming {

// About what DRAM delivers between two launches. More would evict weights before they are used.
constexpr int kPrefetchBytes = 6 << 20;
constexpr int kMostPrefetchSteps = 16;

template <class Element>
__device__ __forceinline__ void produce(const Arguments& args, const SplitTile& tile, const Ring& ring) {
  const auto depth = [&](int step) { return (tile.first_step + step) * kStepDepth<Element>; };
  const auto for_weight_boxes = [&](int step, auto&& box) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const CUtensorMap& map = kGated && group == 1 ? args.up_weight_map : args.weight_map;
      const int n = tile.col + group * kMmaM % kOutN, k = depth(step);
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
  const int column_tiles = (args.gemm.n + kOutN - 1) / kOutN;
  for (int step = tile.col / kOutN; step < min(tile.steps, kMostPrefetchSteps); step += column_tiles) {
    tma_prefetch(x_map, tile.token, depth(step));
  }
  wait_for_previous_kernel();

  const Eviction eviction = args.token_tiles == 1 ? Eviction::kFirst : Eviction::kNormal;
  const int trigger_step = max(0, tile.steps - args.trigger_lead);
  const int bytes = kWeightBytes + min(kTokens, args.gemm.m - tile.token) * kRowBytes;
  RingPosition position;
  for (int step = 0; step < tile.steps; ++step, position.advance(ring.stages)) {
    const uint32_t stage = ring.address(position);
    const Mbarrier full = ring.full[position.stage];
    ring.empty[position.stage].wait(position.parity ^ 1);
    if (step == trigger_step) let_next_kernel_start();
    full.arrive_expecting(bytes);
    for_weight_boxes(step, [&](const CUtensorMap& map, int row, int col, int offset) {
      tma_load(stage + offset, map, row, col, full, eviction);
    });
    tma_load(stage + kWeightBytes, x_map, tile.token, depth(step), full);
  }
}

template <class Element>
__device__ __forceinline__ void multiply(const SplitTile& tile, const Ring& ring, float* partials, int warp) {
  float sums[1][kAccumulators] = {};
  pin_accumulators(sums[0]);
  RingPosition position;
  const auto release = [&](int stage) {
    if (lane_index() == 0) ring.empty[stage].arrive();
  };
  start_products<Element>(sums, ring, position, tile.steps,
                          StageTile<kTransposedWeight>{warp / 4 * kSquareBytes},
                          StageTile<false>{kWeightBytes}, release, [](int) {});
  finish_products(sums);

  sync_threads(kConsumerBarrier, kConsumers);  // no warp still reads the stages
  float* mine = partials + lane_index() % 4 * 2 * kPartialPitch + warp * 16 + lane_index() / 4;
#pragma unroll
  for (int i = 0; i < kAccumulators; ++i)
    mine[(i / 4 * 8 + i % 2) * kPartialPitch + i % 4 / 2 * 8] = sums[0][i];
}

template <class Element, class Out>
__device__ __forceinline__ void consume(const Arguments& args, const SplitTile& tile, const Ring& ring,
                                        float* partials, int warp) {
  Output<Out> output(args, tile);
  output.prefetch();
  wait_for_previous_kernel();
  output.load_operands();
  multiply<Element>(tile, ring, partials, warp);
  if (args.splits > 1) {
    cluster_arrive();
    cluster_wait();
  } else {
    sync_threads(kConsumerBarrier, kConsumers);
  }
  output.write(partials);
}

template <class Element>
__global__ void __launch_bounds__(kThreads, 2) streaming_gemm(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Mbarrier barriers = {shared_address(shared)};
  const int stages = args.stages;
  const Ring ring = {shared_address(shared + kBarrierBytes), kStageBytes, stages, barriers, barriers[stages]};
  const SplitTile tile = SplitTile::of_this_block<Element>(args);
  const int warp = warp_index();
  if (elect_one()) {
    if (warp < 2) {
      for (int i = 0; i < stages; ++i) barriers[warp * stages + i].init(warp == 0 ? 1 : kConsumers / 32);
      Mbarrier::publish_inits();
    } else if (warp == 2) {
      args.x.prefetch_maps();
      prefetch_tensor_map(args.weight_map);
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
  } else if (!kGated && args.gemm.fp32_out) {
    consume<Element, float>(args, tile, ring, partials, warp);
  } else {
    consume<Element, T>(args, tile, ring, partials, warp);
  }
  // A block must outlive its neighbours' reads of its partial sums.
  if (args.splits > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
}

void launch(const Params& params, void*, cudaStream_t stream) {
  Arguments args = {};
  const GemmParams& gemm = args.gemm = params;
  args.x.describe(gemm.x.as<Input>(), gemm.m, gemm.k, gemm.x.row_stride, kTokens, true);
  args.weight_map = make_weight_map(gemm, gemm.weight, kMmaM, kStepDepth<Input>, true);
  if (kGated) args.up_weight_map = make_weight_map(gemm, gemm.up_weight, kMmaM, kStepDepth<Input>, true);
  args.is_in_quads = gemm.fp32_out ? Output<float>::is_in_quads(gemm) : Output<T>::is_in_quads(gemm);
  args.splits = params.splits;
  args.token_tiles = ceil_div(gemm.m, kTokens);
  const dim3 grid = grid_of(ceil_div(gemm.n, kOutN) * args.token_tiles * args.splits);
  const int blocks = grid.x;

  // A block that takes all of K does best with a whole SM's memory for loads in flight, unless that would
  // leave room for only some blocks of the next launch.
  const bool crowds_next = blocks > gemm.sm_count / 2 && blocks <= gemm.sm_count;
  const bool has_sm_alone = args.splits == 1 && !crowds_next;
  const int ring_bytes = (has_sm_alone ? 160 : 112) * 1024;
  args.stages = lesser(ceil_div(steps_along<Input>(gemm.k), args.splits), ring_bytes / kStageBytes);
  const int resident = lesser(blocks, gemm.sm_count * (has_sm_alone ? 1 : 2));
  args.prefetch_steps = min(kMostPrefetchSteps, max(2, kPrefetchBytes / (resident * kWeightBytes)));
  args.trigger_lead = args.splits == 1 ? 12 : 4;

  constexpr auto kKernel = streaming_gemm<Input>;
  allow_shared_bytes<kKernel>(kMaxSharedBytes);
  const int shared_bytes = kBarrierBytes + max(args.stages * kStageBytes, kPartialBytes);
  DependentLaunch(grid, kThreads, args.splits, shared_bytes, stream)(kKernel, args);
}

}  // namespace fv::streaming

FV_DEFINE_LIBRARY(fv::streaming::Params, fv::streaming::launch)
