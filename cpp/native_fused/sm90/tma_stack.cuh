// The tensor memory accelerator, for a stack of matrices. A box never reaches into the next matrix.
#pragma once

#include "native_fused/sm90/tma.cuh"

namespace fv {

struct StackShape {
  int64_t matrices, rows, cols;
  int64_t matrix_stride, row_stride;  // in elements
};

// Its boxes are 128 bytes wide, and swizzled in shared memory.
template <class Element>
CUtensorMap make_stack_map(const Element* data, const StackShape& stack, int box_rows, bool fetch_ahead) {
  return encode_tensor_map(data, {cuuint64_t(stack.cols), cuuint64_t(stack.rows), cuuint64_t(stack.matrices)},
                           {stack.row_stride * sizeof(Element), stack.matrix_stride * sizeof(Element)},
                           {kSwizzledBytes / sizeof(Element), cuuint32_t(box_rows), 1}, fetch_ahead);
}

struct StackCorner {
  int matrix, row, col;
};

__device__ __forceinline__ void tma_load(uint32_t destination, const CUtensorMap& map, StackCorner at,
                                         Mbarrier done, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.matrix), "r"(done.address),
      "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

}  // namespace fv
