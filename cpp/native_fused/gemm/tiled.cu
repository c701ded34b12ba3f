// `linear` and `gated_linear` on the kernel for many rows.

#include "native_fused/gemm/tiled_kernel.cuh"
#include "native_fused/gemm/tiled_output.cuh"

namespace fv::tiled {

struct Params : GemmParams {
  Cluster cluster;
};

struct Linear : OneProduct {
  using Output = tiled::Output;

  OutputPlan output_plan;

  void plan(const GemmParams& given) {
    params = given;
    Output::plan(params, output_plan);
  }

  __device__ void prefetch_columns(int col) const { Output::prefetch_columns(params, col); }

  __device__ Output output(uint32_t shared, Mbarrier barriers, int warp) const {
    return Output(params, output_plan, shared, barriers, warp);
  }
};

void launch(const Params& params, void*, cudaStream_t stream) {
  launch_job<Linear>(params, params.cluster, stream);
}

}  // namespace fv::tiled

FV_DEFINE_LIBRARY(fv::tiled::Params, fv::tiled::launch)
