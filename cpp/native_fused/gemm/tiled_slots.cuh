// How a warp of the tiled GEMM moves chunks of an output-shaped matrix through its slots in shared memory.
//
// A chunk is 16 rows of 128 bytes, or fewer at the end of a tile. Between a slot and global memory, TMA moves
// it if rows start on 16 bytes and are evenly spaced. Otherwise the warp's own threads do.
#pragma once

#include "native_fused/gemm/tiled_config.cuh"
#include "native_fused/sm90/shared_memory.cuh"

namespace fv::tiled {

constexpr int kOutBytes = sizeof(Out);
constexpr int kChunkWidth = kSwizzledBytes / kOutBytes;
constexpr int kChunksPerRow = ceil_div(kOutN, kChunkWidth);
constexpr int kChunks = kOutBlocks * kChunksPerRow;
constexpr int kTailWidth = kOutN % kChunkWidth;
// Moving by threads needs registers, which the largest tile does not leave. Nor does a norm.
constexpr int kSpareRegisters = kConsumerRegisters - kMmaBlocks * kAccumulators;
#if FV_NORMALIZES
constexpr bool kThreadsCanMove = false;
#else
constexpr bool kThreadsCanMove = kSpareRegisters >= 48;
#endif

static_assert(kOutBytes == 2 || kTailWidth == 0);

struct ChunkMaps {
  CUtensorMap full, tail;

  static bool can_describe(const GemmParams& gemm, const Operand& matrix) {
    return matrix.has_aligned_rows<Out>(16) && matrix.batch_rows == 0 && matrix.row_stride >= gemm.n;
  }

  void describe(const GemmParams& gemm, const Operand& matrix) {
    const auto map = [&](int width) {
      return make_tensor_map(matrix.as<Out>(), gemm.m, gemm.n, matrix.row_stride, kWarpRows, width);
    };
    full = map(kChunkWidth);
    if (kTailWidth) tail = map(kTailWidth);
  }
};

struct Chunk {
  static constexpr int kPerPiece = 16 / kOutBytes;  // a piece is 16 bytes

  using Bits = Packed<Out, kPerPiece>;

  int row, col, width;
  uint32_t slot;

  __device__ bool is_full() const { return width == kChunkWidth; }
  __device__ const CUtensorMap& map(const ChunkMaps& maps) const { return is_full() ? maps.full : maps.tail; }

  // Full chunks are swizzled, as TMA has them.
  __device__ uint32_t piece_address(int line, int piece) const {
    return slot + line * width * kOutBytes + (is_full() ? piece ^ (line % 8) : piece) * 16;
  }

  // Calls use(i, value) for each element that this lane holds a sum for, numbered as its sums are.
  template <int kWidth, class Use>
  __device__ __forceinline__ void read_slot(Use&& use) const {
    if constexpr (kOutBytes == 4) {
#pragma unroll
      for (int pair = 0; pair < kWidth / 4; ++pair) {
        const float2 values = load_shared_pair(pair_address(pair));
        use(2 * pair, values.x), use(2 * pair + 1, values.y);
      }
    } else {
#pragma unroll
      for (int square = 0; square < kWidth / 16; ++square) {
        float values[8];
        load_square<Packed<Out, 8>>(square_address(square)).unpack(values);
#pragma unroll
        for (int i = 0; i < 8; ++i) use(8 * square + i, values[i]);
      }
    }
  }

  template <int kWidth>
  __device__ __forceinline__ void write_slot(const float* values) const {
    if constexpr (kOutBytes == 4) {
#pragma unroll
      for (int pair = 0; pair < kWidth / 4; ++pair) {
        store_shared_pair(pair_address(pair), values[2 * pair], values[2 * pair + 1]);
      }
    } else {
#pragma unroll
      for (int square = 0; square < kWidth / 16; ++square) {
        store_square(square_address(square), Packed<Out, 8>::pack(values + 8 * square));
      }
    }
  }

  // What lies outside the matrix is undefined. The quicker way is compiled only for an operand kLikeOutput.
  template <class Element, bool kLikeOutput>
  __device__ __forceinline__ void fill_by_threads(const GemmParams& gemm, const Operand& matrix) const {
    if constexpr (kLikeOutput) {
      if (matrix.col_stride == 1 && col + width <= gemm.n) return fill_shifted(gemm, matrix);
    }
    const int lane = fresh_lane_index();
    // Eight lanes share a line, and each gathers a piece.
    const int piece = lane % 8, first = col + piece * kPerPiece;
    if (piece * kPerPiece >= width) return;
#pragma unroll 1
    for (int line = lane / 8; line < min(kWarpRows, gemm.m - row); line += 4) {
      const Element* source = matrix.at<Element>(row + line, first);
      const auto loaded = Packed<Element, kPerPiece>::gather(
          [&](int i) { return source + i * matrix.col_stride; }, [&](int i) { return first + i < gemm.n; });
      store_shared_piece(piece_address(line, piece), loaded.template converted<Out>());
    }
  }

