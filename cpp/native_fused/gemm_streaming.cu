// The fused GEMM for few rows, whose time is the time to read the weights.
//
// The operands are swapped, so that weights fill the tensor core's fixed 64 rows and tokens its narrow side.
// The blocks of a cluster split K, and add their fp32 partial sums through distributed shared memory, in
// rank order. A block leaves room on its SM for one of the next launch, which meanwhile prefetches its own
// weights into L2: DRAM stays busy from one call to the next.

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
constexpr int kQuadsPerToken = kOutN / 4;
constexpr int kConsumerBarrier = 1;

static_assert(!kGated || kGroups == 2);

struct Params {
  GemmParams gemm;
  int32_t splits;
  int32_t stages;
  int32_t prefetch_steps;
  int32_t trigger_lead;
  int32_t evict_first;
};

struct Arguments {
  CUtensorMap x_map, weight_map, up_weight_map;
  Params all;
  GemmPointers<T> pointers;
  int token_tiles;
  int out_in_quads;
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
  prefetch_tensor_map(args.x_map);
  // The previous kernel may still be writing the weights: they can be prefetched, but not yet loaded.
  for (int step = 0; step < min(args.all.prefetch_steps, work.steps); ++step) {
    for_weight_boxes(step,
                     [](const CUtensorMap& map, int row, int col, int) { tma_prefetch(map, row, col); });
  }
  wait_for_previous_kernel();

  const Eviction eviction = args.all.evict_first ? Eviction::kFirst : Eviction::kNormal;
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
    // The tensor core has time to spare, and a stage that is freed at once is one more load in flight.
    mma_wait<0>();
    if (lane_index() == 0) pipeline.empty[ring.stage].arrive();
  }
  pin_accumulators(accumulators);

  sync_threads(kConsumerBarrier, kConsumers);  // no warp still reads the stages
  float* mine = partials + lane_index() % 4 * 2 * kPartialPitch + warp * 16 + lane_index() / 4;
#pragma unroll
  for (int i = 0; i < kAccumulators; ++i) {
    mine[(i / 4 * 8 + i % 2) * kPartialPitch + i % 4 / 2 * 8] = accumulators[i];
  }
}

// Four neighbouring outputs of one token, with their epilogue operands. These stay as they were stored, so
// that nothing waits for the loads until the sums are ready.
template <class Out>
struct Quad {
  int index;
  T bias[4], factor[4];  // factor is the scale, or the up bias
  Out residual[4];

  __device__ int token() const { return index / kQuadsPerToken; }
  __device__ int col() const { return index % kQuadsPerToken * 4; }

  __device__ void load(const Arguments& args, const Work& work) {
    const GemmParams& params = args.all.gemm;
    const auto gather = [&](auto* values, const auto* data, const Layout& layout) {
      if (data == nullptr) return;
      data += layout.row_offset(work.token + token());
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] = data[min(work.col + col() + i, params.n - 1) * layout.col_stride];
    };
    gather(bias, args.pointers.bias, params.bias);
    if constexpr (kGated) {
      gather(factor, args.pointers.up_bias, params.up_bias);
    } else {
      gather(factor, args.pointers.scale, params.scale);
      gather(residual, static_cast<const Out*>(args.pointers.residual), params.residual);
    }
  }

  __device__ void sum(float (&values)[4], const Arguments& args, const float* partials, const T* addend,
                      bool has_addend) const {
    partials += token() * kPartialPitch + col();
    float4 total = {};
    if (args.all.splits == 1) {
      total = *reinterpret_cast<const float4*>(partials);
    } else {
      for (int first = 0; first < args.all.splits; first += 4) {
        float4 parts[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (first + i < args.all.splits) {
            parts[i] = load_from_cluster(address_in_block(shared_address(partials), first + i));
          }
        }
#pragma unroll
        for (const float4& part : parts) {
          total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
        }
      }
    }
    const float sums[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = has_addend ? sums[i] + static_cast<float>(addend[i]) : sums[i];
  }

  __device__ void finish(const Arguments& args, const Work& work, const float* partials) const {
    const GemmParams& params = args.all.gemm;
    float values[4], up[4];
    sum(values, args, partials, bias, args.pointers.bias != nullptr);
    if constexpr (kGated) sum(up, args, partials + kMmaM, factor, args.pointers.up_bias != nullptr);
    activate_all<4>(params.activation, values);
    alignas(4 * sizeof(Out)) Out results[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kGated) {
        values[i] *= up[i];
      } else {
        if (args.pointers.scale != nullptr) values[i] = __fmul_rn(values[i], static_cast<float>(factor[i]));
        if (args.pointers.residual != nullptr) values[i] += static_cast<float>(residual[i]);
      }
      results[i] = static_cast<Out>(values[i]);
    }

    const int first = work.col + col();
    Out* out = static_cast<Out*>(args.pointers.out) + (work.token + token()) * params.out.row_stride +
               first * params.out.col_stride;
    if (args.out_in_quads && first + 4 <= params.n) {
      using Vector = std::conditional_t<sizeof(Out) == 4, uint4, uint2>;
      *reinterpret_cast<Vector*>(out) = *reinterpret_cast<const Vector*>(results);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < params.n) out[i * params.out.col_stride] = results[i];
      }
    }
  }
};

