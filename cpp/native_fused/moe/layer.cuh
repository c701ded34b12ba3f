// A call of the expert layer, as the libraries of moe.cu and streaming.cu both take it.
#pragma once

#include "native_fused/moe/sort.cuh"
#include "native_fused/moe/sum.cuh"

namespace fv::moe {

using T = FV_DTYPE;  // of x, and of both products' results

// What `extended_moe` does to the gate and up sums between their biases and the activation.
struct GateOptions {
  float limit;  // infinite if the call has none
  float up_offset;

  // fminf and fmaxf would turn NaN into the limit.
  __device__ __forceinline__ void apply(float& gate, float& up) const {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(limit));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(limit));
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(-limit));
    up += up_offset;
  }
};

// fused_vendor/backends/native/moe.py fills this in. A weight and its parts have a batch for each expert.
struct Params {
  int32_t tokens, top_k, experts, width, inner;
  Activation activation;
  int32_t has_wide_ids;
  int32_t share_type;  // a ScaleType
  int32_t fp32_out, sm_count, copies_rows;
  int32_t weights_on_input;
  GateOptions gate;
  Operand x, gate_up, down, expert_ids, expert_weights, residual;
  Operand gate_up_scale, down_scale, gate_up_zeros, down_zeros;
  Operand gate_up_bias, down_bias;   // with a row for each expert
  void *gate_up_order, *down_order;  // always null: the operators of int4 pass them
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
#if FV_EXTENDED
    tables.share_of_row = reinterpret_cast<float*>(tables.row_tiles + pairs);
#endif
    hidden_scales = reinterpret_cast<float*>(tables.groups + 2 * pairs);
  }
};

// The two products, and the launches before and after them.
struct Layer {
  const Params& params;
  const int pairs;
  const Scratch scratch;
  Routing routing;
  GemmParams up, down;

  explicit Layer(const Params& given)
      : params(given),
        pairs(given.tokens * given.top_k),
        scratch(given, pairs),
        routing{given.expert_ids, given.has_wide_ids, pairs, given.top_k, given.experts},
        up(product(given.x, given.gate_up, scratch.hidden, given.tokens, given.inner, given.width)),
        down(product(up.out, given.down, scratch.results, pairs, given.width, given.inner)) {
    up.bias = given.gate_up_bias, down.bias = given.down_bias;
#if FV_EXTENDED
    routing.share_type = static_cast<ScaleType>(given.share_type);
    if (given.weights_on_input) routing.input_shares = given.expert_weights;
#endif
  }

  void sort(cudaStream_t stream) const {
    if (pairs > kFewPairs) launch_sort(routing, scratch.tables, stream);
  }

  void sum(cudaStream_t stream) const {
    const Operand shares = params.weights_on_input ? Operand{} : params.expert_weights;
    const SumArguments args = {scratch.results, scratch.tables.row_of_pair,
                               shares,          params.residual,
                               params.out,      static_cast<ScaleType>(params.share_type),
                               params.top_k,    params.width};
    (params.fp32_out ? launch_sum<T, float> : launch_sum<T, T>)(args, params.tokens, stream);
  }

 private:
  GemmParams product(const Operand& x, const Operand& weight, T* out, int m, int n, int k) const {
    GemmParams gemm = {};
    gemm.m = m, gemm.n = n, gemm.k = k;
    gemm.activation = params.activation, gemm.sm_count = params.sm_count;
    gemm.x = x, gemm.weight = weight, gemm.out = {out, n, 1};
    return gemm;
  }
};

}  // namespace fv::moe
