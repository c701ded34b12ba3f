// Quantises the rows of a 16-bit x, ahead of the tiled GEMM. It gives the bits of `quantize_input`.
// A LayerNorm or an RMSNorm may come first, whose result then never reaches memory.
//
// A row stays in registers between finding its scale and rounding it, so it is read once. Rows are taken
// from the last to the first: that starts on what the previous kernel left in L2, and ends on what the GEMM
// reads first.

#include "common/fp8.cuh"
#include "common/launch.cuh"
#include "native_fused/sm90/threads.cuh"

namespace fv::quantize {

using T = FV_DTYPE;
constexpr bool kByGroup = FV_BY_GROUP;
constexpr bool kNormalises = FV_NORMALISES;  // rows must then be aligned, and fit in one Piece
constexpr bool kCentred = FV_CENTRED;
using Affine = FV_AFFINE_DTYPE;  // of the norm's weight and bias

constexpr int kPerVector = 8;
constexpr int kVectors = 4;  // that a thread holds
constexpr int kMostThreads = 1024;
// Up to here a call waits on latency, so it asks for x's lines of cache before the previous kernel ends.
constexpr int kFewRows = 256;
constexpr int kPerLine = 128 / sizeof(T);
// A row that one warp can hold shares its block with others.
constexpr int kShortRowsPerBlock = 4;

using Vector = Packed<T, kPerVector>;

// Mirrors fused_vendor/backends/native/fp8_quantize.py. Strides count elements.
struct Params {
  const T* x;
  uint8_t* data;  // its rows are padded to whole vectors
  float* scale;
  const Affine *weight, *bias;
  int32_t m, k;
  int64_t row_stride, col_stride, data_stride;
  float eps;
};

// Gives every thread of a row the same total. Each use in a kernel needs a kUse of its own.
template <int kUse, class Join>
__device__ __forceinline__ float joined_over_row(float value, Join&& join) {
  __shared__ float of_warps[kMostThreads / 32];
  const auto over_warp = [&](float each) {
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) each = join(each, __shfl_xor_sync(~0u, each, lanes));
    return each;
  };
  value = over_warp(value);
  if (blockDim.x == 32) return value;
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return over_warp(lane_index() < blockDim.x / 32 ? of_warps[lane_index()] : 0.0f);
}

// As much of a row as its threads hold at once. That is all of it, up to 32768 values.
template <bool kIsAligned>
struct Piece {
  Vector vectors[kVectors];
  int first_col;

  static __device__ int width() { return blockDim.x * kVectors * kPerVector; }
  __device__ int col(int i) const { return first_col + (i * blockDim.x + threadIdx.x) * kPerVector; }

  __device__ __forceinline__ Piece(const Params& params, int row, int first_col) : first_col(first_col) {
    const T* x = params.x + row * params.row_stride;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (kIsAligned) {
        uint4 bits = {};
        if (col(i) < params.k) bits = __ldcs(reinterpret_cast<const uint4*>(x + col(i)));
        vectors[i] = {bits.x, bits.y, bits.z, bits.w};
      } else {
        vectors[i] = Vector::gather([&](int j) { return x + (col(i) + j) * params.col_stride; },
                                    [&](int j) { return col(i) + j < params.k; });
      }
    }
    if constexpr (kNormalises) normalise(params);
  }

  template <int kUse, class Term>
  __device__ __forceinline__ float mean_of(const Params& params, Term&& term) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (col(i) >= params.k) continue;
      float values[kPerVector];
      vectors[i].unpack(values);
