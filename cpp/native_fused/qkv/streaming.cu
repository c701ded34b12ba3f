// The q, k and v projections on the kernel for few rows.

#include "native_fused/gemm/streaming_kernel.cuh"
#include "native_fused/qkv/streaming_heads.cuh"

namespace fv::qkv {

struct StreamingParams : Params {
  streaming::Settings settings;
};

void launch(const StreamingParams& params, void*, cudaStream_t stream) {
  streaming::launch_job<StreamingJob>(params, params.settings, stream);
}

}  // namespace fv::qkv

FV_DEFINE_LIBRARY(fv::qkv::StreamingParams, fv::qkv::launch)
