// Epilogues that do not use TMA move their operands four elements at a time.
#pragma once

#include "common/elements.cuh"
#include "common/gemm_params.h"

namespace fv {

template <class Element>
using Quad = Packed<Element, 4>;

// Whether every operand of the epilogue can be moved as aligned vectors of four neighbours.
template <class T>
bool epilogue_is_in_quads(const GemmParams& params, const GemmPointers<T>& at) {
  const auto in_quads = [](const void* data, const Layout& layout, int element_bytes) {
    return !data || (layout.col_stride == 1 && layout.row_stride % 4 == 0 && layout.batch_stride % 4 == 0 &&
                     reinterpret_cast<uintptr_t>(data) % (4 * element_bytes) == 0);
  };
  const int out_bytes = params.fp32_out ? 4 : 2;
  return params.n % 4 == 0 && in_quads(at.bias, params.bias, 2) && in_quads(at.up_bias, params.up_bias, 2) &&
         in_quads(at.scale, params.scale, 2) && in_quads(at.residual, params.residual, out_bytes) &&
         in_quads(at.out, params.out, out_bytes);
}

}  // namespace fv
