// How a warp hands back a stage that it has read with its own loads, and not through wgmma.
//
// An arrival can overtake loads that are still queued, and TMA would then overwrite what they are to read. A
// proxy fence prevents that, but also waits for every load from global memory. So the arrival's address is
// made to depend on what was read.
#pragma once

#include "native_fused/pipeline/ring.cuh"

namespace fv {

// `result` must depend on all of the warp's loads from the stage. The grid must have one layer.
__device__ __forceinline__ void release_after(const Ring& ring, RingPosition at, float result) {
  const uint32_t zero = __float_as_uint(result) & blockIdx.z;
  __syncwarp();
  if (lane_index() == 0) Mbarrier{ring.empty[at.stage].address + zero}.arrive();
}

// One value that depends on every operand of the products that made these tiles of sums.
template <int kRowTiles, int kTokenTiles>
__device__ __forceinline__ float witness_of(const float (&sums)[kRowTiles][kTokenTiles][4]) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kRowTiles * kTokenTiles; ++i)
    bits |= __float_as_uint(sums[i / kTokenTiles][i % kTokenTiles][0]);
  return __uint_as_float(bits);
}

}  // namespace fv
