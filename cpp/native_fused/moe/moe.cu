// The expert layer of a mixture of experts: a sort, two grouped products and each token's weighted sum. With
// FP8 weights, a launch before each product quantises its rows.
//
// The launches are chained by dependent launch, and the host never learns the routing.

#include "native_fused/moe/copy_rows.cuh"
#include "native_fused/moe/product.cuh"
#include "native_fused/moe/quantize.cuh"
#include "native_fused/moe/sort.cuh"
#include "native_fused/moe/sum.cuh"

namespace fv::moe {

// fused_vendor/backends/native/moe.py fills this in. A weight or its scale has a batch for each expert.
struct Params {
  int32_t tokens, top_k, experts, width, inner;
  Activation activation;
  int32_t has_wide_ids;
  int32_t share_type;  // a ScaleType
  int32_t fp32_out, sm_count, copies_rows;
  Operand x, gate_up, down, expert_ids, expert_weights, residual, gate_up_scale, down_scale;
  void *out, *scratch;
};

// For each pair it has a row of each product's result, 32 bytes for the tables, and the hidden row's scales.
struct Scratch {
  T *results, *hidden;
  Tables tables;
  float* hidden_scales;

  Scratch(const Params& params, int64_t pairs) {
    results = static_cast<T*>(params.scratch);
    hidden = results + pairs * params.width;
    tables.groups = reinterpret_cast<Group*>(hidden + pairs * params.inner);
    tables.token_of_row = reinterpret_cast<int*>(tables.groups + pairs);
    tables.row_of_pair = tables.token_of_row + pairs;
    tables.row_tiles = tables.row_of_pair + pairs;
    hidden_scales = reinterpret_cast<float*>(tables.groups + 2 * pairs);
  }
};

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
  const int pairs = params.tokens * params.top_k;
  const Routing routing = {params.expert_ids, params.has_wide_ids, pairs, params.top_k, params.experts};
  const Scratch scratch(params, pairs);
  const Tables& tables = scratch.tables;
  const auto product = [&](const Operand& x, const Operand& weight, T* out, int m, int n, int k) {
    GemmParams gemm = {};
    gemm.m = m, gemm.n = n, gemm.k = k;
    gemm.activation = params.activation, gemm.sm_count = params.sm_count;
    gemm.x = x, gemm.weight = weight, gemm.out = {out, n, 1};
    return gemm;
  };
  GemmParams up =
      product(params.x, params.gate_up, scratch.hidden, params.tokens, params.inner, params.width);
  GemmParams down = product(up.out, params.down, scratch.results, pairs, params.width, params.inner);
  Scales scales = {};

  if (pairs > kFewPairs) launch_sort(routing, tables, stream);
  // Only the second product writes the results, so until then their place is free for a copy of x.
  if constexpr (kFp8) {
    float* x_scales = reinterpret_cast<float*>(scratch.results + int64_t{up.m} * up.k / 2);
    scales = quantize_x<T>(up, params.gate_up_scale, {scratch.results, up.k, 1}, x_scales, nullptr, stream);
  }
  if (params.copies_rows && pairs > kFewPairs) {
    DependentLaunch(pairs, kCopyThreads, 1, 0, stream)(copy_rows<T>, up.x, scratch.results,
                                                       tables.row_of_pair, params.top_k, params.width);
    up.x = {scratch.results, up.k, 1}, up.m = pairs;
    launch_product<UpOfCopiedRows>(up, scales, routing, tables, stream);
  } else {
    launch_product<Up>(up, scales, routing, tables, stream);
  }
  if constexpr (kFp8) {
    const Operand in_place = {scratch.hidden, 2 * int64_t{down.k}, 1};
    scales =
        quantize_x<T>(down, params.down_scale, in_place, scratch.hidden_scales, tables.row_of_pair, stream);
  }
  launch_product<Down>(down, scales, routing, tables, stream);
  const SumArguments sum = {scratch.results, tables.row_of_pair, params.expert_weights,
                            params.residual, params.out,         static_cast<ScaleType>(params.share_type),
                            params.top_k,    params.width};
  (params.fp32_out ? launch_sum<T, float> : launch_sum<T, T>)(sum, params.tokens, stream);
}

}  // namespace fv::moe

FV_DEFINE_LIBRARY(fv::moe::Params, fv::moe::launch)
