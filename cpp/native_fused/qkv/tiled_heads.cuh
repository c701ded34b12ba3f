// The job and the epilogue of the q, k and v projections, on the kernel for many rows.
//
// The four lanes of a quad hold a row's head between them, and each lane holds both columns of its pairs.
// Results go from registers straight to global memory, since a cache's rows may lie anywhere.
#pragma once

#include <initializer_list>

#include "native_fused/gemm/tiled_kernel.cuh"
#include "native_fused/gemm/tiled_readers.cuh"
#include "native_fused/qkv/sections.cuh"

namespace fv::qkv {

static_assert(tiled::kOutN == kTileCols);

class HeadOutput {
  static constexpr int kValues = tiled::kOutBlocks * kAccumulators;
  static constexpr int kPairs = kHeadSize / 8;  // that a lane has of a head, 8 columns apart
  // How many of them are finished together. The sums leave registers for only so many cosines and sines.
  static constexpr int kPairsAtOnce = lesser(kPairs, (tiled::kOutBlocks < 3 ? 32 : 16) / sizeof(Table));

  struct AlignedVectors {
    static constexpr bool vectors_in_pairs = true;
  };

  // One lane's share of one row's head.
  struct Head {
    float* first;

    __device__ float& operator()(int pair, int side) const { return first[4 * pair + side]; }
  };

 public:
  using Columns = GemmEpilogue::Start<tiled::VectorReader>;
  static constexpr int kBarriersPerWarp = 0;

  __device__ explicit HeadOutput(const ThreeProducts& job) : job_(job) {}

  __device__ __forceinline__ Columns load_columns(int tile_col, int warp_row) const {
    const Section& section = job_.heads_at(tile_col).section();
    Columns columns;
    columns.for_readers(section, [&](auto& reader) {
      reader.load(section, AlignedVectors{}, job_.in_section(tile_col), warp_row);
    });
    return columns;
  }

  __device__ void prepare(Corner) const {}
  __device__ void move_down(Corner) const {}
  __device__ void finish() const {}

  __device__ __forceinline__ void write(const tiled::Accumulators& sums, Columns& columns, Corner corner,
                                        bool) const {
    const Heads heads = job_.heads_at(corner.col);
    const int tile_col = job_.in_section(corner.col), m = job_.gemm().m;
    float values[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = sums[i / kAccumulators][i % kAccumulators];
    columns.apply(heads.section(), Sums<kValues>{values, values}, nullptr);

    static_for<tiled::kThreadRows>([&](auto i) {
      const int top = corner.row + i / 2 * kMmaM + i % 2 * 8, row = top + fresh_lane_index() / 4;
      if (top >= m) return;
      static_for<kTileCols / kHeadSize>([&](auto number) {
        const Head head = {values + i / 2 * kAccumulators + i % 2 * 2 + number * kHeadSize / 2};
        const int col = tile_col + number * kHeadSize;
        if (heads.are_normalised()) normalise(heads, head);
        turn_and_store(heads, head, min(row, m - 1), col, row < m ? heads.section().n - col : 0);
      });
    });
  }

 private:
  template <class Element>
  static __device__ const Packed<Element, 2>* own_pairs(const Element* head) {
    return reinterpret_cast<const Packed<Element, 2>*>(head) + fresh_lane_index() % 4;
  }

  static __device__ __forceinline__ void normalise(const Heads& heads, Head head) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) squares = fmaf(head(i / 2, i % 2), head(i / 2, i % 2), squares);
    squares += __shfl_xor_sync(~0u, squares, 1);
    squares += __shfl_xor_sync(~0u, squares, 2);
    const float inverse = heads.inverse_rms(squares);
    const auto* weights = own_pairs(heads.section().norm_weight);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      float weight[2];
      Packed<NormWeight, 2>(weights[4 * pair]).unpack(weight);
      for (int side : {0, 1}) head(pair, side) = head(pair, side) * inverse * weight[side];
    }
  }

  // Each round takes some pairs from the head's first half, and the same from its second.
  static constexpr __device__ int pair_in(int round, int i) {
    constexpr int kInHalf = kPairsAtOnce / 2;
    return round * kInHalf + i % kInHalf + i / kInHalf * kPairs / 2;
  }

  // Only the first `width` columns are stored.
  static __device__ __forceinline__ void turn_and_store(const Heads& heads, Head head, int row, int col,
                                                        int width) {
    const Params& params = heads.params;
    T* out = heads.out_row(row);
    if (kPaged && out == nullptr) width = 0;
    out += heads.out_offset(col);
    static_for<kPairs / kPairsAtOnce>([&](auto round) {
      if (heads.are_turned()) {
        turn<round>(head, own_pairs(params.cos.at<Table>(row, 0)), own_pairs(params.sin.at<Table>(row, 0)));
      }
#pragma unroll
      for (int i = 0; i < kPairsAtOnce; i += 2) store_two_pairs(head, pair_in(round, i), out, width);
    });
  }

  template <int kRound>
  static __device__ __forceinline__ void turn(Head head, const Packed<Table, 2>* cos,
                                              const Packed<Table, 2>* sin) {
    float results[kPairsAtOnce][2];
#pragma unroll
    for (int i = 0; i < kPairsAtOnce; ++i) {
      const int pair = pair_in(kRound, i);
      float cosines[2], sines[2];
      Packed<Table, 2>(cos[4 * pair]).unpack(cosines);
      Packed<Table, 2>(sin[4 * pair]).unpack(sines);
      for (int side : {0, 1}) {
        const float partner = kInterleaved ? head(pair, 1 - side) : head(pair ^ kPairs / 2, side);
        const bool is_first = kInterleaved ? side == 0 : pair < kPairs / 2;
        results[i][side] = turned(head(pair, side), partner, is_first, cosines[side], sines[side]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kPairsAtOnce; ++i) head(pair_in(kRound, i / 2), i % 2) = results[i / 2][i % 2];
  }

  // Neighbouring lanes swap a pair, so that a quad writes a whole 32-byte sector.
  static __device__ __forceinline__ void store_two_pairs(Head head, int pair, T* out, int width) {
    const int lane = lane_index() % 4, is_odd = lane % 2;
    const uint32_t left = pack_pair<T>(head(pair, 0), head(pair, 1));
    const uint32_t right = pack_pair<T>(head(pair + 1, 0), head(pair + 1, 1));
    const uint32_t other = __shfl_xor_sync(~0u, is_odd ? left : right, 1);
    const int col = 8 * (pair + is_odd) + lane / 2 * 4;
    if (col < width) *reinterpret_cast<uint2*>(out + col) = is_odd ? uint2{other, right} : uint2{left, other};
  }

  const ThreeProducts& job_;
};

struct TiledJob : ThreeProducts {
  using Output = HeadOutput;

  __device__ void prefetch_columns(int) const {}
  __device__ Output output(uint32_t, Mbarrier, int) const { return Output(*this); }
};

}  // namespace fv::qkv
