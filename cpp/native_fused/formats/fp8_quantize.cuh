// Turns a 16-bit row into FP8 and its scales, with the bits that the reference in plain torch gives.
//
// A row stays in registers between finding its scale and rounding it, so it is read once. A kernel picks the
// rows, and brings a function that loads the Piece that starts at a column.
#pragma once

#include "common/fp8.cuh"
#include "common/launch.cuh"
#include "native_fused/sm90/threads.cuh"

namespace fv::quantize {

constexpr int kPerVector = 8;
constexpr int kVectors = 4;  // that a thread holds
constexpr int kMostThreads = 1024;

// x runs along a row, and y over the rows. A row that one warp can hold shares its block with others.
inline dim3 block_for(int k) {
  const int threads = lesser(kMostThreads, 32 * ceil_div(k, 32 * kVectors * kPerVector));
  return dim3(threads, threads == 32 ? 4 : 1);
}

__device__ __forceinline__ int own_row() { return blockIdx.x * blockDim.y + threadIdx.y; }
__device__ __forceinline__ int piece_width() { return blockDim.x * kVectors * kPerVector; }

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

// Where a row's FP8 values go. It has room for whole vectors.
struct Target {
  uint8_t* data;
  int k;
  bool is_in_place = false;  // each group then replaces the first half of its own source
};

// As much of a row as its threads hold at once. That is all of it, up to 32768 values.
template <class T>
struct Piece {
  using Vector = Packed<T, kPerVector>;

  int first_col;
  Vector vectors[kVectors];

  __device__ int col(int i) const { return first_col + (i * blockDim.x + threadIdx.x) * kPerVector; }

  template <bool kIsAligned>
  static __device__ __forceinline__ Piece load(const T* row, int64_t stride, int k, int first_col) {
    Piece piece = {first_col};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int col = piece.col(i);
      if constexpr (kIsAligned) {
        uint4 bits = {};
        if (col < k) bits = __ldcs(reinterpret_cast<const uint4*>(row + col));
        piece.vectors[i] = {bits.x, bits.y, bits.z, bits.w};
      } else {
        piece.vectors[i] = Vector::gather([&](int j) { return row + (col + j) * stride; },
                                          [&](int j) { return col + j < k; });
      }
    }
    return piece;
  }

  __device__ __forceinline__ float largest(int i) const { return largest_magnitude<T>(vectors[i].words); }

  __device__ __forceinline__ float largest() const {
    float result = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) result = fmaxf(result, largest(i));
    return result;
  }

  __device__ __forceinline__ void store(const Target& target, int i, float inverse) const {
    float v[kPerVector];
    vectors[i].unpack(v);
#pragma unroll
    for (float& value : v) value *= inverse;
    if (target.is_in_place) __syncwarp();  // a lane overwrites what its neighbour has loaded
    if (col(i) >= target.k) return;
    const int gap = target.is_in_place ? col(i) & -kScaleSpan : 0;
    *reinterpret_cast<uint2*>(target.data + col(i) + gap) = {pack_fp8(v[0], v[1], v[2], v[3]),
                                                             pack_fp8(v[4], v[5], v[6], v[7])};
  }
};

template <class Load>
__device__ __forceinline__ void by_group(Load&& load, const Target& target, float* scales) {
  constexpr int kLanes = kScaleSpan / kPerVector;
  for (int col = 0; col < target.k; col += piece_width()) {
    const auto piece = load(col);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float scale = fp8_scale_for(largest_of_lanes<kLanes>(piece.largest(i)));
      if (threadIdx.x % kLanes == 0 && piece.col(i) < target.k) scales[piece.col(i) / kScaleSpan] = scale;
      piece.store(target, i, __frcp_rn(scale));
    }
  }
}

// A row of several pieces is read twice, but for its last one.
template <bool kIsOnePiece = false, class Load>
__device__ __forceinline__ void by_row(Load&& load, const Target& target, float* place_of_scale) {
  auto piece = load(0);
  float largest = piece.largest();
  while (!kIsOnePiece && piece.first_col + piece_width() < target.k) {
    piece = load(piece.first_col + piece_width());
    largest = fmaxf(largest, piece.largest());
  }
  const float scale =
      fp8_scale_for(joined_over_row<0>(largest, [](float a, float b) { return fmaxf(a, b); }));
  const float inverse = __frcp_rn(scale);
  if (threadIdx.x == 0) *place_of_scale = scale;
  while (true) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) piece.store(target, i, inverse);
    if (kIsOnePiece || piece.first_col == 0) return;
    piece = load(piece.first_col - piece_width());
  }
}

}  // namespace fv::quantize
