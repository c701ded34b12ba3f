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
  const cuuint64_t shape[] = {cuuint64_t(stack.cols), cuuint64_t(stack.rows), cuuint64_t(stack.matrices)};
  const cuuint64_t stride_bytes[] = {stack.row_stride * sizeof(Element),
                                     stack.matrix_stride * sizeof(Element)};
  const cuuint32_t box[] = {kSwizzledBytes / sizeof(Element), cuuint32_t(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const auto type = sizeof(Element) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  const CUresult status =
      tensor_map_encoder()(&map, type, 3, const_cast<Element*>(data), shape, stride_bytes, box, steps,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           promotion_for(stride_bytes[0], fetch_ahead), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("cuTensorMapEncodeTiled failed with code %d", static_cast<int>(status));
  return map;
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
