// The fused GEMM for few rows, whose time is the time to read the weights.
//
// The operands are swapped, so that weights fill the tensor core's fixed 64 rows and tokens its narrow side.
// The blocks of a cluster split K, and add their fp32 partial sums through distributed shared memory, in
// rank order. Shortly before its last load a block lets the next launch start, and that one prefetches its
// own weights into L2: DRAM stays busy from one call to the next.

#include "native_fused/streaming_config.cuh"
#include "native_fused/streaming_epilogue.cuh"

namespace fv::streaming {

struct Pipeline {
  uint32_t stages;
  Mbarrier full, empty;
  int depth;
};

__device__ __forceinline__ void produce(const Arguments& args, const Work& work, const Pipeline& pipeline) {
  const auto for_weight_boxes = [&](int step, auto&& box) {
    const int k = (work.first_step + step) * kBlockK;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const CUtensorMap& map = kGated && group == 1 ? args.up_weight_map : args.weight_map;
      const int n = work.col + group * kMmaM % kOutN;
      box(map, kTransposedWeight ? k : n, kTransposedWeight ? n : k, group * kSquareBytes);
    }
  };
  // The previous kernel may still be writing the weights: they can be prefetched, but not yet loaded.
  const auto prefetch = [](const CUtensorMap& map, int row, int col, int) { tma_prefetch(map, row, col); };
  const int first_prefetch = work.token / kTokens;
  for (int step = first_prefetch; step < min(args.all.prefetch_steps, work.steps); step += args.token_tiles) {
    for_weight_boxes(step, prefetch);
  }
  // All column tiles read the same x, so each prefetches a share.
  for (int step = work.col / kOutN; step < min(work.steps, 16);
       step += (args.all.gemm.n + kOutN - 1) / kOutN) {
    tma_prefetch(args.x_map, work.token, (work.first_step + step) * kBlockK);
  }
  wait_for_previous_kernel();

  const Eviction eviction = args.token_tiles == 1 ? Eviction::kFirst : Eviction::kNormal;
  const int trigger_step = max(0, work.steps - args.all.trigger_lead);
  RingPosition ring;
  for (int step = 0; step < work.steps; ++step, ring.advance(pipeline.depth)) {
    const uint32_t stage = pipeline.stages + ring.stage * kStageBytes;
    const Mbarrier full = pipeline.full[ring.stage];
    pipeline.empty[ring.stage].wait(ring.parity ^ 1);
    if (step == trigger_step) let_next_kernel_start();
    full.arrive_expecting(kStageBytes);
    for_weight_boxes(step, [&](const CUtensorMap& map, int row, int col, int offset) {
      tma_load(stage + offset, map, row, col, full, eviction);
    });
    tma_load(stage + kWeightBytes, args.x_map, work.token, (work.first_step + step) * kBlockK, full);
  }
}

__device__ __forceinline__ void multiply(const Work& work, const Pipeline& pipeline, float* partials,
                                         int warp) {
  float accumulators[kAccumulators] = {};
  pin_accumulators(accumulators);
  RingPosition ring;
  int previous_stage = 0;
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step, ring.advance(pipeline.depth)) {
    const uint32_t stage = pipeline.stages + ring.stage * kStageBytes;
    pipeline.full[ring.stage].wait(ring.parity);
    mma_begin();
#pragma unroll
    for (int k = 0; k < kBlockK / kMmaK; ++k) {
      mma(accumulators, MmaOperand<kTransposedWeight>::at(stage + warp / 4 * kSquareBytes, k),
          MmaOperand<false>::at(stage + kWeightBytes, k));
    }
    mma_commit();
    mma_wait<1>();
    if (step > 0 && lane_index() == 0) pipeline.empty[previous_stage].arrive();
    previous_stage = ring.stage;
  }
  mma_wait<0>();
  pin_accumulators(accumulators);

  sync_threads(kConsumerBarrier, kConsumers);  // no warp still reads the stages
  float* mine = partials + lane_index() % 4 * 2 * kPartialPitch + warp * 16 + lane_index() / 4;
