// The tiled GEMM with a result in FP8, in groups of 128 columns, for the GEMM that follows it.
//
// It gives the bits that quantize.cu would make of the 16-bit result. A group of a row lies in the four lanes
// of a quad. A gated tile has only half a group, and the next block of its cluster has the other half.

#include "native_fused/gemm/tiled_kernel.cuh"
#include "native_fused/gemm/tiled_readers.cuh"

namespace fv::tiled {

static_assert(kTileN == kScaleSpan && kThreadRows <= 4);

// `out` has the FP8 data. It is dense, and its rows are whole groups.
struct Params : GemmParams {
  float* out_scale;
  Cluster cluster;
};

// Each lane of a quad has two bytes of each of four runs of 8 columns. Afterwards it has one whole run.
__device__ __forceinline__ uint2 transposed_in_quad(uint32_t first_two, uint32_t last_two) {
  const bool is_upper = lane_index() & 2, is_odd = lane_index() & 1;
  const uint32_t taken = __shfl_xor_sync(~0u, is_upper ? first_two : last_two, 2);
  const uint32_t low = is_upper ? taken : first_two, high = is_upper ? last_two : taken;
  const uint32_t kept = __byte_perm(low, high, is_odd ? 0x7632 : 0x5410);
  const uint32_t other = __shfl_xor_sync(~0u, __byte_perm(low, high, is_odd ? 0x5410 : 0x7632), 1);
  const uint32_t even = is_odd ? other : kept, odd = is_odd ? kept : other;
  return {__byte_perm(even, odd, 0x5410), __byte_perm(even, odd, 0x7632)};
}

class QuantizingOutput {
  static constexpr int kPerBlock = kOutN / 2, kValues = kOutBlocks * kPerBlock, kRuns = kOutN / 8;
  static constexpr int kMessageBytes = 32 * sizeof(float);

  template <class Part>
  struct NoMatrix {
    template <class Use>
    __device__ void read(std::nullptr_t, Use&&) const {}
  };

  struct AlignedVectors {
    static constexpr bool vectors_in_pairs = true;
  };

 public:
  using Columns = GemmEpilogue::Start<VectorReader>;
  static constexpr int kBarriersPerWarp = 2;

  __device__ QuantizingOutput(const GemmParams& gemm, float* scales, uint32_t shared, Mbarrier barriers,
                              int warp)
      : gemm_(gemm), scales_(scales), shared_(shared), barriers_(barriers), warp_(warp) {}

  __device__ __forceinline__ Columns load_columns(int tile_col, int warp_row) const {
    Columns columns;
    columns.for_readers(gemm_,
                        [&](auto& reader) { reader.load(gemm_, AlignedVectors{}, tile_col, warp_row); });
    return columns;
  }

  __device__ void prepare(Corner) const {}
  __device__ void move_down(Corner) const {}
  __device__ void finish() const {}

  __device__ __forceinline__ void write(const Accumulators& accumulators, Columns& columns, Corner corner,
                                        bool) {
    float values[kValues], ups[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values[i] = accumulators[i / kPerBlock][i % kPerBlock];
      ups[i] = accumulators[i / kPerBlock][i % kPerBlock + kAccumulators - kPerBlock];
    }
    columns.apply(gemm_, Sums<kValues>{values, ups}, nullptr);

    uint32_t pairs[kThreadRows][kRuns];
    static_for<kOutBlocks>([&](auto block) {
      float* own = values + block * kPerBlock;
      GemmEpilogue::Rest<NoMatrix>().apply(gemm_, Sums<kPerBlock>{own, ups + block * kPerBlock}, nullptr);
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i)
        pairs[2 * block + i % 2][i / 2] = pack_pair<T>(own[2 * i], own[2 * i + 1]);
    });
    float largest[kThreadRows];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row)
      largest[row] = largest_of_lanes<4>(largest_magnitude<T>(pairs[row]));
    if constexpr (kGated) join_with_neighbour(largest);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      store(pairs[i], fp8_scale_for(largest[i]), corner.row + lane_index() / 4 + i % 2 * 8 + i / 2 * kMmaM,
            corner.col);
    }
  }

 private:
  // The same warp of the other block may be one tile ahead, so messages take turns in two places.
  __device__ __forceinline__ void join_with_neighbour(float (&largest)[kThreadRows]) {
    const int place = 2 * warp_ + tiles_ % 2;
    const uint32_t message = shared_ + kSlotsOffset + place * kMessageBytes;
    const Mbarrier arrived = barriers_[place];
    float sent = largest[0];
#pragma unroll
    for (int i = 1; i < kThreadRows; ++i) sent = lane_index() % 4 == i ? largest[i] : sent;
    if (elect_one()) arrived.arrive_expecting(kMessageBytes);
    send_to_block(message + lane_index() * sizeof(float), sent, arrived, blockIdx.x % 2 ^ 1);
    arrived.wait(tiles_++ / 2 % 2);
#pragma unroll
    for (int i = 0; i < kThreadRows; i += 2) {
      const float2 theirs = load_shared_pair(message + (lane_index() / 4 * 4 + i) * sizeof(float));
      largest[i] = fmaxf(largest[i], theirs.x), largest[i + 1] = fmaxf(largest[i + 1], theirs.y);
    }
  }

  __device__ __forceinline__ void store(const uint32_t (&pairs)[kRuns], float scale, int row, int col) const {
    const bool is_inside = row < gemm_.m && col < gemm_.n;
    const int64_t first = int64_t{row} * gemm_.n + col;
    if (is_inside && lane_index() % 4 == 0 && col % kScaleSpan == 0) scales_[first / kScaleSpan] = scale;
    const float inverse = __frcp_rn(scale);
    const auto two_runs = [&](int run) {
      const float2 a = unpack_pair<T>(pairs[run]), b = unpack_pair<T>(pairs[run + 1]);
      return pack_fp8(a.x * inverse, a.y * inverse, b.x * inverse, b.y * inverse);
    };
    uint2* target = reinterpret_cast<uint2*>(gemm_.out.as<uint8_t>() + first) + lane_index() % 4;
#pragma unroll
    for (int run = 0; run < kRuns; run += 4) {
      const uint2 bytes = transposed_in_quad(two_runs(run), two_runs(run + 2));
      if (is_inside) target[run] = bytes;
    }
  }

  const GemmParams& gemm_;
  float* const scales_;
  const uint32_t shared_;
  const Mbarrier barriers_;
  const int warp_;
  uint32_t tiles_ = 0;  // that this warp has finished
};

struct QuantizingLinear : OneProduct {
  using Output = QuantizingOutput;

  float* out_scale;

  void plan(const Params& given) { params = given, out_scale = given.out_scale; }

  __device__ void prefetch_columns(int col) const {
    Output::Columns().for_readers(params, [&](auto& reader) { reader.prefetch(params, col); });
  }

  __device__ Output output(uint32_t shared, Mbarrier barriers, int warp) const {
    return Output(params, out_scale, shared, barriers, warp);
  }
};

void launch(const Params& params, void*, cudaStream_t stream) {
  if (kGated && (params.cluster.log_high != 0 || params.cluster.log_wide != 1)) {
    fail("%s", "a gated tile needs a cluster of 1x2 to quantise");
  }
  launch_job<QuantizingLinear>(params, params.cluster, stream);
}

}  // namespace fv::tiled

FV_DEFINE_LIBRARY(fv::tiled::Params, fv::tiled::launch)
