// Quantises the rows of a 16-bit x, ahead of the tiled GEMM.
// A LayerNorm or an RMSNorm may come first, whose result then never reaches memory.
//
// Rows are taken from the last to the first: that starts on what the previous kernel left in L2, and ends on
// what the GEMM reads first.

#include "native_fused/formats/fp8_quantize.cuh"

namespace fv::quantize {

using T = FV_DTYPE;
constexpr bool kByGroup = FV_BY_GROUP;
constexpr bool kNormalises = FV_NORMALISES;  // rows must then be aligned, and fit in one Piece
constexpr bool kCentred = FV_CENTRED;
using Affine = FV_AFFINE_DTYPE;  // of the norm's weight and bias

// Up to here a call waits on latency, so it asks for x's lines of cache before the previous kernel ends.
constexpr int kFewRows = 256;
constexpr int kPerLine = 128 / sizeof(T);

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

template <int kUse, class Piece, class Term>
__device__ __forceinline__ float mean_of(const Piece& piece, int k, Term&& term) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (piece.col(i) >= k) continue;
    float values[kPerVector];
    piece.vectors[i].unpack(values);
#pragma unroll
    for (const float value : values) sum += term(value);
  }
  return joined_over_row<kUse>(sum, [](float a, float b) { return a + b; }) / k;
}

__device__ __forceinline__ void normalise(Piece<T>& piece, const Params& params) {
  const float mean = kCentred ? mean_of<1>(piece, params.k, [](float value) { return value; }) : 0;
  const float variance =
      mean_of<2>(piece, params.k, [&](float value) { return (value - mean) * (value - mean); });
  const float inverse_deviation = rsqrtf(variance + params.eps);
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (piece.col(i) >= params.k) continue;
    float values[kPerVector];
    const auto apply = [&](const Affine* vector, auto&& step) {
      if (vector == nullptr) return;
      float operands[kPerVector];
      const auto loaded = *reinterpret_cast<const Packed<Affine, kPerVector>*>(vector + piece.col(i));
      loaded.unpack(operands);
#pragma unroll
      for (int j = 0; j < kPerVector; ++j) step(values[j], operands[j]);
    };
    piece.vectors[i].unpack(values);
#pragma unroll
    for (float& value : values) value = (value - mean) * inverse_deviation;
    apply(params.weight, [](float& value, float weight) { value *= weight; });
    if (kCentred) apply(params.bias, [](float& value, float bias) { value += bias; });
    piece.vectors[i] = Packed<T, kPerVector>::pack(values);
  }
}

template <bool kIsAligned>
__global__ void __launch_bounds__(kMostThreads) quantize_x(const __grid_constant__ Params params) {
  const int row = params.m - 1 - own_row();
  const T* x = params.x + row * params.row_stride;
  // The GEMM prefetches its weights meanwhile.
  let_next_kernel_start();
  if (kIsAligned && params.m <= kFewRows && row >= 0 && threadIdx.x * kPerLine < params.k)
    prefetch_to_l2(x + threadIdx.x * kPerLine);
  wait_for_previous_kernel();
  if (row < 0) return;
  const auto load = [&](int first_col) {
    auto piece = Piece<T>::template load<kIsAligned>(x, params.col_stride, params.k, first_col);
    if constexpr (kNormalises) normalise(piece, params);
    return piece;
  };
  const Target target = {params.data + row * params.data_stride, params.k};
  if constexpr (kByGroup) {
    by_group(load, target, params.scale + row * ceil_div(params.k, kScaleSpan));
  } else {
    by_row</*kIsOnePiece=*/kNormalises>(load, target, params.scale + row);
  }
}

void launch(const Params& params, void*, cudaStream_t stream) {
  const dim3 block = block_for(params.k);
  const uintptr_t starts = reinterpret_cast<uintptr_t>(params.x) | (params.row_stride | params.k) * sizeof(T);
  const bool is_aligned = params.col_stride == 1 && starts % 16 == 0;
  DependentLaunch(grid_of(ceil_div(params.m, block.y)), block, dim3(1), 0, stream)(
      is_aligned ? quantize_x<true> : quantize_x<kNormalises>, params);
}

}  // namespace fv::quantize

FV_DEFINE_LIBRARY(fv::quantize::Params, fv::quantize::launch)
