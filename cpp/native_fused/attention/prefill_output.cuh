// A tile's result, from the registers straight to memory. It needs no shared memory and no barrier, so the
// next tile's queries can already be there.
#pragma once

#include "native_fused/attention/prefill_softmax.cuh"

namespace fv::attention::prefill {

using Sums = float[kWidth / 2];

// Which of a tile's heads and queries one of its rows is.
struct RowPlace {
  int head, query;
};

// Lane t's word i becomes lane i's word t, within each quad.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool is_upper = lane_index() & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const int high = low + distance;
      const uint32_t received = __shfl_xor_sync(~0u, is_upper ? words[low] : words[high], distance);
      words[low] = is_upper ? received : words[low];
      words[high] = is_upper ? words[high] : received;
    }
  }
}

__device__ __forceinline__ bool is_used(const Arguments& args, const TileNote& tile, RowPlace place) {
  return place.head < args.pack && place.query < tile.queries;
}

// What turns a row's sums into its result.
__device__ __forceinline__ float final_factor(const Arguments& args, const TileNote& tile, RowSum row,
                                              RowPlace place) {
  float sum = row.sum;
  sum += __shfl_xor_sync(~0u, sum, 1);
  sum += __shfl_xor_sync(~0u, sum, 2);
  if (args.params.sinks != nullptr) {
    const float sink = sink_of(args.params, tile.first_head + min(place.head, args.pack - 1));
    sum += fast_exp2(fmaf(-base_of(row.largest), args.to_logit, sink) * kLog2E);
  }
  return sum == 0 ? 0 : fast_inverse(sum);
}

__device__ __forceinline__ void write_result(const Arguments& args, const TileNote& tile, const Sums& sums,
                                             const float (&factors)[2], const RowPlace (&places)[2]) {
  const Heads& out = args.params.out;
  uint4* targets[2];
  int pieces[2];  // of 8 features
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    targets[row] = reinterpret_cast<uint4*>(out.at(0, places[row].query, places[row].head) + tile.out);
    pieces[row] = is_used(args, tile, places[row]) ? args.params.width / 8 : 0;
  }
  // The pieces of both rows in turn, four at a time. Each lane ends with a whole one.
  constexpr int kPieces = kWidth / 8;
#pragma unroll
  for (int first = 0; first < 2 * kPieces; first += 4) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = (first + i) / kPieces, at = accumulator_of(row, (first + i) % kPieces * 2);
      words[i] = pack_pair<T>(sums[at] * factors[row], sums[at + 1] * factors[row]);
    }
    transpose_in_quad(words);
    const int own = first + lane_index() % 4;
    const bool is_second = first >= kPieces || (first + 4 > kPieces && own >= kPieces);
    const int piece = is_second ? own - kPieces : own;
    if (piece < (is_second ? pieces[1] : pieces[0]))
      (is_second ? targets[1] : targets[0])[piece] = {words[0], words[1], words[2], words[3]};
  }
}

}  // namespace fv::attention::prefill
