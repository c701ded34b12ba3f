// A small pipeline, out = x @ w.T for x of 64 x 128 and w of 16 x 128, with faults that can be switched on.

#define FV_MMA_N 16
#include "common/launch.cuh"
#include "native_fused/sm90/tma.cuh"
#include "native_fused/sm90/wgmma.cuh"

namespace fv {

// test_checks.py lists these in the same order.
enum class Planted {
  none,
  no_dependency_wait,
  too_many_bytes,
  too_few_bytes,
  no_full_wait,
  early_release,
  early_sum,
  no_proxy_fence,
  no_store_wait,
  staging_reused,
  box_beyond_tensor,
  odd_stride,
  too_much_shared,
  second_does_not_wait,
};

struct Params {
  float16 *x, *w;
  float* out;
  Planted planted;
};

struct Arguments {
  CUtensorMap x, w, out;
  Planted planted;
};

struct Shared {
  float16 x[64][64], w[16][64];
  float staging[64][16];
  uint64_t full, empty;
};

__global__ void __launch_bounds__(160) multiply(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const auto has = [&](Planted planted) { return args.planted == planted; };
  const Mbarrier full = {shared_address(&shared.full)}, empty = {shared_address(&shared.empty)};
  const uint32_t x = shared_address(shared.x), w = shared_address(shared.w);
  if (threadIdx.x == 0) full.init(1), empty.init(128);
  __syncthreads();
  if (!has(Planted::no_dependency_wait)) wait_for_previous_kernel();
  if (threadIdx.x == 128) {
    for (int step = 0; step < 2; ++step) {
      empty.wait(step ^ 1);
      full.arrive_expecting(sizeof(shared.x) + sizeof(shared.w) * (1 + has(Planted::too_many_bytes) -
                                                                   has(Planted::too_few_bytes)));
      tma_load(x, args.x, 0, 64 * step, full);
      tma_load(w, args.w, 0, 64 * step, full);
    }
  }
  if (threadIdx.x >= 128) return;

  float sums[kAccumulators] = {};
  for (int step = 0; step < 2; ++step) {
    if (!has(Planted::no_full_wait)) full.wait(step);
    mma_begin();
    for (int slice = 0; slice < 4; ++slice)
      mma<float16>(sums, MmaOperand<false>::at(x, slice), MmaOperand<false>::at(w, slice));
    mma_commit();
    if (has(Planted::early_sum)) shared.staging[0][0] = sums[0];
    if (has(Planted::early_release)) empty.arrive();
    mma_wait<0>();
    pin_accumulators(sums);
    if (!has(Planted::early_release)) empty.arrive();
  }
  const int row = threadIdx.x / 32 * 16 + lane_index() / 4, col = lane_index() % 4 * 2;
  for (int i = 0; i < kAccumulators; ++i)
    shared.staging[row + i % 4 / 2 * 8][col + i / 4 * 8 + i % 2] = sums[i];
  if (!has(Planted::no_proxy_fence)) publish_to_tma();
  sync_threads(1, 128);
  if (threadIdx.x > 0) return;
  tma_store(args.out, 0, 0, shared_address(shared.staging), Eviction::kNormal);
  commit_stores();
  if (has(Planted::staging_reused)) shared.staging[0][0] = 0;
  if (!has(Planted::no_store_wait)) wait_for_store_reads();
}

void launch(const Params& params, void*, cudaStream_t stream) {
  const auto has = [&](Planted planted) { return params.planted == planted; };
  Arguments args = {make_tensor_map(params.x, 64, 128, 128 + has(Planted::odd_stride), 64, 64),
                    make_tensor_map(params.w, 16, 128, 128 + 8 * has(Planted::box_beyond_tensor), 16, 64),
                    make_tensor_map(params.out, 64, 16, 16, 64, 16), params.planted};
  const DependentLaunch start(1, 160, 1, has(Planted::too_much_shared) ? 64 * 1024 : sizeof(Shared), stream);
  start(multiply, args);
  // This one may read x and w early, since the first has waited for whoever wrote them.
  args.planted = Planted::no_dependency_wait;
  if (has(Planted::second_does_not_wait)) start(multiply, args);
}

}  // namespace fv

FV_DEFINE_LIBRARY(fv::Params, fv::launch)
