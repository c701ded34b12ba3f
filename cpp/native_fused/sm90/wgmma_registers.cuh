// The warpgroup matrix instruction for a chain of two products, in which the first one's sums become the
// second one's left operand without leaving the registers. The first is FV_MMA_N wide.
#pragma once

#include "native_fused/sm90/wgmma.cuh"

// The inputs are numbered after the accumulators.
#define FV_LEFT_32 "%18, %19, %20, %21"
#define FV_LEFT_64 "%34, %35, %36, %37"
#define FV_LEFT_80 "%42, %43, %44, %45"
#define FV_LEFT_96 "%50, %51, %52, %53"
#define FV_LEFT_128 "%66, %67, %68, %69"
#define FV_LEFT_192 "%98, %99, %100, %101"
#define FV_LEFT_256 "%130, %131, %132, %133"

#define FV_WGMMA_OF_REGISTERS(width, types)                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." types " {" FV_NAMES_##width \
               "}, "                                                                             \
               "{" FV_LEFT_##width "}, %0, 1, 1, 1, 1;"                                          \
               : "+l"(b.bits), "=r"(unused), FV_VALUES_##width                                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
#define FV_WGMMA_OF_REGISTERS_AT(width)                              \
  if constexpr (kWidth == width && std::is_same_v<Element, float16>) \
    FV_WGMMA_OF_REGISTERS(width, "f16.f16");                         \
  else if constexpr (kWidth == width)                                \
  FV_WGMMA_OF_REGISTERS(width, "bf16.bf16")
#define FV_WGMMA_AFRESH(types)                                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" FV_TEXT(FV_MMA_N) "k16.f32." types " {" FV_JOIN( \
                   FV_NAMES_, FV_MMA_N) "}, %0, %1, 0, 1, 1, 0, 0;"                                 \
               : "+l"(a.bits), "+l"(b.bits), FV_JOIN(FV_VALUES_, FV_MMA_N))

namespace fv {

// d = a @ b.T
template <class Element>
__device__ __forceinline__ void mma_afresh(float (&d)[kAccumulators], MmaOperand<false> a,
                                           MmaOperand<false> b) {
  if constexpr (std::is_same_v<Element, float16>) {
    FV_WGMMA_AFRESH("f16.f16");
  } else {
    FV_WGMMA_AFRESH("bf16.bf16");
  }
}

// The top of a transposed operand whose groups of 64 columns lie kSlabBytes apart, and not in squares.
template <int kSlabBytes>
__device__ __forceinline__ MmaOperand<true> slabs_at(uint32_t tile) {
  return {MmaOperand<true>::at(tile, 0).bits + (int64_t{kSlabBytes - kSquareBytes} / 16 * 0x10000)};
}

// d += a @ b, where a[i] packs what would be accumulators 2i and 2i + 1 of a product 16 wide. The product
// goes on reading `a` until it has been waited for.
template <class Element, int kCount>
__device__ __forceinline__ void mma_of_registers(float (&d)[kCount], const uint32_t (&a)[4],
                                                 MmaOperand<true> b) {
  constexpr int kWidth = 2 * kCount;
  static_assert(kWidth == 80 || kWidth == 32 || kWidth == 96 || kWidth % 64 == 0);
  uint32_t unused;  // gives the accumulators the numbers that wgmma.cuh lists
  FV_WGMMA_OF_REGISTERS_AT(32);
  FV_WGMMA_OF_REGISTERS_AT(64);
  FV_WGMMA_OF_REGISTERS_AT(80);
  FV_WGMMA_OF_REGISTERS_AT(96);
  FV_WGMMA_OF_REGISTERS_AT(128);
  FV_WGMMA_OF_REGISTERS_AT(192);
  FV_WGMMA_OF_REGISTERS_AT(256);
}

}  // namespace fv
