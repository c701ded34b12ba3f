// The tiled GEMM with a residual, followed by a LayerNorm or an RMSNorm of its rows.
//
// A tile holds only part of a row. So each warp leaves the moments of its part in global memory, waits there
// for those of the other tiles, and normalises the values that it still has in registers.
//
// That wait ends only if all of a row's tiles run at once, so the launch is cooperative. Where the context
// has too few SMs for that, the kernel runs twice. The first run only leaves the moments and waits for none,
// and the second finds them all there. Both ways give the same bits.

#include "native_fused/gemm/row_scheduler.cuh"
#include "native_fused/gemm/tiled_kernel.cuh"
#include "native_fused/gemm/tiled_output.cuh"

namespace fv::tiled {

constexpr bool kCentred = FV_CENTRED;  // LayerNorm, as against RMSNorm

// N is a whole number of tiles, and TMA can move every matrix.
struct Params : GemmParams {
  const T *norm_weight, *norm_bias;  // either may be null
  double eps;
  Cluster cluster;
};

// Of one row of one tile. They are written and read as one word.
struct alignas(8) Moments {
  float mean, squares;  // squares are taken about the mean

  // Arithmetic gives only one kind of NaN, and these bits are another.
  static constexpr uint32_t kAbsent = ~0u;

  __device__ bool is_absent() const { return __float_as_uint(squares) == kAbsent; }

  __device__ void publish(Moments* place) const {
    asm volatile(
        "{.reg .b64 both; mov.b64 both, {%1, %2}; st.relaxed.gpu.global.b64 [%0], both;}" ::"l"(place),
        "f"(mean), "f"(squares));
  }

  static __device__ Moments poll(const Moments* place) {
    Moments found;
    asm volatile("{.reg .b64 both; ld.relaxed.gpu.global.b64 both, [%2]; mov.b64 {%0, %1}, both;}"
                 : "=f"(found.mean), "=f"(found.squares)
                 : "l"(place));
    return found;
  }
};

__global__ void mark_absent(uint2* moments, int64_t count) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) moments[index] = {Moments::kAbsent, Moments::kAbsent};
}

struct Norm {
  Moments* moments;  // [tiles across, m]
  const T *weight, *bias;
  float eps;
  int awaited_tiles;  // all of a row, or none
};

class NormalizingOutput : public Output {
  static constexpr int kPerBlock = kOutN / 2;
  // Each lane of a quad answers for one of the quad's rows, or for two if it has more than four.
  static constexpr int kOwnRows = ceil_div(kThreadRows, 4);
  static constexpr int kPolledAtOnce = 4 / kOwnRows;

  // What turns a deviation from the tile's mean into a normalised value.
  struct Line {
    float slope, offset;
  };

 public:
  __device__ NormalizingOutput(const Output& output, const Norm& norm) : Output(output), norm_(norm) {}

  __device__ __forceinline__ void prepare(Corner corner) const {
    Output::prepare(corner);
    const int col = corner.col + fresh_lane_index() * (kOutN - 1) / 31;
    if (norm_.weight != nullptr) prefetch_to_l1(norm_.weight + col);
    if (norm_.bias != nullptr) prefetch_to_l1(norm_.bias + col);
  }

  __device__ __forceinline__ void write(const Accumulators& accumulators, Columns& columns, Corner corner,
                                        bool is_last) {
    float values[kValues];
    apply_epilogue<false>(accumulators, values, columns, corner, is_last);

    Moments own[kOwnRows] = {};
    static_for<kThreadRows>([&](auto row) {
      const Moments moments = centre(values + first_of(row));
      if (fresh_lane_index() % 4 == row % 4) own[row / 4] = moments;
    });
    Line lines[kOwnRows];
    exchange(own, lines, corner);
    static_for<kThreadRows>([&](auto row) {
      const float slope = __shfl_sync(~0u, lines[row / 4].slope, row, 4);
      const float offset = kCentred ? __shfl_sync(~0u, lines[row / 4].offset, row, 4) : 0;
      for_row(values + first_of(row), [&](float& value, int) { value = fmaf(value, slope, offset); });
    });
    apply_weight_and_bias(values, corner.col);
    store(values, corner, is_last);
    pass_on_slots(is_last);
  }

 private:
  static constexpr __device__ int first_of(int thread_row) {
    return thread_row / 2 * kPerBlock + thread_row % 2 * 2;
  }

  // Calls body(value, 0 or 1), for two chains of additions side by side.
  template <class Body>
  static __device__ __forceinline__ void for_row(float* first, Body&& body) {
#pragma unroll
    for (int i = 0; i < kPerBlock; i += 4) body(first[i], 0), body(first[i + 1], 1);
  }

  static __device__ __forceinline__ float sum_of_quad(const float (&parts)[2]) {
    const float sum = parts[0] + parts[1], of_pair = sum + __shfl_xor_sync(~0u, sum, 1);
    return of_pair + __shfl_xor_sync(~0u, of_pair, 2);
  }

  // Replaces a row's values by their deviations from the tile's mean.
  static __device__ __forceinline__ Moments centre(float* row) {
    float mean = 0, sums[2] = {}, squares[2] = {};
    if constexpr (kCentred) {
      for_row(row, [&](float value, int side) { sums[side] += value; });
      mean = sum_of_quad(sums) * (1.0f / kOutN);
      for_row(row, [&](float& value, int) { value -= mean; });
    }
    for_row(row, [&](float value, int side) { squares[side] = fmaf(value, value, squares[side]); });
    return {mean, sum_of_quad(squares)};
  }

