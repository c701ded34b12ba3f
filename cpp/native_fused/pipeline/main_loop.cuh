// The main loop for 16-bit operands, on the ring of ring.cuh. Each stage has one step of K, 128 bytes of
// every row, for a tile's x and weights.
#pragma once

#include "native_fused/pipeline/ring.cuh"
#include "native_fused/sm90/tma.cuh"
#include "native_fused/sm90/wgmma.cuh"

namespace fv {

template <class Element>
constexpr int kStepDepth = kRowBytes / sizeof(Element);

template <class Element>
__host__ __device__ constexpr int steps_along(int k) {
  return (k + kStepDepth<Element> - 1) / kStepDepth<Element>;
}

// A tile that starts this far into every stage.
template <bool kTransposed>
struct StageTile {
  int offset;
};

// Adds `steps` steps of a @ b.T to the sums, where a has kBlocks blocks of 64 rows.
//
// A step's products run while the next step is awaited. So release(stage) comes one step late, and the last
// step is still running on return: the caller calls finish_products(), then releases the returned stage.
template <class Element, int kBlocks, bool kTransposeA, bool kTransposeB, class Release, class AfterStep>
__device__ __forceinline__ int start_products(float (&sums)[kBlocks][kAccumulators], const Ring& ring,
                                              RingPosition& position, int steps, StageTile<kTransposeA> a,
                                              StageTile<kTransposeB> b, Release&& release,
                                              AfterStep&& after_step) {
  // On a path that skips the loop, ptxas would copy accumulators, and so serialise every wgmma.
  __builtin_assume(steps > 0);
  int previous_stage = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, position.advance(ring.stages)) {
    const uint32_t stage = ring.address(position);
    ring.wait_until_full(position);
    mma_begin();
#pragma unroll
    for (int slice = 0; slice < kRowBytes / kMmaBytes; ++slice) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        mma<Element>(sums[block], MmaOperand<kTransposeA>::at(stage + a.offset + block * kSquareBytes, slice),
                     MmaOperand<kTransposeB>::at(stage + b.offset, slice));
      }
    }
    mma_commit();
    mma_wait<1>();
    if (step > 0) release(previous_stage);
    previous_stage = position.stage;
    after_step(step);
  }
  return previous_stage;
}

template <int kBlocks>
__device__ __forceinline__ void finish_products(float (&sums)[kBlocks][kAccumulators]) {
  mma_wait<0>();
  for (auto& block : sums) pin_accumulators(block);
}

}  // namespace fv
