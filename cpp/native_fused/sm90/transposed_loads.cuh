// Loads from shared memory for an operand of mma.cuh whose depth runs down its rows.
#pragma once

#include <cstdint>

namespace fv {

// As load_square, but each quarter of 8 x 8 arrives transposed.
template <class Piece>
__device__ __forceinline__ Piece load_square_transposed(uint32_t address) {
  Piece piece;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(piece.words[0]), "=r"(piece.words[1]), "=r"(piece.words[2]), "=r"(piece.words[3])
               : "r"(address)
               : "memory");
  return piece;
}

}  // namespace fv
