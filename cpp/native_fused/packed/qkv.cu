// The q, k and v projections on 4-bit weights.

#if FV_PANELS == 1
#include "native_fused/packed/streaming_kernel.cuh"
#include "native_fused/qkv/streaming_heads.cuh"
#else
#include "native_fused/packed/staged_heads.cuh"
#include "native_fused/packed/tiled_kernel.cuh"
#endif

namespace fv::packed {

struct Params : qkv::Params {
  int64_t splits;
};

#if FV_PANELS == 1
using Results = qkv::StreamingJob;
#else
using Results = StagedHeads;
#endif

struct Projections : Results {
  __host__ __device__ Weight weight(int index) const {
    const qkv::Section& section = params.sections[index];
    return {section.x, section.weight, section.weight_scale, section.weight_zeros, section.n};
  }
};

void launch(const Params& params, void*, cudaStream_t stream) {
  launch_job<Projections>(params, params.splits, stream);
}

}  // namespace fv::packed

FV_DEFINE_LIBRARY(fv::packed::Params, fv::packed::launch)
