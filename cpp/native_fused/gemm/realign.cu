// Copies up to three 16-bit matrices of any strides, in one launch, so that each line starts on 16 bytes.
//
// A thread gathers one vector element by element, since the source may be aligned to no more than that.
// Its neighbours read the rest of those sectors, so L1 serves most of the loads.

#include "common/launch.cuh"
#include "native_fused/sm90/threads.cuh"

namespace fv {

constexpr int kMaxMatrices = 3;
constexpr int kThreads = 256;
constexpr int kPerVector = 8;

// Mirrors fused_vendor/backends/native/realign.py. Strides count elements.
struct Matrix {
  const uint16_t* source;  // null if it needs no copy
  uint4* target;
  int32_t lines, length;
  int64_t line_stride, element_stride;

  __host__ __device__ int64_t vectors_per_line() const { return ceil_div(length, kPerVector); }
};

struct RealignParams {
  Matrix matrices[kMaxMatrices];
};

struct Copies : RealignParams {
  int64_t first_blocks[kMaxMatrices];
};

__global__ void __launch_bounds__(kThreads) realign(const __grid_constant__ Copies copies) {
  const int which = (blockIdx.x >= copies.first_blocks[1]) + (blockIdx.x >= copies.first_blocks[2]);
  const Matrix& matrix = copies.matrices[which];
  const int64_t across = matrix.vectors_per_line();
  const int64_t index = (blockIdx.x - copies.first_blocks[which]) * kThreads + threadIdx.x;
  int64_t line = index / across, vector = index % across;
  if (matrix.line_stride == 1) {
    // Threads follow the source, in pairs that each fill a 32-byte sector of the target.
    line = index / 2 % matrix.lines;
    vector = index / 2 / matrix.lines * 2 + index % 2;
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (line >= matrix.lines || vector >= across) return;

  const int64_t first = vector * kPerVector;
  const uint16_t* source = matrix.source + line * matrix.line_stride + first * matrix.element_stride;
  uint32_t pairs[kPerVector / 2] = {};
#pragma unroll
  for (int i = 0; i < kPerVector; ++i) {
    const uint32_t element = first + i < matrix.length ? source[i * matrix.element_stride] : 0;
    pairs[i / 2] |= element << 16 * (i % 2);
  }
  matrix.target[line * across + vector] = {pairs[0], pairs[1], pairs[2], pairs[3]};
}

void launch(const RealignParams& params, void*, cudaStream_t stream) {
  Copies copies = {params};
  int64_t blocks = 0;
  for (int i = 0; i < kMaxMatrices; ++i) {
    copies.first_blocks[i] = blocks;
    const Matrix& matrix = params.matrices[i];
    if (matrix.source == nullptr) continue;
    blocks += ceil_div(matrix.lines * (2 * ceil_div(matrix.vectors_per_line(), 2)), kThreads);
  }
  DependentLaunch(grid_of(blocks), kThreads, dim3(1), 0, stream)(realign, copies);
}

}  // namespace fv

FV_DEFINE_LIBRARY(fv::RealignParams, fv::launch)
