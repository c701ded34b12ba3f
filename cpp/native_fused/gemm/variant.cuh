// What the build's FV_ definitions say about a GEMM's operands, whichever kernel multiplies them.
#pragma once

#include "common/elements.cuh"
#include "common/epilogue.cuh"
#include "common/launch.cuh"
#include "native_fused/pipeline/main_loop.cuh"

namespace fv {

using Input = FV_INPUT_DTYPE;                             // of the weights
using T = FV_DTYPE;                                       // of the epilogue's operands, and a 16-bit result
constexpr bool kTransposedWeight = FV_TRANSPOSED_WEIGHT;  // stored as [K, N]
constexpr bool kGated = FV_GATED;

#if FV_SCALED
using XInput = FV_X_DTYPE;
// Whether the main loop applies an operand's FP8 scale to each step. Otherwise the epilogue applies it once.
constexpr bool kXByStep = FV_X_BY_STEP;
constexpr bool kWeightsByStep = FV_WEIGHTS_BY_STEP;
// x's scale comes last: it may be so large that a sum would overflow without the weight's.
using GemmEpilogue = Epilogue<kGated, false, PartIf<!kWeightsByStep, ApplyWeightScale>,
                              PartIf<!kWeightsByStep && kGated, ApplyUpWeightScale>,
                              PartIf<!kXByStep && sizeof(XInput) == 1, ApplyXScale>>;

__device__ __forceinline__ const Operand& weight_scale(const GemmParams& gemm, bool is_up) {
  return is_up ? gemm.up_weight_scale : gemm.weight_scale;
}

// Columns past the matrix repeat its last one.
__device__ __forceinline__ int64_t block_scale_index(const GemmParams& gemm, bool is_up, int col, int step) {
  const Operand& scales = weight_scale(gemm, is_up);
  return static_cast<uint32_t>(min(col, gemm.n - 1)) / kScaleSpan * scales.row_stride +
         step * scales.col_stride;
}

__device__ __forceinline__ StoredScale load_block_scale(const GemmParams& gemm, bool is_up, int col,
                                                        int step) {
  return StoredScale::load(weight_scale(gemm, is_up).data, block_scale_index(gemm, is_up, col, step),
                           gemm.weight_scale_type);
}
#else
using XInput = Input;
constexpr bool kXByStep = false, kWeightsByStep = false;
using GemmEpilogue = Epilogue<kGated>;
#endif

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

// Where a tile's weights are.
struct TileWeights {
  const CUtensorMap* maps;  // an up weight's comes second
  int col;
};

// What both kernels' jobs for a single product have in common.
struct OneProduct {
  CUtensorMap weight_maps[kGated ? 2 : 1];
  GemmParams params;

  // Its x, m and k hold for the whole job.
  __host__ __device__ const GemmParams& gemm() const { return params; }
  __host__ __device__ int columns() const { return params.n; }
  __device__ TileWeights weights_at(int col) const { return {weight_maps, col}; }

  void map_weights(int outputs, int depth, bool fetch_ahead) {
    weight_maps[0] = make_weight_map(params, params.weight, outputs, depth, fetch_ahead);
    if (kGated) weight_maps[kGated] = make_weight_map(params, params.up_weight, outputs, depth, fetch_ahead);
  }
};

}  // namespace fv
