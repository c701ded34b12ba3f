// What the native norm and softmax kernels share.
//
// A cluster takes one row. Each block keeps its part in shared memory between the pass that gathers the
// statistics and the pass that writes the result, so that global memory is read once however wide the row.
#pragma once

#include "common/activations.cuh"
#include "common/elements.cuh"
#include "common/launch.cuh"
#include "native_fused/hopper.cuh"

namespace fv::rows {

using T = FV_DTYPE;

constexpr int kLevels = 4;
constexpr int kPiece = 16 / sizeof(T);  // the elements that a thread moves at once
constexpr int kMaxThreads = 512;
constexpr int kStatisticsBytes = kMaxThreads / 32 * sizeof(float4);

// Mirrors fused_vendor/backends/native/rows.py. Rows are numbered through up to kLevels dimensions,
// innermost first. The outputs are dense.
struct Strides {
  int64_t levels[kLevels];
  int64_t col;
};

struct Params {
  int32_t rows, width, cluster, threads, pieces_per_block, levels;
  int32_t sizes[kLevels];
  Activation activation;
  float eps, scale;
  Strides x, other;  // the other is the residual or the mask
  int64_t weight_stride, bias_stride;
};

template <class Element>
struct alignas(sizeof(Element) * kPiece < 16 ? sizeof(Element) * kPiece : 16) Piece {
  static constexpr int kWords = sizeof(Element) * kPiece / 4;
  uint32_t words[kWords];

  __device__ Element get(int i) const {
    constexpr int kPerWord = 4 / sizeof(Element);
    const uint32_t bits = words[i / kPerWord] >> (i % kPerWord * 8 * sizeof(Element));
    return reinterpret_cast<const Element&>(bits);
  }

  __device__ void unpack(float (&values)[kPiece]) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(Element) == 4) {
        values[i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = unpack_pair<Element>(words[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      }
    }
  }

  static __device__ Piece pack(const float (&values)[kPiece]) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(Element) == 4) {
        piece.words[i] = __float_as_uint(values[i]);
      } else {
        piece.words[i] = pack_pair<Element>(values[2 * i], values[2 * i + 1]);
      }
    }
    return piece;
  }
};

// This block's part of its row. Pieces start where the output is aligned, so when the width is odd, the first
// piece starts before the row does.
struct Part {
  uint32_t row;
  int width, first_col, pieces;

  static __device__ Part of_this_block(const Params& params) {
    const uint32_t row = blockIdx.x / params.cluster;
    const int skew = row * params.width % kPiece;
    const int first_col = blockIdx.x % params.cluster * params.pieces_per_block * kPiece - skew;
    return {row, params.width, first_col,
            min(params.pieces_per_block, (params.width - first_col + kPiece - 1) / kPiece)};
  }

  __device__ int col(int piece) const { return first_col + piece * kPiece; }
  __device__ bool is_whole(int piece) const { return col(piece) >= 0 && col(piece) + kPiece <= width; }
  __device__ bool holds(int piece, int i) const { return col(piece) + i >= 0 && col(piece) + i < width; }

  __device__ int64_t offset(const Params& params, const Strides& strides) const {
    int64_t offset = 0;
    uint32_t rest = row;
    for (int level = 0; level + 1 < params.levels; ++level) {
      offset += rest % params.sizes[level] * strides.levels[level];
      rest /= params.sizes[level];
    }
    return offset + rest * strides.levels[params.levels - 1];
  }

