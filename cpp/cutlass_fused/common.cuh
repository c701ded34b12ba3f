// What the SM80 and SM90 CUTLASS kernels share.
#pragma once

#include <cutlass/array.h>
#include <cutlass/cutlass.h>
#include <cutlass/layout/matrix.h>
#include <cutlass/numeric_types.h>

#include "common/abi.h"
#include "common/gemm_params.h"

// A build for quantised weights defines their format's name.
#ifndef FV_FP8
#define FV_FP8 0
#endif

namespace fv::evt {

using float16 = cutlass::half_t;
using bfloat16 = cutlass::bfloat16_t;
using float32 = float;

using T = FV_DTYPE;
using Out = FV_OUT_DTYPE;
constexpr bool kIsFp8 = FV_FP8;
using Factor = std::conditional_t<kIsFp8, cutlass::float_e4m3_t, T>;  // of x and the weight
using WeightLayout =
    std::conditional_t<FV_TRANSPOSED_WEIGHT, cutlass::layout::RowMajor, cutlass::layout::ColumnMajor>;

constexpr bool kHasScale = FV_HAS_SCALE;
constexpr bool kHasResidual = FV_HAS_RESIDUAL;
constexpr int kAlignment = 16 / sizeof(Factor);
constexpr int kOutAlignment = 16 / sizeof(Out);
constexpr auto kRounding = cutlass::FloatRoundStyle::round_to_nearest;

// A scale or residual that differs between batches of rows makes this a batched GEMM with one weight.
// Each operand's batch_stride is set for those batches.
struct Params : GemmParams {
  int64_t batches;
#if FV_FP8
  // Each has a value for every row if its row_stride is 1, and otherwise one for all.
  Operand x_scale, weight_scale;
#endif

  int batch_rows() const { return m / batches; }
};

inline int64_t weight_stride(const GemmParams& params) {
  return FV_TRANSPOSED_WEIGHT ? params.weight.col_stride : params.weight.row_stride;
}

// The tree's node for activation(accumulator + bias).
template <class Fragment>
struct BiasActivation {
  CUTLASS_DEVICE Fragment operator()(Fragment values, const Fragment& bias) const {
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Fragment::kElements; ++i) {
      float value = values[i] + bias[i];
      activate_all<1>(static_cast<Activation>(FV_ACTIVATION), &value);
      values[i] = value;
    }
    return values;
  }
};

// The arguments of a tree are those of its children, then its own.
template <bool kPresent, class Parent, class Child, class Sibling>
auto join_if(const Child& child, const Sibling& sibling) {
  if constexpr (kPresent) {
    return typename Parent::Arguments{child, sibling, {}};
  } else {
    return child;
  }
}

inline void check(cutlass::Status status) {
  if (status != cutlass::Status::kSuccess) fail("CUTLASS: %s", cutlassGetStatusString(status));
}

}  // namespace fv::evt
