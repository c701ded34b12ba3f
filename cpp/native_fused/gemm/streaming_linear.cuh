// The Job of `linear` and `gated_linear`, for the kernels whose sums leave through streaming_output.cuh.
#pragma once

#include "native_fused/gemm/streaming_output.cuh"

namespace fv::streaming {

struct Linear : OneProduct {
  int is_in_quads;

  void plan(const GemmParams& given) {
    params = given;
    is_in_quads = params.fp32_out ? Output<float>::is_in_quads(params) : Output<T>::is_in_quads(params);
  }

  template <class Out>
  __device__ Output<Out> output(const SplitTile& tile) const {
    return {params, is_in_quads != 0, tile, tile.col, {params, is_in_quads != 0}};
  }

  template <class Body>
  __device__ __forceinline__ void with_output(const SplitTile& tile, Body&& body) const {
    !kGated&& params.fp32_out ? body(output<float>(tile)) : body(output<T>(tile));
  }
};

}  // namespace fv::streaming
