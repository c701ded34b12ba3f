// Turns 16-bit rows into FP8 and scales, with the bits that `quantize` in fused_vendor/core/quantized.py
// gives.
//
// A scale serves a group of 128 values, which half a warp holds, or else a whole row, which is read twice.
#pragma once

#include "common/fp8.cuh"
#include "common/launch.cuh"
#include "native_fused/moe/routing.cuh"

namespace fv::moe {

constexpr int kQuantizeThreads = 256;

struct QuantizeArguments {
  Operand source, target, scales;  // the scales' column stride is 0 if each serves a row
  int rows, cols;
  // The hidden rows have this. Only rows that it names hold values, and each group replaces the first half of
  // its own source.
  const int* row_of_pair;
  int threads_per_row;  // a warp or the whole block
};

// Calls body(col, 8 values, their largest magnitude) for this thread's pieces of a row. All lanes of a warp
// take part, with zeros past the end.
template <class Element, class Body>
__device__ __forceinline__ void for_own_pieces(const Element* row, int cols, int threads, Body&& body) {
  constexpr int kAtOnce = 4;
  const int step = threads * 8, own = (threadIdx.x & (threads - 1)) * 8;
  for (int first = 0; first < cols; first += kAtOnce * step) {
    uint4 loaded[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int col = first + i * step + own;
      if (col < cols) loaded[i] = *reinterpret_cast<const uint4*>(row + col);
    }
    __syncwarp();  // a lane may overwrite what its neighbour has loaded
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * step >= cols) break;
      const Packed<Element, 8> piece = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
      float values[8];
      piece.unpack(values);
      body(first + i * step + own, values, largest_magnitude<Element>(piece.words));
    }
  }
}

template <class Element>
__global__ void __launch_bounds__(kQuantizeThreads)
    quantize_rows(const __grid_constant__ QuantizeArguments args) {
  __shared__ float of_warps[kQuantizeThreads / 32];
  const bool is_hidden = args.row_of_pair != nullptr, is_by_row = args.scales.col_stride == 0;
  // The next product reads the routing at once. Only for the second is it sure to be there already.
  if (is_hidden) let_next_kernel_start();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const bool has_block = args.threads_per_row == kQuantizeThreads;
  int row = has_block ? blockIdx.x : blockIdx.x * (kQuantizeThreads / 32) + warp_index();
  if (row >= args.rows) return;
  if (is_hidden) row = args.row_of_pair[row];
  if (row == kNone) return;

  const Element* source = args.source.as<Element>() + row * args.source.row_stride;
  float of_row = 0;
  if (is_by_row) {
    for_own_pieces(source, args.cols, args.threads_per_row,
                   [&](int, const float*, float largest) { of_row = fmaxf(of_row, largest); });
    of_row = largest_of_lanes<32>(of_row);
    if (has_block) {
      of_warps[threadIdx.x / 32] = of_row;
      __syncthreads();
      for (const float each : of_warps) of_row = fmaxf(of_row, each);
    }
  }
  uint8_t* target = args.target.as<uint8_t>() + row * args.target.row_stride;
  float* scales = args.scales.as<float>() + row * args.scales.row_stride;
  for_own_pieces(source, args.cols, args.threads_per_row, [&](uint32_t col, float* v, float largest) {
    largest = is_by_row ? of_row : largest_of_lanes<kScaleSpan / 8>(largest);
    const float scale = fp8_scale_for(largest), inverse = __frcp_rn(scale);
    if (col >= args.cols) return;
    const uint32_t group = col / kScaleSpan;
    if (is_by_row ? col == 0 : col % kScaleSpan == 0) scales[group] = scale;
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] *= inverse;
    *reinterpret_cast<uint2*>(target + col + (is_hidden ? group * kScaleSpan : 0)) = {
        pack_fp8(v[0], v[1], v[2], v[3]), pack_fp8(v[4], v[5], v[6], v[7])};
  });
}

template <class Element>
void launch_quantize(QuantizeArguments args, cudaStream_t stream) {
  const int rows_per_block = args.cols <= 1024 ? kQuantizeThreads / 32 : 1;
  args.threads_per_row = kQuantizeThreads / rows_per_block;
  DependentLaunch(ceil_div(args.rows, rows_per_block), kQuantizeThreads, 1, 0, stream)(quantize_rows<Element>,
                                                                                       args);
}

}  // namespace fv::moe
