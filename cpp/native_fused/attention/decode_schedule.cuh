// Deals out the work from the lengths that are on the GPU.
//
// All tiles lie end to end on a line, each as long as its keys and a little more for its start. Every team
// takes an equal stretch of that line. A long tile can be cut after any round, a short one not at all, and a
// part belongs to the team in whose stretch it begins. Each warp works this out by itself, and all agree.
#pragma once

#include "native_fused/attention/decode_config.cuh"

namespace fv::attention::decode {

// A sequence's place on the line. One that is left to the prefill kernel takes none.
struct Tiles {
  Sequence sequence;
  Span keys;
  int count, length;

  template <bool kPeeks>
  static __device__ Tiles of(const Arguments& args, int index) {
    const Sequence sequence = Sequence::at<kPeeks>(args.params, index);
    const int queries = sequence.queries.count > args.params.few_queries ? 0 : sequence.queries.count;
    const Span keys = sequence.keys_seen(args.params, {0, queries});
    const int count = queries <= args.tile_queries ? queries > 0 : (queries - 1) / args.tile_queries + 1;
    return {sequence, keys, count, keys.count + kStartKeys * args.cluster};
  }

  __device__ int64_t total() const { return int64_t{count} * length; }
};

// A team's stretch is [begin, end). It looks at sequences from `index`, which lies at `position`.
struct Stretch {
  int index, end_index;
  int64_t position, begin, end, length;

  template <bool kPeeks>
  static __device__ Stretch of(const Arguments& args, int team) {
    const int sequences = args.params.sequences, lane = lane_index(), run = (sequences + 31) / 32;
    int64_t mine = 0, longest = 0;
#pragma unroll 1
    for (int i = 0; i < run; ++i) {
      // All lanes take every turn, since a warp that has parted is slow to join again.
      const int index = lane * run + i;
      const int64_t found = Tiles::of<kPeeks>(args, min(index, sequences - 1)).total();
      const int64_t length = index < sequences ? found : 0;
      mine += length;
      longest = max(longest, length);
    }
    // With teams enough, and no sequence much longer than a fair share, each gets one and nothing is cut.
    const Stretch own_sequence = {team, min(team + 1, sequences), 0, 0, INT64_MAX / 2, INT64_MAX / 2};
    const int64_t excess = longest - (kUncutKeys + kStartKeys) * args.cluster;
    if (__all_sync(~0u, sequences <= args.teams && excess <= 0)) return own_sequence;

    int64_t so_far = mine;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int64_t before = __shfl_up_sync(~0u, so_far, distance);
      if (lane >= distance) so_far += before;
    }
    const int64_t total = __shfl_sync(~0u, so_far, 31);
    if (__all_sync(~0u, sequences <= args.teams && excess * args.teams <= total)) return own_sequence;

    const int64_t length = ceil_div(total, args.teams), begin = length * team;
    const int lanes_before = __popc(__ballot_sync(~0u, so_far <= begin));
    const int64_t position = __shfl_sync(~0u, so_far - mine, lanes_before % 32);
    return {lanes_before * run, sequences, position, begin, min(begin + length, total), length};
  }
};

__device__ __forceinline__ Span overlap(Span a, Span b) {
  const int first = max(a.first, b.first);
  return {first, max(0, min(a.first + a.count, b.first + b.count) - first)};
}

// A peek gives only the first share.
template <bool kPeeks, class Body>
__device__ __forceinline__ void for_each_share(const Arguments& args, int team, Body&& body) {
  Stretch stretch = Stretch::of<kPeeks>(args, team);
  const int shift = args.round_shift, round = 1 << shift;
#pragma unroll 1
  for (; stretch.index < stretch.end_index && stretch.position < stretch.end; ++stretch.index) {
    const Tiles tiles = Tiles::of<kPeeks>(args, stretch.index);
    int64_t start = stretch.position;
    stretch.position += tiles.total();
    if (stretch.position <= stretch.begin) continue;
    int tile = tiles.count > 1 && start < stretch.begin ? (stretch.begin - start) / tiles.length : 0;
    start += int64_t{tile} * tiles.length;
    const int keys = tiles.keys.count;
    const int parts = keys <= kUncutKeys * args.cluster ? 1 : (keys + round - 1) >> shift;
    const auto parts_before = [&](int64_t position) {
      return static_cast<int>(max(int64_t{0}, min(int64_t{parts}, (position - start + round - 1) >> shift)));
    };
#pragma unroll 1
    for (; tile < tiles.count && start < stretch.end; ++tile, start += tiles.length) {
      const int first_part = parts_before(stretch.begin), end_part = parts_before(stretch.end);
      if (first_part == end_part) continue;
      const int first_query = tile * args.tile_queries;
      const Span queries = {first_query, min(args.tile_queries, tiles.sequence.queries.count - first_query)};
      const int first_key = first_part << shift, end_key = end_part == parts ? keys : end_part << shift;
      const Span own = {tiles.keys.first + first_key, end_key - first_key};
      const Span seen = tiles.sequence.keys_seen(args.params, queries);
      Share share = {tiles.sequence, queries, overlap(own, seen), team, 1, 0};
      if (end_part - first_part < parts) {
        // Either every team on the way has a part, or every part has a team of its own.
        share.first_team = start / stretch.length;
        const int last_team = (start + ((parts - 1) << shift)) / stretch.length;
        share.shares = min(parts, last_team - share.first_team + 1);
        share.number = min(first_part, team - share.first_team);
      }
      body(share);
      if constexpr (kPeeks) return;
    }
  }
}

}  // namespace fv::attention::decode
