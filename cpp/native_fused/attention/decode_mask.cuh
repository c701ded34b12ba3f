// Reads a dense call's mask, so that keys which it hides from a whole tile are never read.
#pragma once

#include "native_fused/attention/decode_config.cuh"

namespace fv::attention::decode {

// Calls body(bytes, rows) for each row of the mask that the tile has. `rows` has a bit for each that uses it.
template <class Body>
__device__ __forceinline__ void for_each_mask_row(const Mask& mask, const Place& place, const Share& share,
                                                  Body&& body) {
  const int heads = mask.head_stride ? place.heads.count : 1;
  const int queries = mask.row_stride ? share.queries.count : 1;
  uint32_t alike = mask.head_stride ? 1 : ~0u >> (32 - place.heads.count);
  for (int query = queries; query < share.queries.count; ++query) alike |= alike << place.heads.count;
  const uint8_t* first = mask.data + share.sequence.index * mask.batch_stride +
                         place.heads.first * mask.head_stride + share.queries.first * mask.row_stride;
#pragma unroll 1
  for (int query = 0; query < queries; ++query) {
#pragma unroll 1
    for (int head = 0; head < heads; ++head)
      body(first + query * mask.row_stride + head * mask.head_stride,
           alike << (query * place.heads.count + head));
  }
}

__device__ __forceinline__ uint32_t rows_that_see(const Mask& mask, const Place& place, const Share& share,
                                                  int key) {
  uint32_t seeing = 0;
  for_each_mask_row(mask, place, share, [&](const uint8_t* bytes, uint32_t rows) {
    seeing |= bytes[key * mask.key_stride] ? rows : 0;
  });
  return seeing;
}

// The share's keys, less most of those before the first that the mask shows and after the last. A static
// cache is mostly such keys. The whole block calls this.
__device__ __forceinline__ Span keys_shown(const Mask& mask, const Place& place, const Share& share,
                                           Shared& shared) {
  if (mask.key_stride != 1) return share.keys;
  const int count = share.keys.count, thread = threadIdx.x;
  int first = count, end = 0;
  const auto note = [&](bool is_shown, int key, int keys) {
    if (is_shown) first = min(first, key), end = max(end, key + keys);
  };
  for_each_mask_row(mask, place, share, [&](const uint8_t* bytes, uint32_t) {
    bytes += share.keys.first;
    const int lead = min(count, static_cast<int>(-reinterpret_cast<uintptr_t>(bytes) % 16));
    const int tail = count - (count - lead) % 16;
    const int loose = thread < lead ? thread : tail + thread - lead;
    const uint8_t byte = loose < count ? bytes[loose] : 0;
#pragma unroll 4
    for (int key = lead + 16 * thread; key < tail; key += 16 * kThreads) {
      const uint4 piece = *reinterpret_cast<const uint4*>(bytes + key);
      note(piece.x | piece.y | piece.z | piece.w, key, 16);
    }
    note(byte, loose, 1);
  });
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    first = min(first, __shfl_xor_sync(~0u, first, distance));
    end = max(end, __shfl_xor_sync(~0u, end, distance));
  }
  if (lane_index() == 0) shared.shown[place.warp] = {first, end};
  __syncthreads();
#pragma unroll
  for (const int2 shown : shared.shown) first = min(first, shown.x), end = max(end, shown.y);
  return {share.keys.first + first, max(0, end - first)};
}

}  // namespace fv::attention::decode
