// The launch that orders packed sequences for the schedule, and decides which are cut into parts.
#pragma once

#include "native_fused/attention/prefill_config.cuh"

namespace fv::attention::prefill {

constexpr int kPlanThreads = 256;
constexpr int kShortestPart = 8;  // in steps; a shorter one would gain less than its merge costs
constexpr int kMostParts = 16;

// The most steps that a tile of a sequence with these keys can have.
__host__ __device__ __forceinline__ int most_steps(const Arguments& args, int keys) {
  return parts_of(lesser(keys, args.params.left + args.params.right + args.run), kKeys);
}

// No part is shorter than an SM's share of all the steps, so all tiles together have at most a part for each
// SM.
__host__ __device__ __forceinline__ int parts_for(int steps, int64_t all_steps, int sm_count) {
  if (steps < 2 * kShortestPart || all_steps > int64_t{steps} * sm_count) return 1;
  const int parts = lesser(steps / kShortestPart, int64_t{steps} * sm_count / all_steps);
  return lesser(parts, kMostParts);
}

// For a whole block, after the wait for the kernel before.
__device__ __forceinline__ void clear_counters(const Arguments& args) {
  if (threadIdx.x == 0) *args.tickets = {};
  if (args.parts == nullptr) return;
  for (int i = threadIdx.x; i < args.params.sm_count * kConsumerWarps; i += blockDim.x) args.ended[i] = 0;
}

// One block. It sorts the sequences into classes, by the bits in their count of steps. The order in a class
// is left to chance, since a tile's result does not depend on it.
__global__ void __launch_bounds__(kPlanThreads) plan_prefill(const __grid_constant__ Arguments args) {
  __shared__ unsigned long long all_steps, all_runs;
  __shared__ int runs_of_class[33], slots;
  const Params& params = args.params;
  if (threadIdx.x < 33) runs_of_class[threadIdx.x] = 0;
  if (threadIdx.x == 0) all_steps = all_runs = slots = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  clear_counters(args);
  if constexpr (kLayout == Layout::dense) return;

  const int packs = params.key_heads * args.packs_of_key_head;
  const auto for_each_sequence = [&](auto&& body) {
    for (int index = threadIdx.x; index < params.sequences; index += kPlanThreads) {
      const Sequence sequence = Sequence::at(params, index);
      if (sequence.queries.count > params.few_queries)
        body(sequence, parts_of(sequence.queries.count, args.run), most_steps(args, sequence.keys.count));
    }
    __syncthreads();
  };
  for_each_sequence([&](const Sequence&, int runs, int steps) {
    atomicAdd(&all_runs, runs);
    atomicAdd(&all_steps, 1ull * runs * packs * steps);
  });
  // Only offsets that go backwards can make more runs than the plan holds. Then none is listed.
  if (all_runs > args.most_runs) return;
  const auto parts_of_tile = [&](int steps) { return parts_for(steps, all_steps, params.sm_count); };
  for_each_sequence([&](const Sequence&, int runs, int steps) {
    const int parts = parts_of_tile(steps);
    atomicAdd(&runs_of_class[__clz(steps / parts)], runs * parts);
  });
  if (threadIdx.x == 0) {
    int all = 0;
    for (int& count : runs_of_class) {
      const int own = count;
      count = all;
      all += own;
    }
    args.tickets->runs = all;
  }
  __syncthreads();
  for_each_sequence([&](const Sequence& sequence, int runs, int steps) {
    const int parts = parts_of_tile(steps),
              first = atomicAdd(&runs_of_class[__clz(steps / parts)], runs * parts);
    const PlannedRun planned = {sequence, first, parts,
                                parts > 1 ? atomicAdd(&slots, runs * packs * parts) : 0};
    for (int run = first; run < first + runs * parts; ++run) args.plan[run] = planned;
  });
}

}  // namespace fv::attention::prefill
