// The expert layer of a mixture of experts: a sort, two grouped products and each token's weighted sum. With
// FP8 weights, a launch before each product quantises its rows.
//
// The launches are chained by dependent launch, and the host never learns the routing.

#include "native_fused/moe/copy_rows.cuh"
#include "native_fused/moe/product.cuh"
#include "native_fused/moe/quantize.cuh"

namespace fv::moe {

// Makes the product's x FP8, with scales that are as fine along K as its weight's. Returns both scales.
template <class Element>
Scales quantize_x(GemmParams& gemm, const Operand& weight_scale, const Operand& target, float* scales,
                  const int* row_of_pair, cudaStream_t stream) {
  const bool is_by_group = weight_scale.col_stride != 0;
  const Operand x_scale = {scales, is_by_group ? ceil_div(gemm.k, kScaleSpan) : 1, is_by_group};
  launch_quantize<Element>({gemm.x, target, x_scale, gemm.m, gemm.k, row_of_pair}, stream);
  gemm.x = target;
  return {x_scale, weight_scale, weight_scale.batch_rows < gemm.weight.batch_rows ? 7 : 0};
}

void launch(const Params& params, void*, cudaStream_t stream) {
  Layer layer(params);
  const int pairs = layer.pairs;
  const Scratch& scratch = layer.scratch;
  const Tables& tables = scratch.tables;
  GemmParams &up = layer.up, &down = layer.down;
  Scales scales = {};

  layer.sort(stream);
  // Only the second product writes the results, so until then their place is free for a copy of x.
  if constexpr (kFp8) {
    float* x_scales = reinterpret_cast<float*>(scratch.results + int64_t{up.m} * up.k / 2);
    scales = quantize_x<T>(up, params.gate_up_scale, {scratch.results, up.k, 1}, x_scales, nullptr, stream);
  }
  if (params.copies_rows && pairs > kFewPairs) {
    DependentLaunch(pairs, kCopyThreads, 1, 0, stream)(copy_rows<T>, up.x, scratch.results,
                                                       tables.row_of_pair, params.top_k, params.width);
    up.x = {scratch.results, up.k, 1}, up.m = pairs;
    launch_product<UpOfCopiedRows>(layer, scales, stream);
  } else {
    launch_product<Up>(layer, scales, stream);
  }
  if constexpr (kFp8) {
    const Operand in_place = {scratch.hidden, 2 * int64_t{down.k}, 1};
    scales =
        quantize_x<T>(down, params.down_scale, in_place, scratch.hidden_scales, tables.row_of_pair, stream);
  }
  launch_product<Down>(layer, scales, stream);
  layer.sum(stream);
}

}  // namespace fv::moe

FV_DEFINE_LIBRARY(fv::moe::Params, fv::moe::launch)
