// A mixture's router for few tokens, in one launch: the RMSNorm, the logits, and the choice of experts.
//
// Its time is that of a few dependent trips to L2, so it makes as few as it can. A cluster takes one token,
// and its blocks share the experts. A thread takes eight features of x, and of many experts at once, all
// asked for together. The norm commutes with the product, so one sum over the block gives both the logits and
// the row's squares. The blocks send their logits to the first, and write the normalised row, which the
// experts read.

#include "common/launch.cuh"
#include "native_fused/gemm/input_norm.cuh"
#include "native_fused/moe/top_experts.cuh"

namespace fv::router {

using T = FV_DTYPE;
using NormWeight = FV_X_NORM_DTYPE;
using Piece = Packed<T, 8>;
constexpr int kPerLane = FV_EXPERTS_PER_LANE;
constexpr int kAtOnce = FV_EXPERTS_AT_ONCE;  // a power of two
constexpr int kMostWarps = 16;
constexpr int kMostPerBlock = 32 * kPerLane / 2;  // a cluster has at least two blocks

// All rows are contiguous, and start and end on 16 bytes.
struct Params {
  Choices choices;
  InputNorm norm;
  const T *x, *weight, *bias;
  T* normed;
  int64_t x_stride, weight_stride, bias_stride;
  int32_t k, blocks;  // of a cluster
};

struct Shared {
  uint64_t barrier;
  float logits[32 * kPerLane];  // only in a cluster's first block
  float squares[kMostWarps];
  float sums[kMostWarps][kMostPerBlock];
};

// Eight of a row's features as they are stored, with the norm's weight for them.
struct Features {
  Piece x;
  Packed<NormWeight, 8> weights;

  static __device__ __forceinline__ Features load(const Params& params, int token, int piece) {
    const auto* weights = static_cast<const Packed<NormWeight, 8>*>(params.norm.weight);
    return {reinterpret_cast<const Piece*>(params.x + token * params.x_stride)[piece],
            weights == nullptr ? Packed<NormWeight, 8>{} : weights[piece]};
  }

  // Gives x * scale * the norm's weight, and returns the sum of x's squares.
  __device__ __forceinline__ float weigh(const InputNorm& norm, float scale, float (&values)[8]) const {
    float factors[8], squares = 0;
    x.unpack(values), weights.unpack(factors);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      squares = fmaf(values[i], values[i], squares);
      values[i] = values[i] * scale * (norm.weight == nullptr ? 1 : factors[i] + norm.weight_offset);
    }
    return squares;
  }
};

// Sums each value over the warp. At each step a lane hands half of its values to a partner, so the total of
// value i ends in the lanes from i * 32 / kCount on.
template <int kCount, int kDistance = 16>
__device__ __forceinline__ float sum_each(const float (&values)[kCount]) {
  if constexpr (kDistance == 0) {
    return values[0];
  } else {
    constexpr int kKept = (kCount + 1) / 2;
    const bool keeps_upper = lane_index() & kDistance;
    float kept[kKept];
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      const float lower = values[i], upper = values[i + kCount / 2];
      kept[i] = (keeps_upper ? upper : lower) + __shfl_xor_sync(~0u, keeps_upper ? lower : upper, kDistance);
    }
    return sum_each<kKept, kDistance / 2>(kept);
  }
}

// This block's experts.
struct Share {
  int first, count;

  __device__ const Piece* row(const Params& params, int expert) const {
    return reinterpret_cast<const Piece*>(params.weight + (first + expert) * params.weight_stride);
  }
};

__device__ __forceinline__ void prefetch_weights(const Params& params, Share share) {
  for (int col = 32 * threadIdx.x; params.norm.weight != nullptr && col < params.k; col += 32 * blockDim.x)
    prefetch_to_l2(static_cast<const NormWeight*>(params.norm.weight) + col);
  if (params.bias != nullptr && threadIdx.x < share.count)
    prefetch_to_l2(params.bias + (share.first + threadIdx.x) * params.bias_stride);
  const int lines = ceil_div(params.k, 64);
  for (int line = threadIdx.x; line < share.count * lines; line += blockDim.x)
    prefetch_to_l2(share.row(params, line / lines) + line % lines * 8);
}

