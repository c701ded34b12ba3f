// What a block does while the previous kernel still runs.
//
// A short call is a chain of round trips: lengths, table, keys. In such a call each team has the sequence of
// its own number, so the chain can be guessed and brought into L2. A wrong guess changes no result.
// Paged keys can be prefetched only after a peek at the table, which a configuration must ask for.
#pragma once

#include "native_fused/attention/decode_config.cuh"

namespace fv::attention::decode {

// As in the streaming GEMM: more would leave L2 again before it is used.
constexpr int kPrefetchBytes = 6 << 20;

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

// None unless the sequence's first key is the first that is read, and is found in one round trip.
inline int early_steps_for(const Arguments& args) {
  const Params& params = args.params;
  const bool reads_from_start = params.left >= params.max_keys && !kMasked && kLayout != Layout::packed;
  if (!reads_from_start || params.sequences > args.teams) return 0;
  const int64_t round_bytes = int64_t{4} * params.sequences * params.key_heads * params.width
                              << args.round_shift;
  return lesser(kStages, kPrefetchBytes / round_bytes);
}

// The previous kernel may still be writing this. The value steers only a prefetch, and stays out of L1, where
// a later load could find it.
__device__ __forceinline__ int peek(const int32_t* pointer) {
  int value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(pointer));
  return value;
}

__device__ __forceinline__ void prefetch_first_steps(const Arguments& args, const Place& place) {
  const Params& params = args.params;
  if (args.early_steps == 0 || place.team >= params.sequences) return;
  constexpr bool kIsPaged = kLayout == Layout::paged;
  const int room = kIsPaged ? params.table_width * params.key_rows : params.key_rows;
  const int keys = kIsPaged ? min(room, peek(params.key_counts + place.team)) : room;
  const auto key_of = [&](int step) {
    return place.first_key(args) + (step << args.round_shift) + lane_index() % kStepKeys;
  };
  int pages[kStages] = {};
#pragma unroll
  for (int step = 0; kIsPaged && step < kStages; ++step) {
    if (step < args.early_steps && key_of(step) < room)
      pages[step] =
          peek(params.table + place.team * params.table_stride + args.page_keys.quotient(key_of(step)));
  }
#pragma unroll
  for (int step = 0; step < kStages; ++step) {
    const int key = key_of(step);
    if (step >= args.early_steps || key >= keys) break;
    const int batch = kIsPaged ? clamped(pages[step], 0, params.pages - 1) : place.team;
    const int row = kIsPaged ? key - args.page_keys.quotient(key) * params.key_rows : key;
#pragma unroll 1
    for (int col = lane_index() / kStepKeys * 64; col < params.width; col += 32 / kStepKeys * 64) {
      prefetch_to_l2(params.k.at(batch, row, place.key_head) + col);
      prefetch_to_l2(params.v.at(batch, row, place.key_head) + col);
    }
  }
}

}  // namespace fv::attention::decode
