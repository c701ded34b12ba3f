// The tensor memory accelerator, for matrices. Loads fill what lies outside the matrix with zeros and stores
// drop it, so no kernel handles ragged edges itself.
#pragma once

#include <cuda.h>

#include "common/abi.h"
#include "native_fused/sm90/threads.cuh"

namespace fv {

constexpr int kSwizzledBytes = 128;

// What L2 fetches on a miss. `fetch_ahead` hides latency and costs traffic. Where rows straddle cache lines
// it costs up to a third more time, and whole lines do best.
inline CUtensorMapL2promotion promotion_for(int64_t row_bytes, bool fetch_ahead) {
  if (row_bytes % 128 != 0) return CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  return fetch_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_NONE;
}

// Looked up at run time, so that the library loads where there is no driver.
inline auto tensor_map_encoder() {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    if (function == nullptr) fail("%s", "the driver lacks cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  return encode;
}

// Sizes go from the innermost dimension outwards. Boxes that are 128 bytes wide are swizzled in shared
// memory; narrower ones are dense.
template <class Element, int kRank>
CUtensorMap encode_tensor_map(const Element* data, const cuuint64_t (&shape)[kRank],
                              const cuuint64_t (&stride_bytes)[kRank - 1], const cuuint32_t (&box)[kRank],
                              bool fetch_ahead) {
  const cuuint32_t steps[] = {1, 1, 1};
  const auto type = sizeof(Element) == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : sizeof(Element) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                           : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto swizzle =
      box[0] * sizeof(Element) == kSwizzledBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  const auto promotion = promotion_for(stride_bytes[0], fetch_ahead);
  CUtensorMap map;
  const CUresult status = tensor_map_encoder()(&map, type, kRank, const_cast<Element*>(data), shape,
                                               stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                               swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("cuTensorMapEncodeTiled failed with code %d", static_cast<int>(status));
  return map;
}

template <class Element>
CUtensorMap make_tensor_map(const Element* data, int64_t rows, int64_t cols, int64_t row_stride, int box_rows,
                            int box_cols, bool fetch_ahead = false) {
  return encode_tensor_map(data, {cuuint64_t(cols), cuuint64_t(rows)}, {row_stride * sizeof(Element)},
                           {cuuint32_t(box_cols), cuuint32_t(box_rows)}, fetch_ahead);
}

// How soon L2 may drop the lines of a transfer.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12F0000000000000 };

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// A matrix that is loaded some rows at a time. TMA fills rows beyond the matrix more slowly than it loads
// real ones, so the last box is cut to fit. The rest of its tile keeps stale values, whose sums are never
// stored.
struct RowBoxes {
  CUtensorMap whole, last;
  int whole_rows, rows;  // in whole boxes, and in all

  template <class Element>
  void describe(const Element* data, int m, int k, int64_t row_stride, int box_rows, bool fetch_ahead) {
    const auto map = [&](int height) {
      return make_tensor_map(data, m, k, row_stride, height, kSwizzledBytes / sizeof(Element), fetch_ahead);
    };
    rows = m;
    whole_rows = m - m % box_rows;
    if (whole_rows > 0) whole = map(box_rows);
    if (whole_rows < rows) last = map(rows - whole_rows);
  }

  __device__ const CUtensorMap& map_at(int row) const { return row < whole_rows ? whole : last; }

  __device__ void prefetch_maps() const {
    if (whole_rows > 0) prefetch_tensor_map(whole);
    if (whole_rows < rows) prefetch_tensor_map(last);
  }
};

// L2 is coherent, so this is safe even while an earlier kernel still writes the matrix.
__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, int row, int col) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(col), "r"(row));
}

__device__ __forceinline__ void tma_load(uint32_t destination, const CUtensorMap& map, int row, int col,
                                         Mbarrier done, Eviction eviction = Eviction::kNormal) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
      "l"(&map), "r"(col), "r"(row), "r"(done.address), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

// Delivers the box, and signals `done`, at the same offsets in each block of the mask.
__device__ __forceinline__ void tma_multicast(uint32_t destination, const CUtensorMap& map, int row, int col,
                                              Mbarrier done, uint16_t blocks,
                                              Eviction eviction = Eviction::kNormal) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::"
      "cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(destination),
      "l"(&map), "r"(col), "r"(row), "r"(done.address), "h"(blocks), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

// Each thread that wrote shared memory calls this before TMA reads it.
__device__ __forceinline__ void publish_to_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, int row, int col, uint32_t source,
                                          Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], %4;" ::"l"(
          &map),
      "r"(col), "r"(row), "r"(source), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's committed stores have read their source.
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace fv