#pragma unroll
  for (int i = 0; i < kAccumulators; ++i) {
    mine[(i / 4 * 8 + i % 2) * kPartialPitch + i % 4 / 2 * 8] = accumulators[i];
  }
}

template <class Out>
__device__ __forceinline__ void consume(const Arguments& args, const Work& work, const Pipeline& pipeline,
                                        float* partials, int warp) {
  Epilogue<Out> epilogue(args, work);
  epilogue.prefetch();
  wait_for_previous_kernel();
  epilogue.load_operands();
  multiply(work, pipeline, partials, warp);
  if (args.all.splits > 1) {
    cluster_arrive();
    cluster_wait();
  } else {
    sync_threads(kConsumerBarrier, kConsumers);
  }
  epilogue.run(partials);
}

__global__ void __launch_bounds__(kThreads, 2) streaming_gemm(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Mbarrier barriers = {shared_address(shared)};
  const int depth = args.all.stages;
  const Pipeline pipeline = {shared_address(shared + kBarrierBytes), barriers, barriers[depth], depth};
  const Work work = Work::of_this_block(args);
  const int warp = warp_index();
  if (elect_one()) {
    if (warp < 2) {
      for (int i = 0; i < depth; ++i) barriers[warp * depth + i].init(warp == 0 ? 1 : kConsumers / 32);
      Mbarrier::publish_inits();
    } else if (warp == 2) {
      prefetch_tensor_map(args.x_map);
      prefetch_tensor_map(args.weight_map);
    }
  }
  __syncthreads();

  if (warp == kConsumers / 32) {
    if (elect_one()) produce(args, work, pipeline);
    __syncwarp();
    if (args.all.splits > 1) {
      cluster_arrive_relaxed();
      cluster_wait();
    }
  } else {
    float* partials = reinterpret_cast<float*>(shared + kBarrierBytes);
    with_output_type<T>(!kGated && args.all.gemm.fp32_out,
                        [&](auto type) { consume<decltype(type)>(args, work, pipeline, partials, warp); });
  }
  // A block must outlive its neighbours' reads of its partial sums.
  if (args.all.splits > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
}

void launch(const Params& all, void* const* raw_pointers, void*, cudaStream_t stream) {
  const GemmParams& params = all.gemm;
  Arguments args = {};
  args.all = all;
  args.pointers = GemmPointers<T>::from(params, raw_pointers);
  const auto weight_map = [&](const T* data, const Layout& layout) {
    if (kTransposedWeight)
      return make_tensor_map(data, params.k, params.n, layout.col_stride, kBlockK, kMmaM, true);
    return make_tensor_map(data, params.n, params.k, layout.row_stride, kMmaM, kBlockK, true);
  };
  args.x_map =
      make_tensor_map(args.pointers.x, params.m, params.k, params.x.row_stride, kTokens, kBlockK, true);
  args.weight_map = weight_map(args.pointers.weight, params.weight);
  if (kGated) args.up_weight_map = weight_map(args.pointers.up_weight, params.up_weight);
  args.token_tiles = ceil_div(params.m, kTokens);
  args.epilogue_in_quads = epilogue_is_in_quads(params, args.pointers);

  allow_shared_bytes<streaming_gemm>(kMaxSharedBytes);
  const int64_t blocks = ceil_div(params.n, kOutN) * args.token_tiles * all.splits;
  const int shared_bytes = kBarrierBytes + std::max(all.stages * kStageBytes, kPartialBytes);
  DependentLaunch(grid_of(blocks), kThreads, all.splits, shared_bytes, stream)(streaming_gemm, args);
}

}  // namespace fv::streaming

FV_DEFINE_LIBRARY(fv::streaming::Params, fv::streaming::launch)
