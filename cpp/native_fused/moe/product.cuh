// A grouped product: each expert's weight times its own rows. It is persistent, with one warpgroup that loads
// and up to three that multiply.
//
// The operands are swapped, as in the streaming GEMM: weights fill the tensor core's fixed 64 rows, and the
// tile's rows its other side. That side can be any multiple of 16, chosen for each tile. So an expert costs
// what its rows do, whether it has 3 or 530, and no tile is mostly padding.
#pragma once

#include "native_fused/moe/product_loader.cuh"
#include "native_fused/moe/product_output.cuh"
#include "native_fused/moe/stage_scales.cuh"
#include "native_fused/pipeline/scaled_loop.cuh"

namespace fv::moe {

constexpr int kPartialRegisters = 64;

template <class Kind>
__device__ __forceinline__ void consume(const ProductArguments& args, const Tables& tables,
                                        const GroupScheduler& scheduler, const Ring& ring,
                                        const Header& header, int warpgroup) {
  const int steps = steps_of(args.gemm.k), own_weights = warpgroup * Kind::kBlocks * kBlockBytes;
  const auto release = [&](int stage) {
    if constexpr (Kind::kGathers) {
      if (lane_index() == 0) ring.empty[stage].arrive();
    } else if (lane_index() < args.columns.cluster_size()) {
      ring.empty[stage].arrive_in_block(lane_index());
    }
  };
  RingPosition position;
  for (int index = scheduler.first; index < scheduler.count; index += scheduler.stride) {
    typename Output<Kind>::Accumulators sums = {};
    for (auto& block : sums) pin_accumulators(block);
    ring.wait_until_full(position);
    Tile tile = header.tiles[position.stage];
    tile.rows = __shfl_sync(~0u, tile.rows, 0);  // tells the compiler that the warp stays together
    const Extension<Kind> extension = {args, tables, tile, warpgroup};
    extension.prefetch();

#if FV_FOUR_BIT
    const int last_stage =
        Widening<Kind>::add_products(sums, args, tile, ring, position, steps, warpgroup, release);
#else
    int last_stage;
    with_width(tile.rows, [&](auto width) {
      if constexpr (kFp8) {
        const StageScales<Kind> scales(warpgroup);
        last_stage = add_scaled_products<width, kPartialRegisters>(
            sums, ring, position, steps, StageTile<Kind::kTransposed>{own_weights},
            StageTile<false>{Kind::kWeightBytes}, scales, release, [](int) {});
      } else {
        last_stage = start_products<Narrowed<Input, width> >(
            sums, ring, position, steps, StageTile<Kind::kTransposed>{own_weights},
            StageTile<false>{Kind::kWeightBytes}, release, [](int) {});
        finish_products(sums);
      }
    });
#endif
    Output<Kind>::write(args.gemm, extension, sums, tile, ring.address({last_stage}) + own_weights,
                        warpgroup);
    release(last_stage);
  }
}

template <class Kind>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    expert_product(const __grid_constant__ ProductArguments args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  Header& header = *reinterpret_cast<Header*>(shared);
  const Ring ring = {shared_address(&header + 1),
                     Kind::kStageBytes,
                     args.stages,
                     {shared_address(header.full)},
                     {shared_address(header.empty)}};
  const Columns columns = args.columns_of<Kind>();
  const int warp = warp_index();
  if (elect_one()) {
    if (warp == 1) {
      ring.init(Loader<Kind>::kArrivals, 4 * kWarpgroups * columns.cluster_size());
      Mbarrier::publish_inits();
    } else if (warp == 2) {
      prefetch_tensor_map(args.weight_map);
      if (!Kind::kGathers) prefetch_tensor_map(args.x_map);
    }
  }
  __syncwarp();
  if (!Kind::kStartsEarly) wait_for_previous_kernel();
  const Tables tables = header.few.or_sorted(args.routing, args.tables, warp, Kind::kGated);
  __syncthreads();
  if (columns.log_cluster > 0) {
    cluster_arrive_relaxed();
    cluster_wait();
  }

  const GroupScheduler scheduler = GroupScheduler::of_this_block(tables, columns);
  if (warp < Warps::kProducerWarps) {
    Warps::become_producer();
    if (Kind::kGathers || (warp == 0 && elect_one()))
      Loader<Kind>{args, tables, ring, header, columns}.run(scheduler, warp);
  } else {
    Warps::become_consumer();
    consume<Kind>(args, tables, scheduler, ring, header, kWarpgroups == 1 ? 0 : warp / 4 - 1);
  }
}

template <class Kind>
void launch_product(const Layer& layer, const Scales& scales, cudaStream_t stream) {
  const GemmParams& gemm = Kind::kGated ? layer.up : layer.down;
  const Routing& routing = layer.routing;
  ProductArguments args = {{}, {}, gemm, scales, routing, layer.scratch.tables};
  args.gate = layer.params.gate;
#if FV_FOUR_BIT
  args.parts = GroupParts::of(layer.params, Kind::kGated);
  args.weight_map = make_codes_map(gemm, routing.experts, kMmaM, kWeightRowBytes, !FV_LOADS_ROWS_BY_TMA);
#else
  const Operand& weight = gemm.weight;
  const int64_t outputs = int64_t{gemm.n} * (Kind::kGated ? 2 : 1);
  const StackShape stack =
      Kind::kTransposed
          ? StackShape{routing.experts, gemm.k, outputs, weight.batch_stride, weight.col_stride}
          : StackShape{routing.experts, outputs, gemm.k, weight.batch_stride, weight.row_stride};
  args.weight_map = make_stack_map(weight.as<Input>(), stack, kMmaM, /*fetch_ahead=*/kWarpgroups == 1);
#endif
  if (!Kind::kGathers) {
    args.x_map =
        make_tensor_map(gemm.x.as<Input>(), gemm.m, gemm.k, gemm.x.row_stride, kBoxRows, kStepDepth<Input>);
  }
  const int column_tiles = ceil_div(gemm.n, Kind::kTileCols);
  // Pairs of blocks read a fifth less from L2, which counts at the power limit. Fours would leave SMs idle.
  const int log_cluster = !Kind::kGathers && column_tiles % 2 == 0;
  args.columns = {column_tiles >> log_cluster, log_cluster};
  args.stages = lesser(kMostStages, (kSharedBytes - sizeof(Header)) / Kind::kStageBytes);

  const int most_tiles = routing.most_tiles() * args.columns.clusters;
  constexpr auto kKernel = expert_product<Kind>;
  allow_shared_bytes<kKernel>(kSharedBytes);
  const int blocks = args.columns.cluster_size(), bytes = sizeof(Header) + args.stages * Kind::kStageBytes;
  static PerDevice resident;
  const int room = blocks == 1 ? gemm.sm_count * kBlocksPerSm : resident.get([&] {
    return DependentLaunch(blocks, kThreads, blocks, bytes, stream).resident_clusters(kKernel);
  });
  DependentLaunch(lesser(most_tiles, room) * blocks, kThreads, blocks, bytes, stream)(kKernel, args);
}

}  // namespace fv::moe
