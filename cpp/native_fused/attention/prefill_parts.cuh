// Tiles with so many keys that they would outlast all the other work are cut into *parts*, for several
// blocks.
//
// Each warp leaves its rows' running softmax in the workspace. The one that comes last merges all parts in
// their own order, so the result does not depend on which that is.
#pragma once

#include "native_fused/attention/prefill_output.cuh"

namespace fv::attention::prefill {

// `warp` counts the consumers' warps.
__device__ __forceinline__ void store_row_sums(const Arguments& args, const TileNote& tile, int warp,
                                               const RowSum (&rows)[2]) {
  args.parts[tile.first_slot + tile.part].warps[warp].rows[lane_index()] = {rows[0].largest, rows[0].sum,
                                                                            rows[1].largest, rows[1].sum};
}

// True if this is the last part to end.
__device__ __forceinline__ bool store_sums(const Arguments& args, const TileNote& tile, int warp,
                                           const Sums& sums) {
  Part::OfWarp& own = args.parts[tile.first_slot + tile.part].warps[warp];
#pragma unroll
  for (int i = 0; i < kWidth / 8; ++i)
    own.sums[i][lane_index()] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
  __threadfence();
  __syncwarp();
  const int before =
      lane_index() == 0 ? atomicAdd(&args.ended[tile.first_slot * kConsumerWarps + warp], 1) : 0;
  if (__shfl_sync(~0u, before, 0) < tile.parts - 1) return false;
  __threadfence();
  return true;
}

__device__ __forceinline__ void merge_parts(const Arguments& args, const TileNote& tile, int warp, Sums& sums,
                                            RowSum (&rows)[2]) {
  const Part* parts = args.parts + tile.first_slot;
  rows[0] = rows[1] = no_keys();
#pragma unroll 4
  for (int part = 0; part < tile.parts; ++part) {
    const float4 stored = __ldcg(&parts[part].warps[warp].rows[lane_index()]);
    rows[0].largest = fmaxf(rows[0].largest, stored.x);
    rows[1].largest = fmaxf(rows[1].largest, stored.z);
  }
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (int part = 0; part < tile.parts; ++part) {
    const Part::OfWarp& other = parts[part].warps[warp];
    const float4 stored = __ldcg(&other.rows[lane_index()]);
    const float upper = fast_exp2((stored.x - base_of(rows[0].largest)) * args.to_exponent);
    const float lower = fast_exp2((stored.z - base_of(rows[1].largest)) * args.to_exponent);
    rows[0].sum += upper * stored.y;
    rows[1].sum += lower * stored.w;
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const float4 four = __ldcg(&other.sums[i][lane_index()]);
      sums[4 * i] += upper * four.x;
      sums[4 * i + 1] += upper * four.y;
      sums[4 * i + 2] += lower * four.z;
      sums[4 * i + 3] += lower * four.w;
    }
  }
}

}  // namespace fv::attention::prefill
