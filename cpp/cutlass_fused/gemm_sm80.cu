// residual + scale * activation(x @ weight.T + bias) on Ampere and later: CUTLASS's multistage mma.sync
// kernel, with the whole epilogue as one visitor tree.

#include <cute/tensor.hpp>

#include <cutlass/device_kernel.h>
#include <cutlass/gemm/kernel/default_gemm_universal.h>

#include <cutlass/epilogue/threadblock/fusion/visitors.hpp>

#include <cutlass/gemm/kernel/default_gemm_universal_with_visitor.h>

#include "common/launch.cuh"
#include "cutlass_fused/common.cuh"

namespace fv::evt {

namespace visitors = cutlass::epilogue::threadblock;
using cute::_0;
using cute::_1;
using cutlass::gemm::GemmShape;
using RowMajor = cutlass::layout::RowMajor;

using Tile = GemmShape<FV_TILE_M, FV_TILE_N, 32>;
using WarpTile = GemmShape<64, 64, 32>;
constexpr int kStages = 4;  // at most 96 KB, which every GPU since Ampere has
constexpr int kEpilogueStages = 1;

using ThreadMap = visitors::OutputTileThreadLayout<Tile, WarpTile, Out, kOutAlignment, kEpilogueStages>;
using MatrixStride = cute::Stride<int64_t, _1, int64_t>;
template <template <class> class Function, class... Children>
using Node = visitors::Sm80EVT<visitors::VisitorCompute<Function, float, float, kRounding>, Children...>;
using RowVector = visitors::VisitorRowBroadcast<ThreadMap, T, cute::Stride<_0, _1, int64_t>>;
using Residual = visitors::VisitorAuxLoad<ThreadMap, Out, MatrixStride>;

using Activated = Node<BiasActivation, visitors::VisitorAccFetch, RowVector>;
using Scaled = std::conditional_t<kHasScale, Node<cutlass::multiplies, Activated, RowVector>, Activated>;
using Summed = std::conditional_t<kHasResidual, Node<cutlass::plus, Scaled, Residual>, Scaled>;
using Tree = visitors::Sm80EVT<visitors::VisitorAuxStore<ThreadMap, Out, kRounding, MatrixStride>, Summed>;

using Swizzle = cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>;
using Kernel = cutlass::gemm::kernel::DefaultGemmWithVisitor<
    T, RowMajor, cutlass::ComplexTransform::kNone, kAlignment, T, WeightLayout,
    cutlass::ComplexTransform::kNone, kAlignment, Out, RowMajor, kOutAlignment, float, float,
    cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, Tile, WarpTile, GemmShape<16, 8, 16>, Tree, Swizzle,
    kStages, cutlass::arch::OpMultiplyAdd, kEpilogueStages>::GemmKernel;

void launch(const Params& params, void*, cudaStream_t stream) {
  const auto stride = [](const Operand& layout) {
    return MatrixStride{layout.row_stride, {}, layout.batch_stride};
  };

  const Activated::Arguments activated = {{}, {params.bias.as<T>(), T(0), {_0{}, _1{}, 0}}, {}};
  const RowVector::Arguments scale = {params.scale.as<T>(), T(1), {_0{}, _1{}, params.scale.batch_stride}};
  const Residual::Arguments residual = {params.residual.as<Out>(), Out(0), stride(params.residual)};
  const auto summed = join_if<kHasResidual, Summed>(join_if<kHasScale, Scaled>(activated, scale), residual);
  const Tree::Arguments tree = {summed, {params.out.as<Out>(), stride(params.out)}};

  const Kernel::Arguments args(
      cutlass::gemm::GemmUniversalMode::kBatched, {params.batch_rows(), params.n, params.k},
      int(params.batches), tree, params.x.as<T>(), params.weight.as<T>(), nullptr, nullptr,
      params.x.batch_stride, 0, 0, 0, params.x.row_stride, weight_stride(params), 0, 0);
  check(Kernel::can_implement(args));

  // The SM count and occupancy matter to stream-K alone.
  const Kernel::Params kernel_params(args, 0, 0);
  constexpr auto kEntry = cutlass::Kernel2<Kernel>;
  constexpr int kSharedBytes = sizeof(Kernel::SharedStorage);
  allow_shared_bytes<kEntry>(kSharedBytes);
  const cudaLaunchConfig_t config = {
      kernel_params.get_grid_dims(), dim3(Kernel::kThreadCount), kSharedBytes, stream, nullptr, 0};
  fv::check(cudaLaunchKernelEx(&config, kEntry, kernel_params));
}

}  // namespace fv::evt

FV_DEFINE_LIBRARY(fv::evt::Params, fv::evt::launch)
