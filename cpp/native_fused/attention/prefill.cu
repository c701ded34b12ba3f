// Attention for many queries: a persistent kernel with one producer warp and up to three consumer warpgroups.
//
// A small launch may come before it in the chain: one that summarises a mask, or one that plans the order.

#include "native_fused/attention/prefill_consumer.cuh"
#include "native_fused/attention/prefill_loader.cuh"
#include "native_fused/attention/prefill_mask.cuh"

namespace fv::attention::prefill {

__global__ void __launch_bounds__(Warps::kThreads, 1) attend_prefill(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  Header& header = *reinterpret_cast<Header*>(shared);
  const int warp = warp_index();
  if (elect_one()) {
    if (warp == 1) {
      const Rings rings = Rings::after(header);
      rings.queries.init(1, kConsumerWarps);
      rings.keys.init(1, kConsumerWarps + kHasValueLoader);
      rings.values.init(1, kConsumerWarps);
      Mbarrier::publish_inits();
    } else if (warp == 2) {
      prefetch_tensor_map(args.q_map.map);
      prefetch_tensor_map(args.k_map.map);
      prefetch_tensor_map(args.v_map.map);
    }
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (warp < Warps::kProducerWarps) {
    Warps::become_producer();
    if (warp == 0) {
      Loader(args, header).run();
    } else if (warp > 1) {
      clear_padding(args.params, blockIdx.x * 64 + threadIdx.x - 64, gridDim.x * 64);
    } else if constexpr (kHasValueLoader) {
      Loader(args, header).follow_with_values();
    }
  } else {
    Warps::become_consumer();
    Consumer(args, header, warp - Warps::kProducerWarps).run();
  }
}

// There must be a sequence, a head, and a row of queries and of keys.
void launch(const PrefillParams& params, void*, cudaStream_t stream) {
  constexpr bool kIsDense = kLayout == Layout::dense, kIsPaged = kLayout == Layout::paged;
  Arguments args = {};
  args.params = params;
  args.pack = params.pack, args.run = kRows / params.pack;
  args.packs_of_key_head = params.heads / params.key_heads / params.pack;
  args.box_keys = kIsPaged ? std::gcd(params.key_rows, kKeys) : kKeys;
  args.to_logit = params.softcap != 0 ? params.softcap : params.scale;
  args.to_exponent = args.to_logit * kLog2E;
  if (params.softcap != 0) args.to_tanh_exponent = 2 * kLog2E * params.scale / params.softcap;

  const int batches = kIsDense ? params.sequences : 1;
  const Extents keys = {kIsPaged ? params.pages : batches, params.key_rows, params.key_heads, params.width};
  args.q_map =
      make_box_map(params.q, {batches, params.query_rows, params.heads, params.width}, args.run, args.pack);
  args.k_map = make_box_map(params.k, keys, args.box_keys, 1);
  args.v_map = make_box_map(params.v, keys, args.box_keys, 1);

  const int64_t runs = kIsDense ? params.sequences * ceil_div(params.query_rows, args.run)
                                : params.query_rows / args.run + lesser(params.sequences, params.query_rows);
  const int64_t tiles = runs * (params.heads / params.pack);
  if (tiles > 2 * kUnbounded) fail("%s", "the problem needs more than 2^30 tiles");
  const int steps = most_steps(args, lesser(params.key_rows, params.query_rows + params.right));
  args.dense_parts = kIsDense ? parts_for(steps, tiles * steps, params.sm_count) : 1;
  args.most_runs = runs * args.dense_parts;
  const int blocks =
      lesser(lesser(tiles, params.sm_count) * (kIsDense ? args.dense_parts : kMostParts), params.sm_count);

  Workspace workspace = {static_cast<char*>(params.workspace), params.workspace_bytes};
  if (!kIsDense || args.dense_parts > 1) {
    args.parts = workspace.take<Part>(params.sm_count);
    args.ended = workspace.take<int>(params.sm_count * kConsumerWarps);
  }
  const bool has_mask = kIsDense && params.mask.data != nullptr;
  const bool is_even = params.left == kUnbounded && params.right == kUnbounded;
  const bool is_one_band = int64_t{params.sequences} * params.key_heads <= band_of(params.key_rows);
  const bool is_balanced =
      params.key_rows <= kShortKeys || (!has_mask && (is_even || is_one_band || tiles == blocks));
  if (!kIsDense || args.parts || !is_balanced) args.tickets = workspace.take<Tickets>(1);
  Workspace given = {static_cast<char*>(params.summary), INT64_MAX};
  if (has_mask) args.mask = summary_for(params, args.run, params.summary ? given : workspace);
  if (has_mask && !params.summary) {
    launch_summary(args, stream);
  } else if (args.tickets) {
    if (!kIsDense) args.plan = workspace.take<PlannedRun>(runs + params.sm_count);
    DependentLaunch(1, kPlanThreads, 1, 0, stream)(plan_prefill, args);
  }
  allow_shared_bytes<attend_prefill>(kSharedBytes);
  DependentLaunch(blocks, Warps::kThreads, 1, kSharedBytes, stream)(attend_prefill, args);
}

}  // namespace fv::attention::prefill

FV_DEFINE_LIBRARY(fv::attention::prefill::PrefillParams, fv::attention::prefill::launch)