  __device__ __forceinline__ void exchange(const Moments (&own)[kOwnRows], Line (&lines)[kOwnRows],
                                           Corner corner) const {
    const int lane = fresh_lane_index(), tiles = norm_.awaited_tiles;
    const int64_t m = gemm_.m;
    int rows[kOwnRows];
    bool is_inside[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int number = 4 * i + lane % 4;
      rows[i] = corner.row + lane / 4 + number % 2 * 8 + number / 2 * kMmaM;
      is_inside[i] = number < kThreadRows && rows[i] < m;
      if (is_inside[i]) own[i].publish(norm_.moments + corner.col / kOutN * m + rows[i]);
    }
    // Both are taken about this tile's mean, which is near enough to the row's that little cancels.
    float gaps[kOwnRows] = {}, squares[kOwnRows] = {};
#pragma unroll 1
    for (int first = 0; first < tiles;) {
      Moments found[kOwnRows][kPolledAtOnce];
      bool is_early = false;
      static_for<kOwnRows * kPolledAtOnce>([&](auto index) {
        const int i = index % kOwnRows, tile = first + index / kOwnRows;
        Moments& each = found[i][index / kOwnRows] = {own[i].mean, 0};
        if (is_inside[i] && tile < tiles) each = Moments::poll(norm_.moments + tile * m + rows[i]);
      });
      for (const auto& of_row : found) {
        for (const Moments& each : of_row) is_early |= each.is_absent();
      }
      if (__any_sync(~0u, is_early)) continue;
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        for (const Moments& each : found[i]) {
          const float gap = each.mean - own[i].mean;
          gaps[i] += gap, squares[i] += fmaf(gap * kOutN, gap, each.squares);
        }
      }
      first += kPolledAtOnce;
    }
    const float per_column = __frcp_rn(gemm_.n);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float gap = gaps[i] * kOutN * per_column;
      const float slope = rsqrtf(fmaf(-gap, gap, squares[i] * per_column) + norm_.eps);
      lines[i] = {slope, -gap * slope};
    }
  }

  __device__ __forceinline__ void apply_weight_and_bias(float (&values)[kValues], int tile_col) const {
    const int col = tile_col + fresh_lane_index() % 4 * 2;
    const auto pair_of = [&](const T* vector, int run, float otherwise) {
      const uint32_t* pairs = reinterpret_cast<const uint32_t*>(vector + col);
      return unpack_pair<T>(vector == nullptr ? pack_pair<T>(otherwise, otherwise) : pairs[4 * run]);
    };
#pragma unroll
    for (int run = 0; run < kOutN / 8; ++run) {
      const float2 weight = pair_of(norm_.weight, run, 1);
      const float2 bias = pair_of(kCentred ? norm_.bias : nullptr, run, 0);
#pragma unroll
      for (int i = 0; i < 2 * kThreadRows; i += 2) {
        float* pair = values + first_of(i / 2) + 4 * run;
        pair[0] = fmaf(pair[0], weight.x, bias.x), pair[1] = fmaf(pair[1], weight.y, bias.y);
      }
    }
  }

  const Norm& norm_;
};

struct ParamsWithRoom : Params {
  Moments* moments;
};

struct NormalizingLinear : OneProduct {
  using Output = NormalizingOutput;

  OutputPlan output_plan;
  Norm norm;

  void plan(const ParamsWithRoom& given) {
    params = given;
    Output::plan(params, output_plan);
    if (!output_plan.stages_by_tma) fail("%s", "a norm needs a residual and aligned operands");
    norm = {given.moments, given.norm_weight, given.norm_bias, static_cast<float>(given.eps),
            params.n / kOutN};
  }

  __device__ void prefetch_columns(int col) const { Output::prefetch_columns(params, col); }

  __device__ Output output(uint32_t shared, Mbarrier barriers, int warp) const {
    return Output({params, output_plan, shared, barriers, warp}, norm);
  }
};

void launch(const Params& params, void* workspace, cudaStream_t stream) {
  if (params.n % (kOutN << params.cluster.log_wide)) fail("%s", "a row must be a whole number of tiles");
  constexpr int kMarkers = 256;
  const int64_t count = int64_t{params.m} * (params.n / kOutN);
  DependentLaunch(grid_of(ceil_div(count, kMarkers)), kMarkers, 1, 0, stream)(
      mark_absent, static_cast<uint2*>(workspace), count);
  const ParamsWithRoom with_room = {params, static_cast<Moments*>(workspace)};
  const Launcher<NormalizingLinear, RowScheduler> launcher = {params.cluster, stream};
  // It is asked anew each time, since a green context or an MPS share has only part of its device.
  const int room = lesser(launcher.room(), params.sm_count / params.cluster.size());
  const int in_a_row = params.n / (kOutN << params.cluster.log_wide);
  const auto args = launcher.plan(with_room, max(room, in_a_row));
  if (in_a_row <= room && launcher.with_clusters(args.scheduler.clusters).all_at_once(launcher.kKernel, args))
    return;
  auto without_waiting = args;
  without_waiting.job.norm.awaited_tiles = 0;
  launcher.launch(without_waiting);
  launcher.launch(args);
}

}  // namespace fv::tiled

FV_DEFINE_LIBRARY(fv::tiled::Params, fv::tiled::launch)
