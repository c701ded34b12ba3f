// What the native norm and softmax kernels share.
//
// A cluster takes one row. Each block keeps its part in shared memory between the pass that gathers the
// statistics and the pass that writes the result, so that global memory is read once however wide the row.
#pragma once

#include "common/activations.cuh"
#include "common/elements.cuh"
#include "common/launch.cuh"
#include "native_fused/sm90/threads.cuh"

namespace fv::rows {

using T = FV_DTYPE;

// Every operand comes in whole, aligned pieces. The checks that this saves are a third of the instructions.
constexpr bool kAligned = FV_ALIGNED;
constexpr int kLevels = 4;
constexpr int kPiece = 16 / sizeof(T);  // the elements that a thread moves at once
constexpr int kMostThreads = 512;
constexpr int kBlocksPerSm = 1024 / kMostThreads;  // at that size, which leaves a thread 64 registers
constexpr int kStatisticsBytes = kMostThreads / 32 * sizeof(float4);

// Mirrors fused_vendor/backends/native/rows.py. Rows are numbered through up to kLevels dimensions,
// innermost first. The outputs are dense.
struct Strides {
  int64_t levels[kLevels];
  int64_t col;
};

struct Params {
  int32_t rows, width, threads, cluster, pieces_per_block, levels, prefetching_blocks;
  int32_t sizes[kLevels];
  Activation activation;
  float eps, scale;
  void *x, *other, *weight, *bias, *out, *sums;  // the other is the residual or the mask
  Strides x_strides, other_strides;
  int64_t weight_stride, bias_stride;
};

template <class Element>
using Piece = Packed<Element, kPiece>;

// This block's part of its row. Pieces start where the output is aligned, so when the width is odd, the first
// piece starts before the row does.
struct Part {
  uint32_t row;
  int width, first_col, pieces;

  static __device__ Part of_this_block(const Params& params) {
    const uint32_t row = blockIdx.x / params.cluster;
    const int skew = kAligned ? 0 : row * params.width % kPiece;
    const int first_col = blockIdx.x % params.cluster * params.pieces_per_block * kPiece - skew;
    return {row, params.width, first_col,
            min(params.pieces_per_block, (params.width - first_col + kPiece - 1) / kPiece)};
  }

  __device__ int col(int piece) const { return first_col + piece * kPiece; }
  __device__ bool is_whole(int piece) const {
    return kAligned || (col(piece) >= 0 && col(piece) + kPiece <= width);
  }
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
    if (kAligned || (is_whole(piece) && stride == 1 &&
                     reinterpret_cast<uintptr_t>(first) % alignof(Piece<Element>) == 0)) {
      return *reinterpret_cast<const Piece<Element>*>(first);
    }
    return Piece<Element>::gather([&](int i) { return start + (col(piece) + i) * stride; },
                                  [&](int i) { return holds(piece, i); });
  }

  template <class Element>
  __device__ void store(Element* matrix, int piece, const Piece<Element>& values) const {
    Element* first = matrix + int64_t{row} * width + col(piece);
    if (is_whole(piece)) {
      *reinterpret_cast<Piece<Element>*>(first) = values;
    } else {
      values.scatter([&](int i) { return first + i; }, [&](int i) { return holds(piece, i); });
    }
  }

  // The first blocks start while the previous kernel runs out of work, and keep DRAM busy meanwhile.
  __device__ void prefetch(const Params& params, const T* x) const {
    if (kAligned && threadIdx.x == 0 && blockIdx.x < params.prefetching_blocks && pieces > 0) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(x + first_col), "r"(pieces * 16));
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

// The block's part of x. Where it can be, all of it is copied at once to where it will be held, which keeps
// more bytes in flight than registers could. Each thread takes the pieces that it copied itself.
template <class Held>
class Input {
 public:
  static constexpr bool kStaged = kAligned && std::is_same_v<Held, T>;

  __device__ Input(const Part& part, const T* x, int64_t stride, Piece<Held>* held)
      : part_(part), x_(x), stride_(stride), held_(held) {
    for (int piece = threadIdx.x; kStaged && piece < part.pieces; piece += blockDim.x) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(held + piece)),
                   "l"(x + part.col(piece))
                   : "memory");
    }
  }

  __device__ Piece<T> request(int piece) const {
    return kStaged ? Piece<T>{} : part_.load(x_, stride_, piece);
  }

  __device__ Piece<T> receive(int piece, const Piece<T>& requested) const {
    if constexpr (kStaged) {
      asm volatile("cp.async.wait_all;" ::: "memory");
      return held_[piece];
    } else {
      return requested;
    }
  }

 private:
  const Part& part_;
  const T* const x_;
  const int64_t stride_;
  Piece<Held>* const held_;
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
  const uint32_t warps = blockDim.x / 32;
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

template <auto kKernel, class Held>
void launch_rows(const Params& params, void*, cudaStream_t stream) {
  allow_shared_bytes<kKernel>(kMaxSharedBytes);
  const int shared_bytes = kStatisticsBytes + params.pieces_per_block * sizeof(Piece<Held>);
  DependentLaunch(grid_of(int64_t{params.rows} * params.cluster), params.threads, params.cluster,
                  shared_bytes, stream)(kKernel, params);
}

}  // namespace fv::rows