// Leaves each warp's sums of the products, and of x's squares.
__device__ __forceinline__ void multiply(const Params& params, int token, Share share, int warp,
                                         Shared& shared) {
  // A block with no experts needs the squares too.
  for (int first = 0; first < max(1, share.count); first += kAtOnce) {
    float sums[kAtOnce] = {}, squares = 0;
#pragma unroll 1
    for (int piece = threadIdx.x; piece < params.k / 8; piece += blockDim.x) {
      const Features features = Features::load(params, token, piece);
      Piece rows[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        rows[i] = first + i < share.count ? share.row(params, first + i)[piece] : Piece{};
      float values[8], weights[8];
      squares += features.weigh(params.norm, 1, values);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        rows[i].unpack(weights);
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[i] = fmaf(values[j], weights[j], sums[i]);
      }
    }
    const float total = sum_each(sums);
    const int expert = first + lane_index() / (32 / kAtOnce);
    if (lane_index() % (32 / kAtOnce) == 0 && expert < share.count) shared.sums[warp][expert] = total;
    squares = sum_of_warp(squares);
    if (lane_index() == 0) shared.squares[warp] = squares;
  }
}

__global__ void __launch_bounds__(32 * kMostWarps) route(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Mbarrier arrived = {shared_address(&shared.barrier)};
  const int token = blockIdx.x / params.blocks, rank = blockIdx.x % params.blocks;
  const int warp = warp_index(), warps = blockDim.x / 32, experts = params.choices.experts;
  const int first = experts * rank / params.blocks;
  const Share share = {first, experts * (rank + 1) / params.blocks - first};

  if (rank == 0 && threadIdx.x == 0) {
    arrived.init(1);
    Mbarrier::publish_inits();
    arrived.arrive_expecting(experts * sizeof(float));
  }
  __syncwarp();
  cluster_arrive_relaxed();
  if (token == 0) prefetch_weights(params, share);
  __syncwarp();
  cluster_wait();
  wait_for_previous_kernel();
  let_next_kernel_start();

  // There is a thread for each of the block's experts.
  const bool has_bias = params.bias != nullptr && threadIdx.x < share.count;
  const T bias = has_bias ? params.bias[(share.first + threadIdx.x) * params.bias_stride] : T{};
  multiply(params, token, share, warp, shared);
  __syncthreads();

  float squares = 0, sum = 0;
#pragma unroll
  for (int i = 0; i < kMostWarps; ++i) {
    squares += i < warps ? shared.squares[i] : 0;
    sum += i < warps && threadIdx.x < share.count ? shared.sums[i][threadIdx.x] : 0;
  }
  const float inverse_rms = params.norm.inverse_rms(squares, params.k);
  if (threadIdx.x < share.count) {
    const float logit = fmaf(sum, inverse_rms, widen(bias));
    send_to_block(shared_address(shared.logits + share.first + threadIdx.x), logit, arrived, 0);
  }

  if (rank > 0) {
    Piece* normed = reinterpret_cast<Piece*>(params.normed + int64_t{token} * params.k);
    const int step = (params.blocks - 1) * blockDim.x;
    for (int piece = (rank - 1) * blockDim.x + threadIdx.x; piece < params.k / 8; piece += step) {
      float values[8];
      Features::load(params, token, piece).weigh(params.norm, inverse_rms, values);
      normed[piece] = Piece::pack(values);
    }
  } else if (warp == 0) {
    __syncwarp();
    arrived.wait(0);
    // The logits are rounded, as they are where they go through memory.
    choose_experts<T, kPerLane>(params.choices, token,
                                [&](int expert) { return narrow<T>(shared.logits[expert]); });
  }
}

void launch(const Params& params, void*, cudaStream_t stream) {
  const int needed = max(params.k / 8, static_cast<int>(ceil_div(params.choices.experts, params.blocks)));
  const int threads = 32 * lesser(kMostWarps, ceil_div(needed, 32));
  const dim3 grid = grid_of(int64_t{params.choices.tokens} * params.blocks);
  DependentLaunch(grid, threads, params.blocks, sizeof(Shared), stream)(route, params);
}

}  // namespace fv::router

FV_DEFINE_LIBRARY(fv::router::Params, fv::router::launch)
