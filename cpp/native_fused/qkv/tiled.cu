// The q, k and v projections on the kernel for many rows.

#include "native_fused/qkv/tiled_heads.cuh"

namespace fv::qkv {

struct TiledParams : Params {
  tiled::Cluster cluster;
};

void launch(const TiledParams& params, void*, cudaStream_t stream) {
  tiled::launch_job<TiledJob>(params, params.cluster, stream);
}

}  // namespace fv::qkv

FV_DEFINE_LIBRARY(fv::qkv::TiledParams, fv::qkv::launch)
