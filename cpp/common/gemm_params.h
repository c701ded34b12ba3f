// The arguments that all GEMM kernels share. fused_vendor/backends/abi.py fills them in.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "common/activations.cuh"
#include "common/fp8.cuh"

namespace fv {

// A matrix, or a vector that every row shares. Strides count elements.
//
// Rows may come in batches of `batch_rows`, which lets an operand broadcast along a middle dimension.
struct Operand {
  void* data;  // null if the call has no such operand
  int64_t row_stride, col_stride;
  int64_t batch_rows, batch_stride;  // zero for a plain matrix

  __host__ __device__ int64_t row_offset(uint32_t row) const {
    if (batch_rows == 0) return row * row_stride;
    const uint32_t batch = row / static_cast<uint32_t>(batch_rows);
    return batch * batch_stride + (row - batch * batch_rows) * row_stride;
  }

  template <class Element>
  __host__ __device__ Element* as() const {
    return static_cast<Element*>(data);
  }

  template <class Element>
  __device__ Element* at(int row, int col) const {
    return as<Element>() + row_offset(row) + col * col_stride;
  }

  // Whether each row is contiguous and starts on a multiple of `bytes`. An absent operand passes.
  template <class Element>
  bool has_aligned_rows(int bytes) const {
    const uintptr_t starts =
        reinterpret_cast<uintptr_t>(data) | (row_stride | batch_stride) * sizeof(Element);
    return data == nullptr || (col_stride == 1 && starts % bytes == 0);
  }
};

// out = epilogue(x @ weight.T), where x is [m, k] and the weight is [n, k]. See epilogue.cuh.
struct GemmParams {
  int32_t m, n, k;
  Activation activation;
  int32_t fp32_out;
  int32_t sm_count;
  // The build lists their names, which are those of GemmProblem's operands: x, weight, out, bias and so on.
  Operand FV_GEMM_OPERANDS;
#if FV_SCALED
  // Of FP8 operands, with a stride of 0 along a dimension that they lack. x's are fp32.
  Operand x_scale, weight_scale, up_weight_scale;
  ScaleType weight_scale_type;  // of both weights
#endif
};

}  // namespace fv
