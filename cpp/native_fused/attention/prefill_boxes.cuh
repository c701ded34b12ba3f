// Copies of some rows of q, k or v, with zeros in place of the rest of the box.
//
// What follows a sequence in memory may hold NaN, which a weight of 0 would not hide. TMA fills with zeros
// only beyond a dimension's end, so the map has two dimensions that both step by one row. The first is as
// long as a box, and a copy starts so far into it that just the wanted rows are left. The second moves the
// box to those rows. The map's origin lies a box before the data, where nothing is ever read.
#pragma once

#include "native_fused/attention/prefill_config.cuh"
#include "native_fused/sm90/tma.cuh"

namespace fv::attention::prefill {

struct Extents {
  int batches, rows, heads, width;
};

inline CUtensorMap make_box_map(const Heads& tensor, Extents extents, int box_rows, int box_heads) {
  // A dimension of one may come with any stride.
  const auto bytes = [](int64_t stride, int count) -> cuuint64_t {
    return count > 1 ? stride * sizeof(T) : 16;
  };
  const cuuint64_t row_bytes = bytes(tensor.row_stride, extents.rows);
  const cuuint64_t shape[] = {cuuint64_t(extents.width), cuuint64_t(box_rows), cuuint64_t(extents.rows) + 1,
                              cuuint64_t(extents.heads), cuuint64_t(extents.batches)};
  const cuuint64_t strides[] = {row_bytes, row_bytes, bytes(tensor.head_stride, extents.heads),
                                bytes(tensor.batch_stride, extents.batches)};
  const cuuint32_t box[] = {kSlabWidth, cuuint32_t(box_rows), 1, cuuint32_t(box_heads), 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  void* origin = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(tensor.data) - box_rows * row_bytes);
  CUtensorMap map;
  const CUresult status =
      tensor_map_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, origin, shape, strides, box, steps,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("cuTensorMapEncodeTiled failed with code %d", static_cast<int>(status));
  return map;
}

struct Box {
  int batch, head;
  Span rows;  // at most a box of them
};

// All slabs of a box.
template <int kSlabBytes>
__device__ __forceinline__ void load_box(uint32_t destination, const CUtensorMap& map, int box_rows, Box box,
                                         Mbarrier done, Eviction eviction) {
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination + slab * kSlabBytes),
        "l"(&map), "r"(slab * kSlabWidth), "r"(box_rows - box.rows.count),
        "r"(box.rows.first + box.rows.count), "r"(box.head), "r"(box.batch), "r"(done.address),
        "l"(static_cast<uint64_t>(eviction))
        : "memory");
  }
}

}  // namespace fv::attention::prefill
