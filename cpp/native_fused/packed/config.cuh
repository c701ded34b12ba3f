// The sizes and arguments of one variant of the GEMMs on 4-bit weights, derived from its build's FV_
// definitions.
//
// A *panel* is two blocks of 64 weight rows, or for few tokens one: the tile of gemm/streaming_kernel.cuh.
// A *step* is 128 bytes of each row's codes, and a *turn* the part of that which one stage of x covers.
#pragma once

#include "native_fused/formats/int4.cuh"
#include "native_fused/formats/mxfp4.cuh"
#include "native_fused/gemm/streaming_config.cuh"
#include "native_fused/pipeline/widening_loop.cuh"

namespace fv::packed {

using streaming::kOutN;
using streaming::kTeams;
using Decoder = FV_DECODER<T, FV_SCALE_DTYPE, FV_ZEROS>;
constexpr int kGroupSize = FV_GROUP_SIZE;  // a row's one scale has a stride of 0, so it serves for any

// Two warpgroups share a tile, so each has as many blocks as that has panels.
constexpr int kPanels = FV_PANELS, kBlocks = kPanels;
constexpr int kConsumerWarps = 8;
constexpr int kTileTokens = kMmaN;
constexpr int kTileBlocks = streaming::kGroups * kPanels, kWeightBytes = kTileBlocks * kSquareBytes;

// Weights whose columns are stored in an order of their own each bring an x in that order.
constexpr bool kXPerWeight = FV_X_PER_WEIGHT;
constexpr int kXTiles = kXPerWeight && kGated ? 2 : 1;
// The tensor cores run dry at the end of a turn, so turns are as long as x's stages can be.
constexpr int kBoxes = kTileTokens <= 32 ? 4 : 2;
constexpr int kTurnDepth = kBoxes * kBoxDepth, kTurnsPerStep = kPackedBoxes / kBoxes;
constexpr int kXBoxBytes = kTileTokens * kRowBytes, kXTileBytes = kBoxes * kXBoxBytes;
constexpr int kXBytes = kXTiles * kXTileBytes;

static_assert(streaming::kGroups * kTeams == 2 && kTurnDepth % kGroupSize == 0 &&
              (kPanels == 1 || !kXPerWeight));

// A Job gives one for each of its weight maps, as `weight(index)`.
struct Weight {
  const Operand &x, &codes, &scale, &zeros;
  int n;
};

// One block of a tile: which weight it is of, and its first row there.
struct WeightBlock {
  int index, row;
};

// A stretch of K.
struct Span {
  int first_step, steps;

  __device__ int depth() const { return first_step * kPackedDepth; }
  __device__ int turns(int k) const {
    return min(steps * kTurnsPerStep, static_cast<uint32_t>(k - depth() + kTurnDepth - 1) / kTurnDepth);
  }
};

__host__ __device__ constexpr int steps_of(int k) { return (k - 1) / kPackedDepth + 1; }

template <class Job>
struct Operands {
  static constexpr int kWeights = std::extent_v<decltype(Job::weight_maps)>;

  RowBoxes xs[kXPerWeight ? kWeights : 1];
  Job job;

  template <class JobParams>
  void describe(const JobParams& params, bool fetch_ahead) {
    job.plan(params);
    const GemmParams& gemm = job.gemm();
    for (int i = 0; i < kWeights; ++i) {
      const Weight weight = job.weight(i);
      job.weight_maps[i] = make_tensor_map(weight.codes.as<uint32_t>(), weight.n, gemm.k / 8,
                                           weight.codes.row_stride, kMmaM, kRowBytes / 4, fetch_ahead);
      if (i > 0 && !kXPerWeight) continue;
      xs[i].describe(weight.x.as<T>(), gemm.m, gemm.k, gemm.x.row_stride, kTileTokens, fetch_ahead);
    }
  }

  __device__ const GemmParams& gemm() const { return job.gemm(); }

  __device__ WeightBlock block(int tile_col, int number) const {
    const TileWeights panel = job.weights_at(tile_col + number / 2 * kOutN);
    const int first = panel.maps - job.weight_maps;
    return {first + (kGated ? number % 2 : 0), panel.col + number % 2 * kMmaM % kOutN};
  }

  __device__ const RowBoxes& x(int tile_col, int number) const {
    return xs[kXPerWeight ? block(tile_col, number).index : 0];
  }

  __device__ void prefetch_maps() const {
    for (const CUtensorMap& map : job.weight_maps) prefetch_tensor_map(map);
    for (const RowBoxes& each : xs) each.prefetch_maps();
  }
};

struct Positions {
  RingPosition weights, x;
};

// The codes are an eighth or less of what a step of x is for as many rows, and they come from DRAM. So each
// has a ring and a loading thread of its own, and the weights run further ahead.
struct Rings {
  Ring weights, x;

  // Shared memory starts with the barriers.
  static __device__ Rings at(uint32_t shared, int weight_stages, int x_stages) {
    const Mbarrier first = {shared}, second = first[2 * weight_stages];
    const uint32_t stages = shared + kBarrierBytes;
    return {{stages, kWeightBytes, weight_stages, first, first[weight_stages]},
            {stages + weight_stages * kWeightBytes, kXBytes, x_stages, second, second[x_stages]}};
  }

  // For all of a block's threads.
  template <class Job>
  __device__ __forceinline__ void set_up(const Operands<Job>& operands, int warp) const {
    if (elect_one()) {
      if (warp == 0) weights.init(1, kConsumerWarps / kTeams), Mbarrier::publish_inits();
      if (warp == 1) x.init(1, kConsumerWarps / kTeams), Mbarrier::publish_inits();
      if (warp == 2) operands.prefetch_maps();
    }
    __syncthreads();
  }
};

}  // namespace fv::packed
