// Adds up each token's rows under the router's weights, in the order of its choices, and then the residual.
//
// A thread has 8 columns of one token, and loads them from several rows at once.
#pragma once

#include "common/fp8.cuh"
#include "common/launch.cuh"
#include "native_fused/moe/routing.cuh"

namespace fv::moe {

constexpr int kSumThreads = 128;
constexpr int kSumCols = 8;

struct SumArguments {
  const void* rows;
  const int* row_of_pair;
  Operand shares, residual;  // there are no shares if the inputs have had them
  void* out;
  ScaleType share_type;
  int top_k, width, blocks_per_token;
  int has_aligned_residual;

  __device__ __forceinline__ float share(int64_t token, int choice) const {
    return kExtended && shares.data == nullptr ? 1.0f : load_share(shares, share_type, token, choice);
  }
};

template <class Row, class Out, int kChoicesAtOnce>
__global__ void __launch_bounds__(kSumThreads) sum_experts(const __grid_constant__ SumArguments args) {
  using Values = Packed<Out, kSumCols>;
  const int64_t token = blockIdx.x / args.blocks_per_token;
  const int col = (blockIdx.x % args.blocks_per_token * kSumThreads + threadIdx.x) * kSumCols;
  let_next_kernel_start();
  if (col >= args.width) return;

  float totals[kSumCols] = {};
  Values residual = {};
  for (int first = 0; first < args.top_k; first += kChoicesAtOnce) {
    // This kernel starts only after the first product has ended, so it may read these past L1 at once.
    int rows[kChoicesAtOnce];
    float shares[kChoicesAtOnce];
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      const int choice = min(first + i, args.top_k - 1);
      rows[i] = __ldcg(args.row_of_pair + token * args.top_k + choice);
      shares[i] = args.share(token, choice);
    }
    wait_for_previous_kernel();
    Packed<Row, kSumCols> loaded[kChoicesAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      if (first + i >= args.top_k || rows[i] == kNone) {
        shares[i] = 0;  // it may be NaN
      } else {
        const Row* source = static_cast<const Row*>(args.rows) + int64_t{rows[i]} * args.width + col;
        loaded[i] = *reinterpret_cast<const Packed<Row, kSumCols>*>(source);
      }
    }
    if (first == 0 && args.residual.data != nullptr) {
      const int64_t step = args.residual.col_stride;
      const Out* source = args.residual.as<Out>() + token * args.residual.row_stride + col * step;
      residual = args.has_aligned_residual
                     ? *reinterpret_cast<const Values*>(source)
                     : Values::gather([&](int i) { return source + i * step; }, [](int) { return true; });
    }
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      float values[kSumCols];
      loaded[i].unpack(values);
#pragma unroll
      for (int j = 0; j < kSumCols; ++j) totals[j] = fmaf(shares[i], values[j], totals[j]);
    }
  }
  float addends[kSumCols];
  residual.unpack(addends);
#pragma unroll
  for (int j = 0; j < kSumCols; ++j) totals[j] += addends[j];
  *reinterpret_cast<Values*>(static_cast<Out*>(args.out) + token * args.width + col) = Values::pack(totals);
}

template <class Row, class Out>
void launch_sum(SumArguments args, int tokens, cudaStream_t stream) {
  args.blocks_per_token = ceil_div(args.width, kSumThreads * kSumCols);
  args.has_aligned_residual = args.residual.has_aligned_rows<Out>(16);
  const DependentLaunch launch(grid_of(int64_t{tokens} * args.blocks_per_token), kSumThreads, 1, 0, stream);
  // With few choices, fewer registers let more threads have loads in flight.
  launch(args.top_k <= 2 ? sum_experts<Row, Out, 2> : sum_experts<Row, Out, 8>, args);
}

}  // namespace fv::moe
