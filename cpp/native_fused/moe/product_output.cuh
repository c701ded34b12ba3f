// Takes a warpgroup's finished sums through the epilogue and out to global memory.
//
// A thread's sums run along the result's rows, so they are transposed on their way through shared memory. The
// stages leave no room for that. So the warpgroup keeps its last stage a while longer, and uses the place of
// its own weights as two slots, in turn.
#pragma once

#include "native_fused/moe/product_extension.cuh"
#include "native_fused/sm90/gather.cuh"
#include "native_fused/sm90/shared_memory.cuh"

namespace fv::moe {

// In assembly, since the compiler would branch around each pair of these, and split the store into words.
template <class Piece>
__device__ __forceinline__ Piece load_shared_piece(uint32_t address) {
  Piece piece;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(piece.words[0]), "=r"(piece.words[1]), "=r"(piece.words[2]), "=r"(piece.words[3])
               : "r"(address)
               : "memory");
  return piece;
}

template <class Piece>
__device__ __forceinline__ void store_piece_if(bool is_inside, void* target, const Piece& piece) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
                   int{is_inside}),
               "l"(target), "r"(piece.words[0]), "r"(piece.words[1]), "r"(piece.words[2]), "r"(piece.words[3])
               : "memory");
}

template <class Kind>
class Output {
  using Piece = Packed<T, 8>;
  static constexpr int kLineBytes = Kind::kWarpgroupCols * sizeof(T);
  static constexpr int kPiecesPerLine = kLineBytes / kPieceBytes;
  static constexpr int kLinesAtOnce = 128 / kPiecesPerLine;
  static constexpr int kSlotLines = lesser(32, Kind::kBlocks* kBlockBytes / 2 / kLineBytes);
  static constexpr int kSlotBytes = kSlotLines * kLineBytes;

  // The parts that experts use have no operands.
  template <class Part>
  struct NoReader;

 public:
  using Accumulators = float[Kind::kBlocks][kAccumulators];

  static __device__ __forceinline__ void write(const GemmParams& gemm, const Extension<Kind>& extension,
                                               Accumulators& sums, const Tile& tile, uint32_t slots,
                                               int warpgroup) {
    const int thread = threadIdx.x % 128, piece = thread % kPiecesPerLine,
              first_line = thread / kPiecesPerLine;
    const int col = tile.column * Kind::kTileCols + warpgroup * Kind::kWarpgroupCols + piece * 8;
    const int lines_left = col < gemm.n ? tile.rows - first_line : 0;
    T* out = gemm.out.as<T>() + int64_t{tile.row + first_line} * gemm.n + col;
    const auto sync = [&] { sync_threads(1 + warpgroup, 128); };

    const auto biases = extension.load_biases();
    sync();  // no warp still reads the weights
    static_for<ceil_div(kTileRows, kSlotLines)>([&](auto round) {
      constexpr int kTop = round * kSlotLines, kLines = lesser(kSlotLines, kTileRows - kTop);
      if (kTop >= tile.rows) return;
      const uint32_t slot = slots + round % 2 * kSlotBytes;
      extension.template apply<kTop, kLines>(sums, biases);
      if constexpr (Kind::kGated) {
        const Sums<kLines / 2> both = {sums[0] + kTop / 2, sums[1] + kTop / 2};
        Chain<NoReader, Activate<false>, Gate>().apply(gemm, both, nullptr);
      }
      fill_slot<kTop, kLines>(sums, slot, thread);
      sync();
      Piece pieces[kLines / kLinesAtOnce];
#pragma unroll
      for (int i = 0; i < kLines / kLinesAtOnce; ++i) {
        pieces[i] =
            load_shared_piece<Piece>(address(slot, first_line, piece) + i * kLinesAtOnce * kLineBytes);
      }
#pragma unroll
      for (int i = 0; i < kLines / kLinesAtOnce; ++i) {
        const int line = kTop + i * kLinesAtOnce;
        if constexpr (Kind::kInterleaved) pieces[i] = in_order_after_parting(pieces[i]);
        store_piece_if(line < lines_left, out + int64_t{line} * gemm.n, pieces[i]);
      }
    });
    publish_to_tma();  // which fills this stage next
    __syncwarp();
  }

 private:
  static __device__ uint32_t address(uint32_t slot, int line, int piece) {
    return slot + line * kLineBytes + (piece ^ line % 8) * kPieceBytes;
  }

  template <int kTop, int kLines>
  static __device__ __forceinline__ void fill_slot(const Accumulators& sums, uint32_t slot, int thread) {
    const int own_line = thread / 16 % 2 * 8 + thread % 8;
    const uint32_t first =
        address(slot, own_line,
                Kind::kInterleaved ? thread / 32 + thread / 8 % 2 * 4 : thread / 32 * 2 + thread / 8 % 2);
#pragma unroll
    for (int block = 0; block < Kind::kOutBlocks; ++block) {
#pragma unroll
      for (int line = 0; line < kLines; line += 16) {
        store_square_transposed(first + line * kLineBytes + block * kRowBytes,
                                Piece::pack(sums[block] + (kTop + line) / 2));
      }
    }
  }
};

}  // namespace fv::moe
