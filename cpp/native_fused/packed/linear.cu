// `linear` and `gated_linear` on 4-bit weights.

#if FV_PANELS == 1
#include "native_fused/gemm/streaming_linear.cuh"
#include "native_fused/packed/streaming_kernel.cuh"
#else
#include "native_fused/packed/staged_linear.cuh"
#include "native_fused/packed/tiled_kernel.cuh"
#endif

namespace fv::packed {

struct Params : GemmParams {
  int64_t splits;
};

#if FV_PANELS == 1
using Results = streaming::Linear;
#else
using Results = StagedLinear;
#endif

struct Linear : Results {
  __host__ __device__ Weight weight(int index) const {
    if (index == 0) return {params.x, params.weight, params.weight_scale, params.weight_zeros, params.n};
    return {params.up_x, params.up_weight, params.up_weight_scale, params.up_weight_zeros, params.n};
  }
};

void launch(const Params& params, void*, cudaStream_t stream) {
  launch_job<Linear>(params, params.splits, stream);
}

}  // namespace fv::packed

FV_DEFINE_LIBRARY(fv::packed::Params, fv::packed::launch)
