// The products of 4-bit weights, for the dense, q/k/v and expert kernels.
//
// The weights are wgmma's left operand, which a decoder of formats/ makes in registers, and the tokens are
// its other side. A *box* is 64 of K: a swizzled row of x, and two chunks of a weight's row.
#pragma once

#include "native_fused/formats/four_bit.cuh"
#include "native_fused/sm90/shared_memory.cuh"
#include "native_fused/sm90/threads.cuh"
#include "native_fused/sm90/wgmma_widened.cuh"

namespace fv {

constexpr int kBoxDepth = 2 * kChunkDepth;
// Of a swizzled row of codes.
constexpr int kPackedBoxes = kRowBytes / (2 * kChunkBytes), kPackedDepth = kPackedBoxes * kBoxDepth;

// What a lane names to load its warp's 16 rows of one box, from a swizzled block of 64 rows.
__device__ __forceinline__ uint32_t packed_offset(int warp_in_group, int box) {
  const int row = warp_in_group * 16 + lane_index() % 16;
  return row * kRowBytes + ((2 * box + lane_index() / 16) ^ row % 8) * kChunkBytes;
}

// Adds kBoxes boxes to the first kWidth columns of the sums. One block's box is widened while the one before
// is multiplied, and all products have ended on return.
//
//   codes(block, box) is the address that this lane names, as `packed_offset` gives it.
//   group_of(row, chunk) is the decoder's Group. A lane's rows 2 * block and 2 * block + 1 lie 8 apart.
//   await_x() gives x's first box, once that is there. The next ones follow kBoxBytes apart.
//   codes_are_read() comes while the last products run.
template <class T, class Decoder, int kWidth, int kBoxes, int kBoxBytes, int kBlocks, class Codes,
          class GroupOf, class AwaitX, class CodesAreRead>
__device__ __forceinline__ void add_widened_boxes(float (&sums)[kBlocks][kAccumulators], Codes&& codes,
                                                  GroupOf&& group_of, AwaitX&& await_x,
                                                  CodesAreRead&& codes_are_read) {
  using Words = Packed<float16, 8>;  // both rows of one chunk, and then of the other
  constexpr int kPieces = kBoxes * kBlocks;
  Words next = load_square<Words>(codes(0, 0));
  MmaOperand<false> x;
  static_for<kPieces>([&](auto piece) {
    constexpr int kBox = piece / kBlocks, kBlock = piece % kBlocks;
    const Words words = next;
    if constexpr (piece + 1 < kPieces)
      next = load_square<Words>(codes((piece + 1) % kBlocks, (piece + 1) / kBlocks));
    typename Decoder::Group groups[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) groups[i] = group_of(2 * kBlock + i % 2, 2 * kBox + i / 2);
    if constexpr (piece > 1) mma_wait<1>();  // frees the registers of the piece before the last
    uint32_t left[4][4];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int slice = i / 4, word = slice / 2 * 2 + i % 2;
      left[slice][i % 4] = Decoder::pair(words.words[word], i / 2 % 4, groups[word]);
      asm volatile("" : "+r"(left[slice][i % 4])::"memory");  // keeps it ahead of the fence
    }
    if constexpr (piece == 0) x = MmaOperand<false>::at(await_x(), 0);
    mma_begin();
#pragma unroll
    for (int slice = 0; slice < 4; ++slice)
      mma_of_widened<T, kWidth>(sums[kBlock], left[slice], x.moved(kBox * kBoxBytes + slice * kMmaBytes));
    mma_commit();
  });
  codes_are_read();
  mma_wait<0>();
  for (auto& block : sums) pin_accumulators<kWidth / 2>(block);
}

}  // namespace fv
