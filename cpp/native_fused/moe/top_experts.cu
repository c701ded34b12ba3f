// A mixture's choice of experts from logits that are in memory, for any number of tokens. A warp takes one.

#include "common/launch.cuh"
#include "native_fused/moe/top_experts.cuh"

namespace fv::router {

using T = FV_DTYPE;
constexpr int kWarps = 4;

struct Params {
  Choices choices;
  const T* logits;
  int64_t row_stride, col_stride;
};

__global__ void __launch_bounds__(32 * kWarps) top_experts(const __grid_constant__ Params params) {
  const int64_t token = int64_t{blockIdx.x} * kWarps + warp_index();
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (token >= params.choices.tokens) return;
  choose_experts<T, FV_EXPERTS_PER_LANE>(params.choices, token, [&](int expert) {
    return params.logits[token * params.row_stride + expert * params.col_stride];
  });
}

void launch(const Params& params, void*, cudaStream_t stream) {
  const dim3 grid = grid_of(ceil_div(params.choices.tokens, kWarps));
  DependentLaunch(grid, 32 * kWarps, 1, 0, stream)(top_experts, params);
}

}  // namespace fv::router

FV_DEFINE_LIBRARY(fv::router::Params, fv::router::launch)
