// What a block does while the previous kernel still runs.
//
// A call starts with a chain of round trips: lengths, table, keys. A block peeks at the first two, and brings
// all three into L2. A wrong guess changes no result.
#pragma once

#include "native_fused/attention/decode_schedule.cuh"

namespace fv::attention::decode {

// About what DRAM delivers while one launch merges and the next one starts.
constexpr int kPrefetchBytes = 12 << 20;

// For this thread, a line of the lengths, the table or the sinks, or null.
__device__ __forceinline__ const void* likely_lookup(const Params& params, const Place& place) {
  const int entry = 8 * lane_index();
  if (place.warp == 0 && kLayout == Layout::paged && place.team < params.sequences &&
      entry < params.table_width)
    return params.table + place.team * params.table_stride + entry;
  if (place.warp == 1 && kLayout != Layout::dense && entry < params.sequences)
    return params.query_offsets + entry;
  if (place.warp == 2 && kLayout != Layout::dense && entry < params.sequences)
    return (kLayout == Layout::paged ? params.key_counts : params.key_offsets) + entry;
  if (place.warp == 3 && params.sinks && lane_index() < place.heads.count)
    return static_cast<const T*>(params.sinks) +
           ((place.heads.first + lane_index()) << params.has_float_sinks);
  return nullptr;
}

// For the team's first share, as far as the lengths and the table that are there now can tell.
__device__ __forceinline__ void prefetch_first_steps(const Arguments& args, const Place& place) {
  const Params& params = args.params;
  if (kMasked) return;
  for_each_share<true>(args, place.team, [&](const Share& share) {
    // The lanes take as many steps at once as they have keys for.
    constexpr int kAtOnce = 32 / kStepKeys;
    const int round = 1 << args.round_shift, end = share.keys.first + share.keys.count;
    int key = share.keys.first + place.first_key(args) + lane_index() / kStepKeys * round +
              lane_index() % kStepKeys;
#pragma unroll 1
    for (int step = lane_index() / kStepKeys; step < args.early_steps && key < end;
         step += kAtOnce, key += kAtOnce * round) {
      int batch = share.sequence.batch(), row = share.sequence.keys.first + key;
      if constexpr (kLayout == Layout::paged) {
        const int slot = args.page_keys.quotient(key);
        batch = read<true>(params.table + share.sequence.index * params.table_stride + slot);
        batch = clamped(batch, 0, params.pages - 1), row = key - slot * params.key_rows;
      }
#pragma unroll 1
      for (int col = 0; col < params.width; col += 64) {
        prefetch_to_l2(params.k.at(batch, row, place.key_head) + col);
        prefetch_to_l2(params.v.at(batch, row, place.key_head) + col);
      }
    }
  });
}

}  // namespace fv::attention::decode
