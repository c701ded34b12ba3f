// The main loop for FP8, on the ring of ring.cuh. The dense, q/k/v and expert kernels all use it.
//
// The tensor cores cut every term of an FP8 sum to 13 bits below the largest, the running sum included, so
// terms of one sign lose more the longer it runs. Here they sum one step of K at a time. That partial sum is
// scaled and added in fp32, so every sum takes a second register while its step runs.
//
// A kernel brings its Scales:
//   scales.take(step, stage) gives the step's Factors. It is called while the step's first products run.
//   factors.add(sums, partial, block) adds one block's partial sums, each times its scales.
//   Scales::kLieInStage says that `add` still reads the stage.
//   Scales::kComeInBatches says that `take` does other work in each step of a batch, which is then unrolled.
#pragma once

#include "common/fp8.cuh"
#include "native_fused/pipeline/main_loop.cuh"
#include "native_fused/sm90/wgmma_widths.cuh"

namespace fv {

static_assert(kStepDepth<float8_e4m3fn> == kScaleSpan, "a step must have one scale");

constexpr int kBatchSteps = 4;

// The partial sums of kBlocks blocks of 64 rows, by kWidth columns.
template <int kBlocks, int kWidth>
struct PartialSums {
  float values[kBlocks][kWidth / 2];

  // Starts one step of a @ b.T, from a's block `first` on.
  __device__ __forceinline__ void start(MmaOperand<false> stage, StageTile<false> a, StageTile<false> b,
                                        int first) {
    mma_begin();
    static_for<kRowBytes / kMmaBytes>([&](auto slice) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        mma_in_fp8<(slice > 0)>(values[i],
                                stage.moved(a.offset + (first + i) * kSquareBytes + slice * kMmaBytes),
                                stage.moved(b.offset + slice * kMmaBytes));
      }
    });
    mma_commit();
  }

  template <int kStillRunning>
  __device__ __forceinline__ void wait() {
    mma_wait<kStillRunning>();
    for (auto& block : values) pin_accumulators<kWidth / 2>(block);
  }

  template <class Factors>
  __device__ __forceinline__ void add_to(float (*sums)[kAccumulators], const Factors& factors, int first) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      factors.add(sums[first + i], values[i], first + i);
      pin_accumulators<kWidth / 2>(sums[first + i]);
    }
  }
};

// Adds `steps` scaled steps of a @ b.T to the first kWidth columns of the sums. As start_products does, it
// releases every stage but the last, and returns that one. All products have ended by then. It calls
// after_step(step) at least for the first step of each batch.
//
// kSpare is how many registers the partial sums may take. If they hold two steps, one step is added while the
// next runs. Otherwise the tensor cores get no work from this warpgroup while it adds, and another must fill
// the gaps.
template <int kWidth, int kSpare, int kBlocks, class Scales, class Release, class AfterStep>
__device__ __forceinline__ int add_scaled_products(float (&sums)[kBlocks][kAccumulators], const Ring& ring,
                                                   RingPosition& position, int steps, StageTile<false> a,
                                                   StageTile<false> b, Scales& scales, Release&& release,
                                                   AfterStep&& after_step) {
  constexpr bool kOverlaps = !Scales::kLieInStage && kBlocks * kWidth <= kSpare;
  constexpr int kAtOnce = kBlocks * kWidth / 2 <= kSpare ? kBlocks : 1;
  using Partial = PartialSums<kAtOnce, kWidth>;
  __builtin_assume(steps > 0);
  int step = 0, last_stage = 0;
  const MmaOperand<false> first_stage = MmaOperand<false>::at(ring.first_stage, 0);
  const auto operand = [&] { return first_stage.moved_by_stages(position.stage, ring.stage_bytes); };
  // Tells the compiler which step of a batch this is.
  const auto in_batch = [&](int i) -> int { return step / uint32_t{kBatchSteps} * kBatchSteps + i; };

  if constexpr (kOverlaps) {
    struct Running {
      Partial partial;
      int stage;
    };
    const auto start = [&](Running& running) {
      ring.wait_until_full(position);
      running.partial.start(operand(), a, b, 0);
      running.stage = position.stage;
      position.advance(ring.stages);
    };
    const auto finish = [&](Running& running, int i) {
      const bool ends_batch = i == kBatchSteps - 1;
      const auto factors = scales.take(in_batch(i), 0);
      if (i == 0) after_step(step);
      ends_batch ? running.partial.template wait<0>() : running.partial.template wait<1>();
      if (!ends_batch || step + kBatchSteps < steps) release(running.stage);
      running.partial.add_to(sums, factors, 0);
      last_stage = running.stage;
    };
    // ptxas serialises every wgmma if one is still running where a loop starts again.
#pragma unroll 1
    for (; step + kBatchSteps <= steps; step += kBatchSteps) {
      Running even, odd;
      start(even), start(odd);
      finish(even, 0), start(even);
      finish(odd, 1), start(odd);
      finish(even, 2), finish(odd, 3);
    }
    if (step == steps) return last_stage;
  }

  // Adding a partial sum takes nearly as long as the other warpgroup's products. So all else, the wait for
  // the next stage too, is done while this warpgroup's own products run.
  MmaOperand<false> stage = operand();
  ring.wait_until_full(position);
  const auto add_step = [&](int step, bool calls_back, bool has_next) {
    const RingPosition now = position;
    decltype(scales.take(0, 0)) factors;
#pragma unroll
    for (int first = 0; first < kBlocks; first += kAtOnce) {
      const bool ends_step = first + kAtOnce == kBlocks;
      Partial partial;
      partial.start(stage, a, b, first);
      if (first == 0) {
        factors = scales.take(step, ring.address(now));
        if (Scales::kComeInBatches) __syncwarp();  // keeps most of that work ahead of the wait
      }
      if (ends_step) {
        if (calls_back) after_step(step);
        position.advance(ring.stages);
        stage = operand();
        if (has_next) ring.wait_until_full(position);
      }
      partial.template wait<0>();
      if (ends_step && has_next && !Scales::kLieInStage) release(now.stage);
      partial.add_to(sums, factors, first);
    }
    if (has_next && Scales::kLieInStage) __syncwarp(), release(now.stage);
    last_stage = now.stage;
  };
  if constexpr (Scales::kComeInBatches && !kOverlaps) {
#pragma unroll 1
    for (; step + kBatchSteps <= steps; step += kBatchSteps) {
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i)
        add_step(in_batch(i), i == 0, i < kBatchSteps - 1 || step + kBatchSteps < steps);
    }
    if (step == steps) return last_stage;
  }
#pragma unroll 1
  do {
    add_step(step, true, step + 1 < steps);
  } while (++step < steps);
  return last_stage;
}

}  // namespace fv
