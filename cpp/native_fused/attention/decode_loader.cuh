// Copies queries, keys and values into shared memory. Every key is looked up by itself, so pages may have any
// size and a step may begin anywhere. What is not read becomes zeros, so NaN there has no effect.
#pragma once

#include "native_fused/attention/decode_mask.cuh"
#include "native_fused/sm90/copy_groups.cuh"

namespace fv::attention::decode {

// Each row's pieces are shuffled within 128 bytes, so that a column of 8 pieces touches every bank once.
__device__ __forceinline__ uint32_t piece_offset(int row, int piece) {
  return row * kHeadBytes + (piece % 8 ^ row % 8) * kPieceBytes + piece / 8 * 128;
}

// Eight lanes copy a head.
__device__ __forceinline__ void copy_head(uint32_t tile, int row, const T* head, int width) {
  const int first = lane_index() % 8;
#pragma unroll
  for (int line = 0; line < kWidth / 64; ++line) {
    const int col = line * 64 + first * 8;
    copy_piece_once(tile + piece_offset(row, first) + line * 128, head + col, col < width);
  }
}

// The whole block calls this.
__device__ __forceinline__ void copy_queries(const Params& params, const Place& place, const Share& share,
                                             Shared& shared) {
#pragma unroll
  for (int first = 0; first < kRows; first += kThreads / 8) {
    const int row = first + threadIdx.x / 8;
    if (row >= kRows) break;
    const bool exists = row < share.rows(place);
    const T* head = share.head(params.q, place, exists ? row : 0);
    copy_head(shared_address(shared.queries), row, head, exists ? params.width : 0);
  }
  commit_copies();
}

// Where one key of a step lies.
struct KeyPlace {
  int batch, row;
  uint32_t rows_that_see;  // none, if it is not to be read
};

// Fills one warp's stages.
struct Loader {
  const Params& params;
  const Divisor& page_keys;
  const Place& place;
  const Share& share;
  Shared& shared;

  __device__ int end() const { return share.keys.first + share.keys.count; }

  // Nothing here waits for the table, so a step can be looked up while the one before it is multiplied.
  __device__ __forceinline__ KeyPlace look_up(int first_key) const {
    const int key = first_key + lane_index() % kStepKeys;
    if (key >= end()) return {};
    if constexpr (kLayout == Layout::paged) {
      const int slot = page_keys.quotient(key);
      return {params.table[share.sequence.index * params.table_stride + slot], key - slot * params.key_rows,
              ~0u};
    }
    return {share.sequence.batch(), share.sequence.keys.first + key,
            kMasked ? rows_that_see(params.mask, place, share, key) : ~0u};
  }

  __device__ uint32_t address(int stage) const {
    return shared_address(shared.rings[place.warp]) + stage * 2 * kStepBytes;
  }

  // Makes one group of copies, which is empty past the last step.
  __device__ __forceinline__ void fill(int stage, int first_key, KeyPlace found) const {
    if (first_key < end()) {
      if constexpr (kLayout == Layout::paged) found.batch = clamped(found.batch, 0, params.pages - 1);
      if (kMasked && lane_index() < kStepKeys)
        shared.rows_that_see[place.warp][stage][lane_index()] = found.rows_that_see;
      const uint32_t wanted = __ballot_sync(~0u, found.rows_that_see != 0);
      copy_step(address(stage), params.k.at(found.batch, found.row, place.key_head), wanted);
      copy_step(address(stage) + kStepBytes, params.v.at(found.batch, found.row, place.key_head), wanted);
    }
    commit_copies();
  }

  // Lane i has found row i.
  __device__ __forceinline__ void copy_step(uint32_t tile, const T* head, uint32_t wanted) const {
#pragma unroll
    for (int first = 0; first < kStepKeys; first += 4) {
      const int row = first + lane_index() / 8;
      const uintptr_t source = __shfl_sync(~0u, reinterpret_cast<uintptr_t>(head), row);
      copy_head(tile, row, reinterpret_cast<const T*>(source), wanted >> row & 1 ? params.width : 0);
    }
  }
};

}  // namespace fv::attention::decode
