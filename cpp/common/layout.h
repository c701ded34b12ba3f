// Where an operand's elements lie. Mirrors fused_vendor/backends/abi.py.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace fv {

// Rows come in batches of `batch_rows`, which lets an operand broadcast along a middle dimension.
// A plain matrix has batch_rows == 0. Strides count elements.
struct Layout {
  int64_t row_stride;
  int64_t col_stride;
  int64_t batch_rows;
  int64_t batch_stride;

  __host__ __device__ int64_t row_offset(uint32_t row) const {
    if (batch_rows == 0) return row * row_stride;
    const uint32_t batch = row / static_cast<uint32_t>(batch_rows);
    return batch * batch_stride + (row - batch * batch_rows) * row_stride;
  }
};

}  // namespace fv