  __device__ __forceinline__ void store_by_threads(const GemmParams& gemm) const {
    const int lane = fresh_lane_index();
    const int lines = min(kWarpRows, gemm.m - row);
    if (gemm.out.col_stride == 1 && col + width <= gemm.n) {
#pragma unroll 2
      for (int top = 0; top < kWarpRows; top += 4) {
        const int line = top + lane / 8;
        store_shifted(lane, line, line < lines,
                      gemm.out.as<Out>() + (row + line) * gemm.out.row_stride + col);
      }
      return;
    }
#pragma unroll 1
    for (int i = lane; i < lines * kChunkWidth; i += 32) {
      const int line = i / kChunkWidth, across = i % kChunkWidth;
      if (across >= width || col + across >= gemm.n) continue;
      gemm.out.as<Out>()[(row + line) * gemm.out.row_stride + (col + across) * gemm.out.col_stride] =
          load_shared<Out>(byte_address(line, across * kOutBytes));
    }
  }

 private:
  __device__ uint32_t byte_address(int line, int byte) const {
    return piece_address(line, byte / 16) + byte % 16;
  }

  // This lane's row of a 16 x 16 square.
  __device__ uint32_t square_address(int square) const {
    return piece_address(lane_index() % 16, 2 * square + lane_index() / 16);
  }

  // Where this lane's pair of sums with this number belongs, as fp32.
  __device__ uint32_t pair_address(int pair) const {
    const int piece = pair / 2 * 2 + lane_index() % 4 / 2;
    return piece_address(lane_index() / 4 + pair % 2 * 8, piece) + lane_index() % 2 * 8;
  }

  // Eight lanes move a line wherever it starts in global memory. All but 16 of its bytes lie in aligned
  // vectors, which are shifted pieces. The rest lie at its two ends, and each lane takes two of those.
  struct Span {
    int head;  // the bytes before the first vector, from 2 to 16
    int vectors, lane;

    __device__ Span(const void* start, int width, int warp_lane)
        : head(16 - reinterpret_cast<uintptr_t>(start) % 16),
          vectors(width / kPerPiece - 1),
          lane(warp_lane % 8) {}
    __device__ int vector() const { return min(lane, vectors - 1); }
    __device__ int vector_byte() const { return head + 16 * vector(); }
    __device__ int end_byte() const { return 2 * lane + (2 * lane < head ? 0 : 16 * vectors); }
  };

  __device__ __forceinline__ void store_shifted(int lane, int line, bool is_inside, Out* start) const {
    const Span span(start, width, lane);
    const auto low = load_shared<Bits>(piece_address(line, span.vector() + span.head / 16));
    const Bits vector = shifted(low, load_shared<Bits>(piece_address(line, span.vector() + 1)), span.head);
    const uint16_t end = load_shared<uint16_t>(byte_address(line, span.end_byte()));
    char* target = reinterpret_cast<char*>(start);
    if (is_inside && span.lane < span.vectors) *reinterpret_cast<Bits*>(target + span.vector_byte()) = vector;
    if (is_inside) *reinterpret_cast<uint16_t*>(target + span.end_byte()) = end;
  }

  __device__ __forceinline__ void fill_shifted(const GemmParams& gemm, const Operand& matrix) const {
    constexpr int kAtOnce = 2;  // lines for each lane, whose loads are in flight together
    const int lane = fresh_lane_index();
#pragma unroll 1
    for (int top = 0; top < kWarpRows; top += 4 * kAtOnce) {
      const int first = top + lane / 8;
      const char* starts[kAtOnce];
      Bits vectors[kAtOnce];
      uint16_t ends[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        starts[i] = reinterpret_cast<const char*>(matrix.at<Out>(min(row + first + 4 * i, gemm.m - 1), col));
        const Span span(starts[i], width, lane);
        vectors[i] = *reinterpret_cast<const Bits*>(starts[i] + span.vector_byte());
        ends[i] = *reinterpret_cast<const uint16_t*>(starts[i] + span.end_byte());
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Span span(starts[i], width, lane);
        Bits before;
#pragma unroll
        for (int word = 0; word < 4; ++word)
          before.words[word] = __shfl_up_sync(~0u, vectors[i].words[word], 1);
        const Bits piece = shifted(before, vectors[i], 16 - span.head);
        if (span.lane <= span.vectors) store_shared_piece(piece_address(first + 4 * i, span.lane), piece);
        __syncwarp();  // the ends replace parts of the first and last pieces
        store_shared_half(byte_address(first + 4 * i, span.end_byte()), ends[i]);
      }
    }
  }

  // The 16 bytes that start `bytes` % 16 into two pieces. Registers cannot be indexed, so it shifts in
  // stages.
  static __device__ __forceinline__ Bits shifted(const Bits& low, const Bits& high, int bytes) {
    uint32_t words[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i] = (i < 4 ? low : high).words[i % 4];
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = bytes & 4 ? words[i + 1] : words[i];
    const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], bytes * 8); };
    return {word(0), word(1), word(2), word(3)};
  }
};

}  // namespace fv::tiled
