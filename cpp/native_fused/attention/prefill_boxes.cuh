// Copies of some rows of q, k or v, with zeros in place of the rest of the box.
//
// What follows a sequence in memory may hold NaN, which a weight of 0 would not hide. TMA fills with zeros
// only beyond a dimension's end, so a copy starts so near the end of a long dimension of rows that just the
// wanted ones are left. A second dimension takes that distance off again, by wrapping round 2^64, and a third
// moves the box to its batch and rows. The map's origin cannot take the distance off: a load faults if the
// origin lies in unmapped memory.
#pragma once

#include <numeric>

#include "native_fused/attention/prefill_config.cuh"
#include "native_fused/sm90/tma.cuh"

namespace fv::attention::prefill {

struct Extents {
  int batches, rows, heads, width;
};

constexpr int kLongRows = 1 << 30;
constexpr cuuint64_t kWrapBytes = 1ull << 34;  // kLongRows of these make 2^64

inline BoxMap make_box_map(const Heads& tensor, Extents extents, int box_rows, int box_heads) {
  // A dimension of one may come with any stride.
  const auto bytes = [](int64_t stride, int count, cuuint64_t otherwise) -> cuuint64_t {
    return count > 1 ? stride * sizeof(T) : otherwise;
  };
  const cuuint64_t row_bytes =
      bytes(tensor.row_stride, extents.rows, bytes(tensor.batch_stride, extents.batches, 16));
  const cuuint64_t batch_bytes = bytes(tensor.batch_stride, extents.batches, row_bytes);
  const cuuint64_t unit = std::gcd(row_bytes, batch_bytes);
  const cuuint64_t units = (extents.rows * row_bytes + (extents.batches - 1) * batch_bytes) / unit + 1;
  if (units > INT32_MAX || row_bytes >= kWrapBytes) fail("%s", "q, k or v reaches too far for a tensor map");
  const cuuint64_t shape[] = {cuuint64_t(extents.width), kLongRows, cuuint64_t(extents.heads), kLongRows + 1,
                              units};
  const cuuint64_t strides[] = {row_bytes, bytes(tensor.head_stride, extents.heads, 16),
                                kWrapBytes - row_bytes, unit};
  const cuuint32_t box[] = {kSlabWidth, cuuint32_t(box_rows), cuuint32_t(box_heads), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  BoxMap result = {{}, int(row_bytes / unit), int(batch_bytes / unit)};
  const CUresult status =
      tensor_map_encoder()(&result.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, tensor.data, shape, strides, box,
                           steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("cuTensorMapEncodeTiled failed with code %d", static_cast<int>(status));
  return result;
}

// All slabs of a box.
template <int kSlabBytes>
__device__ __forceinline__ void load_box(uint32_t destination, const BoxMap& map, Box box, Mbarrier done,
                                         Eviction eviction) {
  const int end = box.batch * map.batch_units + (box.rows.first + box.rows.count) * map.row_units;
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(destination + slab * kSlabBytes),
        "l"(&map.map), "r"(slab * kSlabWidth), "r"(kLongRows - box.rows.count), "r"(box.head), "r"(kLongRows),
        "r"(end), "r"(done.address), "l"(static_cast<uint64_t>(eviction))
        : "memory");
  }
}

}  // namespace fv::attention::prefill
