// The warpgroup matrix instruction: 64 x FV_MMA_N sums, 32 bytes deep, with both operands in shared memory.
//
// Inline assembly needs every accumulator spelled out, so the lists are built by macros, for the one width
// of this library. Thread t of warp w holds, for each group j of 8 columns,
// accumulators 4j and 4j+1 at row 16w + t/4, columns 8j + 2(t%4) and the next; 4j+2 and 4j+3 are 8 rows down.
#pragma once

#include "common/elements.cuh"

// clang-format off
#define FV_NAMES_16 "%2, %3, %4, %5, %6, %7, %8, %9"
#define FV_NAMES_32 FV_NAMES_16 ", %10, %11, %12, %13, %14, %15, %16, %17"
#define FV_NAMES_48 FV_NAMES_32 ", %18, %19, %20, %21, %22, %23, %24, %25"
#define FV_NAMES_64 FV_NAMES_48 ", %26, %27, %28, %29, %30, %31, %32, %33"
#define FV_NAMES_80 FV_NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41"
#define FV_NAMES_96 FV_NAMES_80 ", %42, %43, %44, %45, %46, %47, %48, %49"
#define FV_NAMES_112 FV_NAMES_96 ", %50, %51, %52, %53, %54, %55, %56, %57"
#define FV_NAMES_128 FV_NAMES_112 ", %58, %59, %60, %61, %62, %63, %64, %65"
#define FV_NAMES_144 FV_NAMES_128 ", %66, %67, %68, %69, %70, %71, %72, %73"
#define FV_NAMES_160 FV_NAMES_144 ", %74, %75, %76, %77, %78, %79, %80, %81"
#define FV_NAMES_176 FV_NAMES_160 ", %82, %83, %84, %85, %86, %87, %88, %89"
#define FV_NAMES_192 FV_NAMES_176 ", %90, %91, %92, %93, %94, %95, %96, %97"
#define FV_NAMES_208 FV_NAMES_192 ", %98, %99, %100, %101, %102, %103, %104, %105"
#define FV_NAMES_224 FV_NAMES_208 ", %106, %107, %108, %109, %110, %111, %112, %113"
#define FV_NAMES_240 FV_NAMES_224 ", %114, %115, %116, %117, %118, %119, %120, %121"
#define FV_NAMES_256 FV_NAMES_240 ", %122, %123, %124, %125, %126, %127, %128, %129"

#define FV_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FV_EIGHT(i) FV_FOUR(i), FV_FOUR(i + 4)
#define FV_VALUES_16 FV_EIGHT(0)
#define FV_VALUES_32 FV_VALUES_16, FV_EIGHT(8)
#define FV_VALUES_48 FV_VALUES_32, FV_EIGHT(16)
#define FV_VALUES_64 FV_VALUES_48, FV_EIGHT(24)
#define FV_VALUES_80 FV_VALUES_64, FV_EIGHT(32)
#define FV_VALUES_96 FV_VALUES_80, FV_EIGHT(40)
#define FV_VALUES_112 FV_VALUES_96, FV_EIGHT(48)
#define FV_VALUES_128 FV_VALUES_112, FV_EIGHT(56)
#define FV_VALUES_144 FV_VALUES_128, FV_EIGHT(64)
#define FV_VALUES_160 FV_VALUES_144, FV_EIGHT(72)
#define FV_VALUES_176 FV_VALUES_160, FV_EIGHT(80)
#define FV_VALUES_192 FV_VALUES_176, FV_EIGHT(88)
#define FV_VALUES_208 FV_VALUES_192, FV_EIGHT(96)
#define FV_VALUES_224 FV_VALUES_208, FV_EIGHT(104)
#define FV_VALUES_240 FV_VALUES_224, FV_EIGHT(112)
#define FV_VALUES_256 FV_VALUES_240, FV_EIGHT(120)
// clang-format on

#define FV_JOIN_EXPANDED(a, b) a##b
#define FV_JOIN(a, b) FV_JOIN_EXPANDED(a, b)
#define FV_TEXT_EXPANDED(a) #a
#define FV_TEXT(a) FV_TEXT_EXPANDED(a)
#define FV_WGMMA(depth_and_types, transposes)                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" FV_TEXT(FV_MMA_N) depth_and_types \
               " {" FV_JOIN(FV_NAMES_, FV_MMA_N) "}, %0, %1, 1, 1, 1" transposes ";" \
               : "+l"(a.bits), "+l"(b.bits), FV_JOIN(FV_VALUES_, FV_MMA_N))
#define FV_WGMMA_16_BITS(depth_and_types) \
  if constexpr (kTransposeA)              \
    FV_WGMMA(depth_and_types, ", 1, 0");  \
  else if constexpr (kTransposeB)         \
    FV_WGMMA(depth_and_types, ", 0, 1");  \
  else                                    \
    FV_WGMMA(depth_and_types, ", 0, 0")

namespace fv {

constexpr int kMmaM = 64;
constexpr int kMmaN = FV_MMA_N;
constexpr int kMmaBytes = 32;  // of each row, along K
constexpr int kAccumulators = kMmaN / 2;
constexpr int kRowBytes = 128;  // of a tile's row: one span of the swizzle
constexpr int kSquareBytes = 64 * kRowBytes;

// One slice of a swizzled tile. K runs along each 128-byte row, or if kTransposed, down the rows of a series
// of 64 x 64 squares of 16-bit elements.
template <bool kTransposed>
struct MmaOperand {
  uint64_t bits;

  static __device__ MmaOperand at(uint32_t tile, int slice) {
    constexpr uint64_t kSwizzle128 = 1ull << 62;
    constexpr uint64_t kEightRowsStride = uint64_t{8 * kRowBytes / 16} << 32;
    constexpr uint32_t kSquareStride = (kSquareBytes / 16) << 16;
    constexpr uint32_t kSliceBytes = kTransposed ? kMmaBytes / 2 * kRowBytes : kMmaBytes;
    // In a cluster, the high bits of an address name the block.
    const uint32_t start = (tile & 0x3ffff) / 16 + slice * (kSliceBytes / 16);
    return {kSwizzle128 | kEightRowsStride | (kSquareStride + start)};
  }

  // The address is in the low word, and never carries out of it.
  __device__ MmaOperand moved(uint32_t bytes) const { return moved_by_stages(1, bytes); }
  __device__ MmaOperand moved_by_stages(uint32_t stages, uint32_t stage_bytes) const {
    return {bits >> 32 << 32 | (static_cast<uint32_t>(bits) + stages * (stage_bytes / 16))};
  }
};

// d += a @ b.T
template <class Element, bool kTransposeA, bool kTransposeB>
__device__ __forceinline__ void mma(float (&d)[kAccumulators], MmaOperand<kTransposeA> a,
                                    MmaOperand<kTransposeB> b) {
  static_assert(!(kTransposeA && kTransposeB));
  static_assert(sizeof(Element) == 2, "FP8 sums need pipeline/scaled_loop.cuh");
  if constexpr (std::is_same_v<Element, float16>) {
    FV_WGMMA_16_BITS("k16.f32.f16.f16");
  } else {
    FV_WGMMA_16_BITS("k16.f32.bf16.bf16");
  }
}

// Keeps the compiler from moving uses of the accumulators across a fence or a wait.
template <int kCount = kAccumulators>
__device__ __forceinline__ void pin_accumulators(float* d) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

__device__ __forceinline__ void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void mma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace fv
