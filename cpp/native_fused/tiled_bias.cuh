// The bias of one tile of the tiled GEMM, and the up bias if it is gated.
//
// It is added to the finished sums. Sums that started from it would round it away whenever they grow large
// and then cancel. The accumulators leave few registers, so each lane loads only a share of the columns, and
// fetches those that it needs from its neighbours.
#pragma once

#include "native_fused/tiled_config.cuh"

namespace fv::tiled {

class TileBias {
  static constexpr int kBiases = kGated ? 2 : 1;
  static constexpr int kPairsPerLane = ceil_div(kOutN, 64);

 public:
  static void describe(Arguments& args) {
    const auto in_pairs = [&](const T* bias, const Layout& layout) {
      return !bias ||
             (layout.col_stride == 1 && args.params.n % 2 == 0 && reinterpret_cast<uintptr_t>(bias) % 4 == 0);
    };
    args.bias_in_pairs = in_pairs(args.pointers.bias, args.params.bias) &&
                         in_pairs(args.pointers.up_bias, args.params.up_bias);
  }

  static __device__ void prefetch(const Arguments& args, int tile_col) {
#pragma unroll
    for (int which = 0; which < kBiases; ++which) {
      if (data(args, which)) prefetch_to_l2(locate(args, which, tile_col + lane_index() * kOutN / 31));
    }
  }

  // Called before the main loop. Nothing waits for whole pairs until that has ended.
  __device__ TileBias(const Arguments& args, int tile_col) : args_(args) {
#pragma unroll
    for (int which = 0; which < kBiases; ++which) {
      if (data(args, which) == nullptr) continue;
#pragma unroll
      for (int i = 0; i < kPairsPerLane; ++i) {
        const int col = tile_col + 64 * i + 2 * lane_index();
        if (args.bias_in_pairs) {
          pairs_[which][i] =
              *reinterpret_cast<const uint32_t*>(data(args, which) + min(col, args.params.n - 2));
        } else {
          const auto at = [&](int side) { return locate(args, which, col + side); };
          pairs_[which][i] = Packed<T, 2>::gather(at, [](int) { return true; }).words[0];
        }
      }
    }
  }

  __device__ __forceinline__ void add_to(Accumulators& accumulators) const {
#pragma unroll
    for (int which = 0; which < kBiases; ++which) {
      if (data(args_, which) == nullptr) continue;
#pragma unroll
      for (int j = 0; j < kOutN / 8; ++j) {
        const int holder = j % 8 * 4 + lane_index() % 4;
        const float2 pair = unpack_pair<T>(__shfl_sync(~0u, pairs_[which][j / 8], holder));
#pragma unroll
        for (auto& block : accumulators) {
          float* values = block + which * kOutN / 2 + 4 * j;
          values[0] += pair.x, values[1] += pair.y, values[2] += pair.x, values[3] += pair.y;
        }
      }
    }
  }

 private:
  static __device__ const T* data(const Arguments& args, int which) {
    return which == 0 ? args.pointers.bias : args.pointers.up_bias;
  }

  // Columns past the matrix repeat its last one. Their results are never stored.
  static __device__ const T* locate(const Arguments& args, int which, int col) {
    const Layout& layout = which == 0 ? args.params.bias : args.params.up_bias;
    return data(args, which) + min(col, args.params.n - 1) * layout.col_stride;
  }

  const Arguments& args_;
  uint32_t pairs_[kBiases][kPairsPerLane] = {};
};

}  // namespace fv::tiled
