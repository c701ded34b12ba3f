// The main loop for FP8 scales that change along K, on the ring of main_loop.cuh.
//
// The tensor cores sum one step at a time. That sum is scaled and added in fp32, so every sum takes a second
// register while its step runs.
#pragma once

#include "common/fp8.cuh"
#include "native_fused/gemm/main_loop.cuh"

namespace fv {

static_assert(kStepDepth<float8_e4m3fn> == kScaleSpan, "a step must have one scale");

// For each step, kCount scales that are the same in the four lanes of a quad.
//
// Those lanes each load one step's, and a batch of four steps is asked for while the one before is used. That
// hides the loads, takes any strides, and needs no shared memory, of which the largest tiles leave none.
template <int kCount>
class ScalesOfSteps {
 public:
  static constexpr int kBatch = 4;

  // load(i, step) gives a StoredScale.
  template <class Load>
  __device__ __forceinline__ void request(int first_step, int steps, Load&& load) {
    const int step = min(first_step + fresh_lane_index() % kBatch, steps - 1);
#pragma unroll
    for (int i = 0; i < kCount; ++i) coming_[i] = load(i, step);
  }

  // Call it for each step in turn, after request(0, ...).
  template <class Load>
  __device__ __forceinline__ void take(float (&scales)[kCount], int step, int steps, ScaleType type,
                                       Load&& load) {
    if (step % kBatch == 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) held_[i] = coming_[i].value(type);
      if (step + kBatch < steps) request(step + kBatch, steps, load);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) scales[i] = __shfl_sync(~0u, held_[i], step, kBatch);
  }

 private:
  StoredScale coming_[kCount];
  float held_[kCount] = {};
};

__device__ __forceinline__ void start_step(float (&products)[kAccumulators], uint32_t a, uint32_t b) {
  mma_begin();
  mma_replacing(products, MmaOperand<false>::at(a, 0), MmaOperand<false>::at(b, 0));
#pragma unroll
  for (int slice = 1; slice < kRowBytes / kMmaBytes; ++slice) {
    mma<float8_e4m3fn>(products, MmaOperand<false>::at(a, slice), MmaOperand<false>::at(b, slice));
  }
  mma_commit();
}

template <class Factors>
__device__ __forceinline__ void add_step(float (&sums)[kAccumulators], const float (&products)[kAccumulators],
                                         const Factors& factors, int block) {
#pragma unroll
  for (int i = 0; i < kAccumulators; ++i) sums[i] = fmaf(products[i], factors.of(block, i), sums[i]);
  pin_accumulators(sums);
}

// Adds `steps` steps of a @ b.T to the sums, each times factors_of(step).of(block, the sum's number).
//
// The tensor cores get no work from this warpgroup while it adds. Another must be there to fill the gaps.
template <int kBlocks, class FactorsOf, class Release, class AfterStep>
__device__ __forceinline__ void add_scaled_products(float (&sums)[kBlocks][kAccumulators], const Ring& ring,
                                                    RingPosition& position, int steps, StageTile<false> a,
                                                    StageTile<false> b, FactorsOf&& factors_of,
                                                    Release&& release, AfterStep&& after_step) {
  __builtin_assume(steps > 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, position.advance(ring.stages)) {
    const uint32_t stage = ring.address(position);
    ring.full[position.stage].wait(position.parity);
    decltype(factors_of(step)) factors;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float products[kAccumulators];
      start_step(products, stage + a.offset + block * kSquareBytes, stage + b.offset);
      if (block == 0) factors = factors_of(step);
      if (block == kBlocks - 1) after_step(step);
      mma_wait<0>();
      pin_accumulators(products);
      if (block == kBlocks - 1) release(position.stage);
      add_step(sums[block], products, factors, block);
    }
  }
}

// With one block, a third register fits for every sum. So this overload adds one step while the next runs.
template <class FactorsOf, class Release, class AfterStep>
__device__ __forceinline__ void add_scaled_products(float (&sums)[1][kAccumulators], const Ring& ring,
                                                    RingPosition& position, int steps, StageTile<false> a,
                                                    StageTile<false> b, FactorsOf&& factors_of,
                                                    Release&& release, AfterStep&& after_step) {
  struct Running {
    float products[kAccumulators];
    int stage;
  };
  const auto start = [&](Running& running) {
    ring.full[position.stage].wait(position.parity);
    start_step(running.products, ring.address(position) + a.offset, ring.address(position) + b.offset);
    running.stage = position.stage;
    position.advance(ring.stages);
  };
  const auto finish = [&](Running& running, int step, auto still_running) {
    const auto factors = factors_of(step);
    after_step(step);
    mma_wait<still_running>();
    pin_accumulators(running.products);
    release(running.stage);
    add_step(sums[0], running.products, factors, 0);
  };
  constexpr std::integral_constant<int, 0> kNone;
  constexpr std::integral_constant<int, 1> kOne;
  int step = 0;
  // ptxas serialises every wgmma if one is still running where a loop starts again.
#pragma unroll 1
  for (; step + 4 <= steps; step += 4) {
    Running even, odd;
    start(even), start(odd);
    finish(even, step, kOne), start(even);
    finish(odd, step + 1, kOne), start(odd);
    finish(even, step + 2, kOne), finish(odd, step + 3, kNone);
  }
#pragma unroll 1
  for (; step < steps; ++step) {
    Running last;
    start(last), finish(last, step, kNone);
  }
}

}  // namespace fv
