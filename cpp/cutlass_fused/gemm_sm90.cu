// residual + scale * activation(x @ weight.T + bias) on Hopper: CUTLASS's persistent TMA and wgmma kernel,
// with the whole epilogue as one visitor tree.
//
// In FP8, these schedules move the tensor cores' short sums into fp32 after each tile of K.

#include <cute/tensor.hpp>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include <cutlass/device_kernel.h>

#include "common/launch.cuh"
#include "cutlass_fused/common.cuh"

namespace fv::evt {

namespace fusion = cutlass::epilogue::fusion;
using cute::_0;
using cute::_1;
using cute::Int;
using RowMajor = cutlass::layout::RowMajor;

using Tile = cute::Shape<Int<FV_TILE_M>, Int<FV_TILE_N>, Int<128 / sizeof(Factor)>>;
using Cluster = cute::Shape<Int<FV_CLUSTER_M>, Int<FV_CLUSTER_N>, _1>;
using MainloopSchedule = std::conditional_t<FV_PINGPONG, cutlass::gemm::KernelTmaWarpSpecializedPingpong,
                                            cutlass::gemm::KernelTmaWarpSpecializedCooperative>;
using EpilogueSchedule = std::conditional_t<FV_PINGPONG, cutlass::epilogue::TmaWarpSpecialized,
                                            cutlass::epilogue::TmaWarpSpecializedCooperative>;

template <template <class> class Function, class... Children>
using Node = fusion::Sm90EVT<fusion::Sm90Compute<Function, float, float, kRounding>, Children...>;
using RowVector = fusion::Sm90RowBroadcast<0, Tile, T, float, cute::Stride<_0, _1, int64_t>>;

#if FV_FP8
// A stride that is a bool chooses between a vector and one value.
using XScale = fusion::Sm90ColBroadcast<0, Tile, float, float, cute::Stride<bool, _0, int64_t>, 1>;
using WeightScale = fusion::Sm90RowBroadcast<0, Tile, float, float, cute::Stride<_0, bool, int64_t>, 1>;
using Product =
    Node<cutlass::multiplies, Node<cutlass::multiplies, fusion::Sm90AccFetch, XScale>, WeightScale>;

Product::Arguments product_arguments(const Params& params) {
  const Operand &x = params.x_scale, &weight = params.weight_scale;
  return {{{}, {x.as<float>(), 1, {x.row_stride == 1, _0{}, x.batch_stride}}, {}},
          {weight.as<float>(), 1, {_0{}, weight.row_stride == 1, 0}},
          {}};
}
#else
using Product = fusion::Sm90AccFetch;
Product::Arguments product_arguments(const Params&) { return {}; }
#endif

using Activated = Node<BiasActivation, Product, RowVector>;
using Scaled = std::conditional_t<kHasScale, Node<cutlass::multiplies, Activated, RowVector>, Activated>;
using Summed =
    std::conditional_t<kHasResidual, Node<cutlass::plus, Scaled, fusion::Sm90SrcFetch<Out>>, Scaled>;
using Tree =
    fusion::Sm90EVT<fusion::Sm90Compute<cutlass::epilogue::thread::Identity, Out, float, kRounding>, Summed>;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float,
    std::conditional_t<kHasResidual, Out, void>, RowMajor, kOutAlignment, Out, RowMajor, kOutAlignment,
    EpilogueSchedule, Tree>::CollectiveOp;

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Factor, RowMajor, kAlignment, Factor, WeightLayout,
    kAlignment, float, Tile, Cluster,
    cutlass::gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
    MainloopSchedule>::CollectiveOp;

using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;

template <bool kTransposed>
auto matrix_stride(int64_t stride, int64_t batch_stride) {
  if constexpr (kTransposed) {
    return cute::make_stride(_1{}, stride, batch_stride);
  } else {
    return cute::make_stride(stride, _1{}, batch_stride);
  }
}

void launch(const Params& params, void*, cudaStream_t stream) {
  const auto stride = [](const Operand& layout) {
    return matrix_stride<false>(layout.row_stride, layout.batch_stride);
  };

  const Activated::Arguments activated = {
      product_arguments(params), {params.bias.as<T>(), T(0), {_0{}, _1{}, 0}}, {}};
  const RowVector::Arguments scale = {params.scale.as<T>(), T(1), {_0{}, _1{}, params.scale.batch_stride}};
  const auto summed = join_if<kHasResidual, Summed>(join_if<kHasScale, Scaled>(activated, scale),
                                                    fusion::Sm90SrcFetch<Out>::Arguments{});
  Kernel::Arguments args = {cutlass::gemm::GemmUniversalMode::kGemm,
                            {params.batch_rows(), params.n, params.k, int(params.batches)},
                            {params.x.as<Factor>(), stride(params.x), params.weight.as<Factor>(),
                             matrix_stride<FV_TRANSPOSED_WEIGHT>(weight_stride(params), 0)},
                            {{summed, {}},
                             static_cast<const Epilogue::ElementC*>(params.residual.data),
                             stride(params.residual),
                             params.out.as<Out>(),
                             stride(params.out)}};

  static PerDevice sm_count;
  fv::check(cudaGetDevice(&args.hw_info.device_id));
  args.hw_info.sm_count = sm_count.get(
      [&] { return cutlass::KernelHardwareInfo::query_device_multiprocessor_count(args.hw_info.device_id); });
  // The scheduler pads the grid of tiles to whole swizzles, and padded tiles cost as much as real ones.
  const int tiles_m = ceil_div(params.batch_rows(), FV_TILE_M * FV_CLUSTER_M);
  const int tiles_n = ceil_div(params.n, FV_TILE_N * FV_CLUSTER_N);
  int swizzle = 8;
  while (tiles_m % swizzle != 0 || tiles_n % swizzle != 0) swizzle /= 2;
  args.scheduler.max_swizzle_size = swizzle;
  if (!Kernel::can_implement(args)) check(cutlass::Status::kErrorInvalidProblem);

  constexpr auto kEntry = cutlass::device_kernel<Kernel>;
  const Kernel::Params kernel_params = Kernel::to_underlying_arguments(args, nullptr);
  allow_shared_bytes<kEntry>(Kernel::SharedStorageSize);
  DependentLaunch(Kernel::get_grid_shape(kernel_params), Kernel::MaxThreadsPerBlock,
                  dim3(FV_CLUSTER_M, FV_CLUSTER_N), Kernel::SharedStorageSize, stream)(kEntry, kernel_params);
}

}  // namespace fv::evt

FV_DEFINE_LIBRARY(fv::evt::Params, fv::evt::launch)