#pragma unroll
      for (const float value : values) sum += term(value);
    }
    return joined_over_row<kUse>(sum, [](float a, float b) { return a + b; }) / params.k;
  }

  __device__ __forceinline__ void normalise(const Params& params) {
    const float mean = kCentred ? mean_of<1>(params, [](float value) { return value; }) : 0;
    const float variance = mean_of<2>(params, [&](float value) { return (value - mean) * (value - mean); });
    const float inverse_deviation = rsqrtf(variance + params.eps);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (col(i) >= params.k) continue;
      float values[kPerVector];
      const auto apply = [&](const Affine* vector, auto&& step) {
        if (vector == nullptr) return;
        float operands[kPerVector];
        const auto loaded = *reinterpret_cast<const Packed<Affine, kPerVector>*>(vector + col(i));
        loaded.unpack(operands);
#pragma unroll
        for (int j = 0; j < kPerVector; ++j) step(values[j], operands[j]);
      };
      vectors[i].unpack(values);
#pragma unroll
      for (float& value : values) value = (value - mean) * inverse_deviation;
      apply(params.weight, [](float& value, float weight) { value *= weight; });
      if (kCentred) apply(params.bias, [](float& value, float bias) { value += bias; });
      vectors[i] = Vector::pack(values);
    }
  }

  __device__ __forceinline__ float largest() const {
    float result = 0;
#pragma unroll
    for (const Vector& vector : vectors) result = fmaxf(result, largest_magnitude<T>(vector.words));
    return result;
  }

  __device__ __forceinline__ void store(const Params& params, int row, int i, float inverse) const {
    float v[kPerVector];
    vectors[i].unpack(v);
#pragma unroll
    for (float& value : v) value *= inverse;
    if (col(i) >= params.k) return;
    *reinterpret_cast<uint2*>(params.data + row * params.data_stride + col(i)) = {
        pack_fp8(v[0], v[1], v[2], v[3]), pack_fp8(v[4], v[5], v[6], v[7])};
  }
};

template <class Piece>
__device__ __forceinline__ void by_group(const Params& params, int row) {
  constexpr int kLanes = kScaleSpan / kPerVector;
  float* scales = params.scale + row * ceil_div(params.k, kScaleSpan);
  for (int col = 0; col < params.k; col += Piece::width()) {
    const Piece piece(params, row, col);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float scale =
          fp8_scale_for(largest_of_lanes<kLanes>(largest_magnitude<T>(piece.vectors[i].words)));
      if (threadIdx.x % kLanes == 0 && piece.col(i) < params.k) scales[piece.col(i) / kScaleSpan] = scale;
      piece.store(params, row, i, __frcp_rn(scale));
    }
  }
}

template <class Piece>
__device__ __forceinline__ void by_row(const Params& params, int row) {
  Piece piece(params, row, 0);
  float largest = piece.largest();
  while (!kNormalises && piece.first_col + Piece::width() < params.k) {
    piece = Piece(params, row, piece.first_col + Piece::width());
    largest = fmaxf(largest, piece.largest());
  }
  const float scale =
      fp8_scale_for(joined_over_row<0>(largest, [](float a, float b) { return fmaxf(a, b); }));
  const float inverse = __frcp_rn(scale);
  if (threadIdx.x == 0) params.scale[row] = scale;
  while (true) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) piece.store(params, row, i, inverse);
    if (kNormalises || piece.first_col == 0) return;
    piece = Piece(params, row, piece.first_col - Piece::width());
  }
}

template <bool kIsAligned>
__global__ void __launch_bounds__(kMostThreads) quantize_x(const __grid_constant__ Params params) {
  const int row = params.m - 1 - static_cast<int>(blockIdx.x * blockDim.y + threadIdx.y);
  // The GEMM prefetches its weights meanwhile.
  let_next_kernel_start();
  if (kIsAligned && params.m <= kFewRows && row >= 0 && threadIdx.x * kPerLine < params.k)
    prefetch_to_l2(params.x + row * params.row_stride + threadIdx.x * kPerLine);
  wait_for_previous_kernel();
  if (row < 0) return;
  if constexpr (kByGroup) {
    by_group<Piece<kIsAligned>>(params, row);
  } else {
    by_row<Piece<kIsAligned>>(params, row);
  }
}

void launch(const Params& params, void*, cudaStream_t stream) {
  const int threads = lesser(kMostThreads, 32 * ceil_div(params.k, 32 * kVectors * kPerVector));
  const int rows = threads == 32 ? kShortRowsPerBlock : 1;
  const uintptr_t starts = reinterpret_cast<uintptr_t>(params.x) | (params.row_stride | params.k) * sizeof(T);
  const bool is_aligned = params.col_stride == 1 && starts % 16 == 0;
  DependentLaunch(grid_of(ceil_div(params.m, rows)), dim3(threads, rows), dim3(1), 0, stream)(
      is_aligned ? quantize_x<true> : quantize_x<kNormalises>, params);
}

}  // namespace fv::quantize

FV_DEFINE_LIBRARY(fv::quantize::Params, fv::quantize::launch)
