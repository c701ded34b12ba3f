// What the build's FV_ definitions say about a GEMM's operands, whichever kernel multiplies them.
#pragma once

#include "common/elements.cuh"
#include "common/epilogue.cuh"
#include "common/launch.cuh"
#include "native_fused/gemm/main_loop.cuh"

namespace fv {

using Input = FV_INPUT_DTYPE;                             // of x and the weights
using T = FV_DTYPE;                                       // of the epilogue's operands, and a 16-bit result
constexpr bool kTransposedWeight = FV_TRANSPOSED_WEIGHT;  // stored as [K, N]
constexpr bool kGated = FV_GATED;

// Shared memory starts or ends with this much room for barriers, which keeps the stages aligned.
constexpr int kBarrierBytes = 1024;

// A map of a weight, whose boxes hold `outputs` columns of the result and `depth` steps along K.
inline CUtensorMap make_weight_map(const GemmParams& gemm, const Operand& weight, int outputs, int depth,
                                   bool fetch_ahead) {
  const Input* data = weight.as<Input>();
  return kTransposedWeight
             ? make_tensor_map(data, gemm.k, gemm.n, weight.col_stride, depth, outputs, fetch_ahead)
             : make_tensor_map(data, gemm.n, gemm.k, weight.row_stride, outputs, depth, fetch_ahead);
}

}  // namespace fv