  // Elements outside the row are zero.
  template <class Element>
  __device__ Piece<Element> load(const Element* start, int64_t stride, int piece) const {
    const Element* first = start + col(piece);
    if (is_whole(piece) && stride == 1 && reinterpret_cast<uintptr_t>(first) % alignof(Piece<Element>) == 0) {
      return *reinterpret_cast<const Piece<Element>*>(first);
    }
    using Bits = std::conditional_t<sizeof(Element) == 4, uint32_t,
                                    std::conditional_t<sizeof(Element) == 2, uint16_t, uint8_t>>;
    constexpr int kPerWord = 4 / sizeof(Element);
    Piece<Element> result = {};
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const uint32_t bits =
          holds(piece, i) ? reinterpret_cast<const Bits*>(start)[(col(piece) + i) * stride] : 0;
      result.words[i / kPerWord] |= bits << (i % kPerWord * 8 * sizeof(Element));
    }
    return result;
  }

  template <class Element>
  __device__ void store(Element* matrix, int piece, const Piece<Element>& values) const {
    Element* first = matrix + int64_t{row} * width + col(piece);
    if (is_whole(piece)) {
      *reinterpret_cast<Piece<Element>*>(first) = values;
      return;
    }
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      if (holds(piece, i)) first[i] = values.get(i);
    }
  }

  // Calls use(piece, load(piece)) for this thread's pieces, with kBatch loads in flight.
  template <int kBatch, class Load, class Use>
  __device__ void for_each(Load&& load, Use&& use) const {
    for (int first = threadIdx.x; first < pieces; first += kBatch * blockDim.x) {
      decltype(load(0)) loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int piece = first + i * blockDim.x;
        if (piece < pieces) loaded[i] = load(piece);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int piece = first + i * blockDim.x;
        if (piece < pieces) use(piece, loaded[i]);
      }
    }
  }
};

// Statistics are four floats, with a neutral default value and an associative `merged`.
template <class Statistics>
__device__ __forceinline__ Statistics merge_warp(Statistics mine) {
  const auto shuffled = [](Statistics value, auto&& shuffle) {
    float4& v = reinterpret_cast<float4&>(value);
    v = {shuffle(v.x), shuffle(v.y), shuffle(v.z), shuffle(v.w)};
    return value;
  };
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    mine = mine.merged(shuffled(mine, [&](float v) { return __shfl_xor_sync(~0u, v, distance); }));
  }
  return shuffled(mine, [](float v) { return __shfl_sync(~0u, v, 0); });  // lanes may round differently
}

// Gives every thread of the cluster the same total. The block must call leave_cluster() before it exits.
template <class Statistics>
__device__ __forceinline__ Statistics merge_cluster(Statistics mine, const Params& params, uint8_t* shared) {
  static_assert(sizeof(Statistics) == sizeof(float4));
  Statistics* of_warp = reinterpret_cast<Statistics*>(shared);
  mine = merge_warp(mine);
  if (lane_index() == 0) of_warp[threadIdx.x / 32] = mine;
  const int warps = blockDim.x / 32;
  if (params.cluster == 1) {
    __syncthreads();
    return merge_warp(lane_index() < warps ? of_warp[lane_index()] : Statistics{});
  }
  cluster_arrive();
  cluster_wait();
  Statistics total = {};
  for (int i = lane_index(); i < warps * params.cluster; i += 32) {
    const float4 part = load_from_cluster(address_in_block(shared_address(of_warp + i % warps), i / warps));
    total = total.merged(reinterpret_cast<const Statistics&>(part));
  }
  total = merge_warp(total);
  cluster_arrive_relaxed();
  return total;
}

// A block must outlive its neighbours' reads of its statistics.
__device__ __forceinline__ void leave_cluster(const Params& params) {
  if (params.cluster > 1) cluster_wait();
}

template <auto kKernel, class Held, class... Pointers>
void launch_rows(const Params& params, cudaStream_t stream, Pointers... pointers) {
  allow_shared_bytes<kKernel>(kMaxSharedBytes);
  const int shared_bytes = kStatisticsBytes + params.pieces_per_block * sizeof(Piece<Held>);
  DependentLaunch(grid_of(int64_t{params.rows} * params.cluster), params.threads, params.cluster,
                  shared_bytes, stream)(kKernel, params, pointers...);
}

}  // namespace fv::rows
