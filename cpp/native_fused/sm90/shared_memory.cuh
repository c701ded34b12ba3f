// Loads and stores of shared memory by its 32-bit addresses. A `Piece` is any struct of four `words`.
#pragma once

#include <cstdint>

namespace fv {

template <class Value>
__device__ __forceinline__ Value load_shared(uint32_t address) {
  return *static_cast<const Value*>(__cvta_shared_to_generic(address));
}

__device__ __forceinline__ float2 load_shared_pair(uint32_t address) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address) : "memory");
  return pair;
}

__device__ __forceinline__ void store_shared_pair(uint32_t address, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second) : "memory");
}

__device__ __forceinline__ void store_shared_half(uint32_t address, uint16_t bits) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(bits) : "memory");
}

template <class Piece>
__device__ __forceinline__ void store_shared_piece(uint32_t address, const Piece& piece) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(piece.words[0]),
               "r"(piece.words[1]), "r"(piece.words[2]), "r"(piece.words[3])
               : "memory");
}

// A warp moves a 16 x 16 square of 16-bit elements. Each lane names a row of 8, and holds the elements that
// match its sums.
template <class Piece>
__device__ __forceinline__ Piece load_square(uint32_t address) {
  Piece piece;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(piece.words[0]), "=r"(piece.words[1]), "=r"(piece.words[2]), "=r"(piece.words[3])
               : "r"(address)
               : "memory");
  return piece;
}

template <class Piece>
__device__ __forceinline__ void store_square(uint32_t address, const Piece& piece) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(piece.words[0]), "r"(piece.words[1]), "r"(piece.words[2]), "r"(piece.words[3])
               : "memory");
}

// As store_square, but each lane names a column of 8.
template <class Piece>
__device__ __forceinline__ void store_square_transposed(uint32_t address, const Piece& piece) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(piece.words[0]), "r"(piece.words[1]), "r"(piece.words[2]), "r"(piece.words[3])
               : "memory");
}

}  // namespace fv
