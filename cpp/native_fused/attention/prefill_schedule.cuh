// Which tile a block takes next.
//
// Tiles are numbered so that the dear ones come first and the cheap ones fill the end: sequences with many
// keys before those with few, and late queries before early ones. Heads go in *bands* whose keys and values
// fit L2 together. A block draws the next number from a counter, which a launch before this kernel sets.
// Where the costs fall steadily, the blocks instead take the numbers back and forth, and that launch is
// saved.
#pragma once

#include "native_fused/attention/prefill_config.cuh"

namespace fv::attention::prefill {

constexpr int kBandBytes = 20 << 20;

// How many key heads a band holds.
__host__ __device__ __forceinline__ int band_of(int keys) {
  const int heads = kBandBytes / (2 * kWidth * int{sizeof(T)}) / (keys > 0 ? keys : 1);
  return heads > 0 ? heads : 1;
}

struct Tile {
  Sequence sequence;
  int run, first_head;
};

struct Scheduler {
  const Arguments& args;
  int round = 0;

  // A whole warp calls this. False when no tile is left.
  __device__ __forceinline__ bool next(Tile& tile) {
    const Params& params = args.params;
    const int packs = params.heads / args.pack, ticket = next_ticket();
    int all_packs = packs, number = ticket;
    if constexpr (kLayout == Layout::dense) {
      if (ticket >= args.most_runs * packs) return false;
      tile.sequence = Sequence::at(params, 0);
      all_packs *= params.sequences;
    } else {
      if (ticket >= args.tickets->runs * packs) return false;
      const PlannedRun planned = args.plan[ticket / packs];
      tile.sequence = planned.sequence;
      number -= planned.first_run * packs;
    }
    // Counted from the end, so that a band that is not full comes first.
    const int runs = parts_of(tile.sequence.queries.count, args.run),
              from_end = all_packs * runs - 1 - number;
    const int packs_of_key_head = packs / params.key_heads;
    const int band =
        min(band_of(tile.sequence.keys.count), all_packs / packs_of_key_head) * packs_of_key_head;
    const int first_pack = from_end / (band * runs) * band, in_band = from_end - first_pack * runs;
    const int band_packs = min(band, all_packs - first_pack), pack = first_pack + in_band % band_packs;
    tile.run = in_band / band_packs;
    tile.first_head = pack % packs * args.pack;
    if constexpr (kLayout == Layout::dense) tile.sequence.index = pack / packs;
    return true;
  }

 private:
  __device__ __forceinline__ int next_ticket() {
    const int now = round++;
    if (now == 0) return blockIdx.x;
    if (args.tickets == nullptr) return now * gridDim.x + (now % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const int drawn = lane_index() == 0 ? atomicAdd(&args.tickets->next, 1) : 0;
    return gridDim.x + __shfl_sync(~0u, drawn, 0);
  }
};

constexpr int kPlanThreads = 256;

// One block. It sets the counter and lists the runs of packed sequences, sorted by the bits in their count of
// keys. The order among equals is left to chance, since a tile's result does not depend on it.
__global__ void __launch_bounds__(kPlanThreads) plan_prefill(const __grid_constant__ Arguments args) {
  __shared__ uint32_t runs_of_class[33];
  const Params& params = args.params;
  if (threadIdx.x < 33) runs_of_class[threadIdx.x] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (threadIdx.x == 0) *args.tickets = {};
  if constexpr (kLayout == Layout::dense) return;

  const auto for_each_sequence = [&](auto&& body) {
    for (int index = threadIdx.x; index < params.sequences; index += kPlanThreads) {
      const Sequence sequence = Sequence::at(params, index);
      if (sequence.queries.count > params.few_queries)
        body(sequence, parts_of(sequence.queries.count, args.run),
             &runs_of_class[__clz(sequence.keys.count)]);
    }
  };
  // Only offsets that go backwards can make more runs than the plan holds. Then none is listed.
  bool overflows = false;
  for_each_sequence([&](const Sequence&, int runs, uint32_t* count) {
    overflows |= atomicAdd(count, runs) + runs > args.most_runs;
  });
  if (__syncthreads_or(overflows)) return;
  if (threadIdx.x == 0) {
    int64_t all = 0;
    for (uint32_t& count : runs_of_class) {
      const uint32_t own = count;
      count = all;
      all += own;
    }
    overflows = all > args.most_runs;
    if (!overflows) args.tickets->runs = all;
  }
  if (__syncthreads_or(overflows)) return;
  for_each_sequence([&](const Sequence& sequence, int runs, uint32_t* start) {
    const int first = atomicAdd(start, runs);
    for (int run = first; run < first + runs; ++run) args.plan[run] = {sequence, first};
  });
}

}  // namespace fv::attention::prefill
