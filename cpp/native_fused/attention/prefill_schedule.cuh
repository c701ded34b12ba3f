// Which tile a block takes next.
//
// Tiles are numbered so that the dear ones come first and the cheap ones fill the end: sequences with many
// keys before those with few, and late queries before early ones. Heads go in *bands* whose keys and values
// fit L2 together. A block draws the next number from a counter, which a launch before this kernel sets.
// Where the costs are even or fall steadily, the blocks instead take the numbers back and forth, and that
// launch is saved.
#pragma once

#include "native_fused/attention/prefill_config.cuh"

namespace fv::attention::prefill {

constexpr int kBandBytes = 8 << 20;
// Up to here all tiles cost about the same, and do best in the order of memory.
constexpr int kShortKeys = 2 * kKeys;

// How many key heads a band holds.
__host__ __device__ __forceinline__ int band_of(int keys) {
  if (keys <= kShortKeys) return 1;
  const int heads = kBandBytes / (2 * kWidth * int{sizeof(T)}) / keys;
  return heads > 0 ? heads : 1;
}

struct Tile {
  Sequence sequence;
  int run, first_head;
  int part, parts, first_slot;
};

struct Scheduler {
  const Arguments& args;
  int round = 0;

  // A whole warp calls this. False when no tile is left.
  __device__ __forceinline__ bool next(Tile& tile) {
    const Params& params = args.params;
    const int packs = params.key_heads * args.packs_of_key_head, ticket = next_ticket();
    int all_packs = packs, number = ticket;
    if constexpr (kLayout == Layout::dense) {
      if (ticket >= args.most_runs * packs) return false;
      tile.sequence = Sequence::at(params, 0);
      tile.parts = args.dense_parts, tile.first_slot = 0;
      all_packs *= params.sequences;
    } else {
      if (ticket >= args.tickets->runs * packs) return false;
      const PlannedRun planned = args.plan[ticket / packs];
      tile.sequence = planned.sequence;
      tile.parts = planned.parts, tile.first_slot = planned.first_slot;
      number -= planned.first_run * packs;
    }
    tile.part = 0;
    if (tile.parts > 1) {
      tile.part = number % tile.parts;
      tile.first_slot += number - tile.part;
      number /= tile.parts;
    }
    // Counted from the end, so that a band that is not full comes first.
    const int runs = parts_of(tile.sequence.queries.count, args.run);
    const uint32_t from_end = all_packs * runs - 1 - number;
    const int band_heads = min(band_of(tile.sequence.keys.count), all_packs / args.packs_of_key_head);
    const uint32_t band = band_heads * args.packs_of_key_head;
    const uint32_t first_pack = from_end / (band * runs) * band, in_band = from_end - first_pack * runs;
    const uint32_t band_packs = min(band, all_packs - first_pack), pack = first_pack + in_band % band_packs;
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

}  // namespace fv::attention::prefill
