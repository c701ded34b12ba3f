// Copies each pair's token to that pair's row, so that the first product can load its rows by TMA.
//
// Gathering costs that product about a tenth of its time. With wide experts, this copy costs less.
#pragma once

#include "common/launch.cuh"
#include "native_fused/moe/routing.cuh"

namespace fv::moe {

constexpr int kCopyThreads = 128;

template <class Element>
__global__ void __launch_bounds__(kCopyThreads)
    copy_rows(const Operand x, Element* rows, const int* row_of_pair, int top_k, int width) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int row = __ldcg(row_of_pair + blockIdx.x);
  if (row == kNone) return;
  const auto* source = reinterpret_cast<const uint4*>(x.as<Element>() + blockIdx.x / top_k * x.row_stride);
  auto* target = reinterpret_cast<uint4*>(rows + int64_t{row} * width);
  const int vectors = width / (sizeof(uint4) / sizeof(Element));
#pragma unroll 4
  for (int i = threadIdx.x; i < vectors; i += kCopyThreads) target[i] = __ldcg(source + i);
}

}  // namespace fv::moe
