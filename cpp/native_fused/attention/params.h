// What both attention kernels take. fused_vendor/backends/native/attention.py fills it in.
//
// A library serves one element type, FV_ELEMENT, and one way to lay out sequences, FV_LAYOUT.
#pragma once

#include "common/abi.h"
#include "common/elements.cuh"

namespace fv::attention {

enum class Layout {
  dense,   // every sequence is a batch of q, k and v, and the first query lines up with the first key
  packed,  // sequences lie end to end in one batch, and the last query lines up with the last key
  paged,   // as packed, but each batch of k and v is a page
};

using T = FV_ELEMENT;
constexpr Layout kLayout = Layout::FV_LAYOUT;

// Counts of rows stay under this and windows at or under it, so that their sums fit 32 bits.
constexpr int kUnbounded = 1 << 29;
constexpr float kLog2E = 1.4426950408889634f;

// Strides count elements. A head's features are contiguous, and start on 16 bytes.
struct Heads {
  T* data;
  int64_t batch_stride, row_stride, head_stride;

  __device__ T* at(int batch, int row, int head) const {
    return data + batch * batch_stride + row * row_stride + head * head_stride;
  }
};

// One byte for each query and key, which is nonzero if the key is seen. Any stride may be 0.
struct Mask {
  const uint8_t* data;
  int64_t batch_stride, head_stride, row_stride, key_stride;
};

struct Params {
  Heads q, k, v, out;
  Mask mask;                     // dense only, and null if there is none
  const void* sinks;             // [heads], or null
  const int32_t* query_offsets;  // packed and paged: [sequences + 1]
  const int32_t* key_offsets;    // packed: [sequences + 1]
  const int32_t* key_counts;     // paged: [sequences]
  const int32_t* table;          // paged: [sequences, table_width]
  int64_t table_stride;          // between sequences
  int32_t sequences, heads, key_heads, width;
  int32_t query_rows, key_rows;   // in one batch of q, and of k: so key_rows is the size of a page
  int32_t pages, table_width;     // paged only; there is at least one page
  int32_t max_queries, max_keys;  // what the caller expects of a sequence, which may be untrue
  int32_t left, right;            // how many keys a query sees on each side of its own; causal is right = 0
  int32_t few_queries;            // the decode kernel takes sequences up to this, and the prefill the others
  int32_t clears_padding;         // whether this launch zeroes the rows of `out` that no sequence owns
  int32_t has_float_sinks;        // or else they are T
  int32_t sm_count;
  float scale;    // positive
  float softcap;  // 0 for none
};

}  // namespace fv::attention