template <class Out>
__device__ __forceinline__ void consume(const Arguments& args, const Work& work, const Pipeline& pipeline,
                                        float* partials, int warp) {
  const GemmParams& params = args.all.gemm;
  const int splits = args.all.splits;
  const int all_quads = min(kTokens, params.m - work.token) * kQuadsPerToken;
  const int share = (all_quads + splits - 1) / splits;
  const int end = min(all_quads, (work.rank + 1) * share);
  Quad<Out> quad = {work.rank * share + static_cast<int>(threadIdx.x)};

  wait_for_previous_kernel();
  if (quad.index < end) quad.load(args, work);
  if (!kGated && args.pointers.residual != nullptr) {
    for (Quad<Out> later = {quad.index + kConsumers}; later.index < end; later.index += kConsumers) {
      prefetch_to_l1(static_cast<const Out*>(args.pointers.residual) +
                     params.residual.row_offset(work.token + later.token()) +
                     min(work.col + later.col(), params.n - 1) * params.residual.col_stride);
    }
  }
  multiply(work, pipeline, partials, warp);
  if (splits > 1) {
    cluster_arrive();
    cluster_wait();
  } else {
    sync_threads(kConsumerBarrier, kConsumers);
  }
  while (quad.index < end) {
    Quad<Out> next = {quad.index + kConsumers};
    if (next.index < end) next.load(args, work);
    quad.finish(args, work, partials);
    quad = next;
  }
}

__global__ void __launch_bounds__(kThreads, 2) streaming_gemm(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Mbarrier barriers = {shared_address(shared)};
  const int depth = args.all.stages;
  const Pipeline pipeline = {shared_address(shared + kBarrierBytes), barriers, barriers[depth], depth};
  const Work work = Work::of_this_block(args);
  if (args.all.trigger_lead < 0) let_next_kernel_start();
  if (threadIdx.x < 2 * depth) {
    barriers[threadIdx.x].init(threadIdx.x < depth ? 1 : kConsumers / 32);
    Mbarrier::publish_inits();
  }
  __syncthreads();

  const int warp = warp_index();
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
      return make_tensor_map(data, params.k, params.n, layout.col_stride, kBlockK, kMmaM);
    return make_tensor_map(data, params.n, params.k, layout.row_stride, kMmaM, kBlockK);
  };
  args.x_map = make_tensor_map(args.pointers.x, params.m, params.k, params.x.row_stride, kTokens, kBlockK);
  args.weight_map = weight_map(args.pointers.weight, params.weight);
  if (kGated) args.up_weight_map = weight_map(args.pointers.up_weight, params.up_weight);
  args.token_tiles = ceil_div(params.m, kTokens);
  args.out_in_quads = params.out.col_stride == 1 && params.out.row_stride % 4 == 0 &&
                      reinterpret_cast<uintptr_t>(args.pointers.out) % (params.fp32_out ? 16 : 8) == 0;

  allow_shared_bytes<streaming_gemm>(kMaxSharedBytes);
  const int64_t blocks = ceil_div(params.n, kOutN) * args.token_tiles * all.splits;
  const int shared_bytes = kBarrierBytes + std::max(all.stages * kStageBytes, kPartialBytes);
  DependentLaunch(grid_of(blocks), kThreads, all.splits, shared_bytes, stream)(streaming_gemm, args);
}

}  // namespace fv::streaming

FV_DEFINE_LIBRARY(fv::streaming::Params, fv::streaming::launch)
