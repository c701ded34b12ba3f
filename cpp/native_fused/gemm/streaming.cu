// `linear` and `gated_linear` on the kernel for few rows.

#include "native_fused/gemm/streaming_kernel.cuh"
#include "native_fused/gemm/streaming_linear.cuh"

namespace fv::streaming {

struct Params : GemmParams {
  Settings settings;
};

void launch(const Params& params, void*, cudaStream_t stream) {
  launch_job<Linear>(params, params.settings, stream);
}

}  // namespace fv::streaming

FV_DEFINE_LIBRARY(fv::streaming::Params, fv::streaming::launch)
