// Quantises the rows that a grouped product in FP8 multiplies.
#pragma once

#include "native_fused/formats/fp8_quantize.cuh"
#include "native_fused/moe/routing.cuh"

namespace fv::moe {

struct QuantizeArguments {
  Operand source, target, scales;  // the scales' column stride is 0 if each serves a row
  int rows, cols;
  // The hidden rows have this. Only rows that it names hold values, and they are quantised in place.
  const int* row_of_pair;
};

template <class Element>
__global__ void __launch_bounds__(quantize::kMostThreads)
    quantize_rows(const __grid_constant__ QuantizeArguments args) {
  const bool is_hidden = args.row_of_pair != nullptr;
  // The next product reads the routing at once. Only for the second is it sure to be there already.
  if (is_hidden) let_next_kernel_start();
  wait_for_previous_kernel();
  let_next_kernel_start();
  int row = quantize::own_row();
  if (row >= args.rows) return;
  if (is_hidden) row = args.row_of_pair[row];
  if (row == kNone) return;

  const Element* source = args.source.as<Element>() + row * args.source.row_stride;
  const auto load = [&](int col) {
    return quantize::Piece<Element>::template load<true>(source, 1, args.cols, col);
  };
  const quantize::Target target = {args.target.as<uint8_t>() + row * args.target.row_stride, args.cols,
                                   is_hidden};
  float* scales = args.scales.as<float>() + row * args.scales.row_stride;
  args.scales.col_stride == 0 ? quantize::by_row(load, target, scales)
                              : quantize::by_group(load, target, scales);
}

template <class Element>
void launch_quantize(const QuantizeArguments& args, cudaStream_t stream) {
  const dim3 block = quantize::block_for(args.cols);
  DependentLaunch(ceil_div(args.rows, block.y), block, 1, 0, stream)(quantize_rows<Element>, args);
}

}  // namespace fv::moe
