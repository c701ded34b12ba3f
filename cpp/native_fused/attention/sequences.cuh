// Where a sequence's queries and keys lie. Offsets, counts and page numbers come from the GPU's memory, so
// they are clamped here and nothing else need doubt them. Before wait_for_previous_kernel(), only peek.
#pragma once

#include "native_fused/attention/params.h"

namespace fv::attention {

__device__ __forceinline__ int clamped(int value, int low, int high) { return max(low, min(value, high)); }

struct Span {
  int first, count;
};

// A *peek* comes while the previous kernel may still be writing, so it must steer nothing but a prefetch. It
// stays out of L1, where a later load could find it.
template <bool kPeeks>
__device__ __forceinline__ int read(const int32_t* pointer) {
  if constexpr (!kPeeks) return *pointer;
  int value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(pointer));
  return value;
}

template <bool kPeeks>
__device__ __forceinline__ Span span_of(const int32_t* offsets, int index, int rows) {
  const int given = read<kPeeks>(offsets + index), end = read<kPeeks>(offsets + index + 1);
  const int first = clamped(given, 0, rows);
  return {first, clamped(end, first, rows) - first};
}

struct Sequence {
  int index;
  Span queries, keys;  // rows of their batch; paged keys start at 0, and are found through the table

  template <bool kPeeks = false>
  static __device__ Sequence at(const Params& params, int index) {
    if constexpr (kLayout == Layout::dense) return {index, {0, params.query_rows}, {0, params.key_rows}};
    const Span queries = span_of<kPeeks>(params.query_offsets, index, params.query_rows);
    if constexpr (kLayout == Layout::packed)
      return {index, queries, span_of<kPeeks>(params.key_offsets, index, params.key_rows)};
    const int keys = read<kPeeks>(params.key_counts + index);
    return {index, queries, {0, clamped(keys, 0, params.table_width * params.key_rows)}};
  }

  // Of q and the result, and of k and v unless they are paged.
  __device__ int batch() const { return kLayout == Layout::dense ? index : 0; }

  // The key that a query lines up with. It may lie outside the keys.
  __device__ int own_key(int query) const {
    return kLayout == Layout::dense ? query : query + keys.count - queries.count;
  }

  // The keys that any of these queries sees, but for a mask.
  __device__ Span keys_seen(const Params& params, Span some_queries) const {
    const int own = own_key(some_queries.first);
    const int first = clamped(own - params.left, 0, keys.count);
    return {first, clamped(own + some_queries.count + params.right, first, keys.count) - first};
  }
};

// `slot` must be less than the table's width.
__device__ __forceinline__ int page_of(const Params& params, int sequence, int slot) {
  return clamped(params.table[sequence * params.table_stride + slot], 0, params.pages - 1);
}

// There must be sinks.
__device__ __forceinline__ float sink_of(const Params& params, int head) {
  if (params.has_float_sinks) return static_cast<const float*>(params.sinks)[head];
  return widen(static_cast<const T*>(params.sinks)[head]);
}

// `threads` threads call this together, each with its own number.
__device__ __forceinline__ void clear_results(const Params& params, int batch, Span rows, Span heads,
                                              int thread, int threads) {
  const int pieces = params.width / 8, row_pieces = heads.count * pieces;
  // A warp takes a row at a time.
#pragma unroll 1
  for (int row = thread / 32; row < rows.count; row += threads / 32) {
#pragma unroll 1
    for (int piece = thread % 32; piece < row_pieces; piece += 32) {
      T* head = params.out.at(batch, rows.first + row, heads.first + piece / pieces);
      reinterpret_cast<uint4*>(head)[piece % pieces] = {};
    }
  }
}

// Zeroes the results before the first sequence and after the last. `threads` counts whole warps.
__device__ __forceinline__ void clear_padding(const Params& params, int thread, int threads) {
  if (kLayout == Layout::dense || !params.clears_padding) return;
  const int first = clamped(params.query_offsets[0], 0, params.query_rows);
  const int end = clamped(params.query_offsets[params.sequences], first, params.query_rows);
  clear_results(params, 0, {0, first}, {0, params.heads}, thread, threads);
  clear_results(params, 0, {end, params.query_rows - end}, {0, params.heads}, thread, threads);
}

}  // namespace fv::attention
