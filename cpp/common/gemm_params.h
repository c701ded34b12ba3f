// The arguments that all GEMM kernels share. Mirrors fused_vendor/backends/abi.py.
#pragma once

#include "common/activations.cuh"
#include "common/layout.h"

namespace fv {

// out = residual + scale * activation(x @ weight.T + bias), or when gated,
// out = activation(x @ weight.T + bias) * (x @ up_weight.T + up_bias).
struct GemmParams {
  int32_t m, n, k;
  Activation activation;
  int32_t gated;
  int32_t fp32_out;  // the residual always has the output's type
  Layout x, weight, up_weight, bias, up_bias, scale, residual, out;
};

// An absent operand is null.
template <class T>
struct GemmPointers {
  const T *x, *weight, *up_weight, *bias, *up_bias, *scale;
  const void* residual;
  void* out;

  // `pointers` holds the op's five tensors in the order of its signature, then the output.
  static GemmPointers from(const GemmParams& params, void* const* pointers) {
    const auto at = [&](int i) { return static_cast<const T*>(pointers[i]); };
    if (params.gated) return {at(0), at(1), at(2), at(3), at(4), nullptr, nullptr, pointers[5]};
    return {at(0), at(1), nullptr, at(2), nullptr, at(3), pointers[4], pointers[5]};
  }
};

}  // namespace fv
