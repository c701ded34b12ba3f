// The fused GEMM for many rows: persistent, with one warp that loads by TMA and two warpgroups that multiply.
//
// The blocks of a cluster work on neighbouring tiles, and each loads a part of the operands that they share.

#include "native_fused/tiled_bias.cuh"
#include "native_fused/tiled_config.cuh"
#include "native_fused/tiled_epilogue_general.cuh"
#include "native_fused/tiled_epilogue_tma.cuh"

namespace fv::tiled {

using Epilogue = std::conditional_t<kGeneralEpilogue, GeneralEpilogue, TmaEpilogue>;

// A [N, K] weight tile is loaded in halves when they come from two weights or from two blocks.
constexpr int kWeightParts = kGated || kClusterM == 2 ? 2 : 1;
// The residual is requested this many steps of K before it is needed: early enough to come from DRAM.
constexpr int kEpilogueLead = 8;

// A wave of tiles from a band this high is about square, which needs the least from DRAM.
constexpr int kBandRows = 2048;
// Up to here a call is bound by reading the weights.
constexpr int kFewRows = 256;
// A larger output would not stay in L2 for the next kernel, and only push out the operands.
constexpr int64_t kCachedOutputBytes = 16 << 20;

struct Block {
  const Arguments& args;
  uint32_t stages;
  Mbarrier full, empty;
  int rank_m, rank_n;
  int first_tile, tile_step, tiles, k_steps;

  // Tiles are visited in horizontal bands, column by column, so that those in flight share operands in L2.
  // Every second band runs backwards, starting with the weights that the last one left there.
  __device__ Corner corner(int tile) const {
    const int band_tiles = args.band_height * args.clusters_n;
    const int band = tile / band_tiles;
    const int in_band = tile - band * band_tiles;
    const int height = min(args.band_height, args.clusters_m - band * args.band_height);
    const int column = in_band / height;
    const int m = band * args.band_height + in_band - column * height;
    const int n = band % 2 ? args.clusters_n - 1 - column : column;
    return {(m * kClusterM + rank_m) * kTileM, (n * kClusterN + rank_n) * kOutN};
  }
};

// Calls box(map, row, col, offset in the stage) for this block's share of one step's weights.
template <class Box>
__device__ __forceinline__ void for_weight_boxes(const Block& block, int col, int k, Box&& box) {
  const auto map = [&](int n) -> const CUtensorMap& {
    return n < kOutN ? block.args.weight_map : block.args.up_weight_map;
  };
  if constexpr (kTransposedWeight) {
    const int depth = block.rank_m * (kBlockK / kClusterM);
#pragma unroll
    for (int n = 0; n < kTileN; n += kSwizzledWidth) {
      box(map(n), k + depth, col + n % kOutN, kXBytes + (n + depth) * kRowBytes);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kWeightParts / kClusterM; ++i) {
      const int n = (i + block.rank_m) * (kTileN / kWeightParts);
      box(map(n), col + n % kOutN, k, kXBytes + n * kRowBytes);
    }
  }
}

// Runs while the barriers are set up, and perhaps while the previous kernel ends.
__device__ __forceinline__ void warm_caches(const Block& block) {
  const Arguments& args = block.args;
  const Corner corner = block.corner(block.first_tile);
  TileBias::prefetch(args, corner.col);
  if (!elect_one()) return;
  // Blocks that share an operand take turns at it.
  const int steps = min(args.prefetch_steps, block.k_steps);
  for (int step = block.first_tile % args.band_height; step < steps; step += args.band_height) {
    for_weight_boxes(block, corner.col, step * kBlockK,
                     [](const CUtensorMap& map, int row, int col, int) { tma_prefetch(map, row, col); });
  }
  const int columns = max(1, block.tile_step / args.band_height);
  for (int step = block.first_tile / args.band_height; step < steps; step += columns) {
    tma_prefetch(args.x_map, corner.row + block.rank_n * (kTileM / kClusterN), step * kBlockK);
  }
}

__device__ __forceinline__ void produce(const Block& block) {
  const Arguments& args = block.args;
  const int x_row = block.rank_n * (kTileM / kClusterN);
  const uint16_t same_rows = ((1 << kClusterSize) - 1) / ((1 << kClusterM) - 1) << block.rank_m;
  const uint16_t same_cols = 3 << (kClusterM * block.rank_n);

  wait_for_previous_kernel();

  RingPosition ring;
  for (int tile = block.first_tile; tile < block.tiles; tile += block.tile_step) {
    const Corner corner = block.corner(tile);
    for (int k = 0; k < args.params.k; k += kBlockK, ring.advance(kStages)) {
      const uint32_t stage = block.stages + ring.stage * kStageBytes;
      const Mbarrier full = block.full[ring.stage];
      block.empty[ring.stage].wait(ring.parity ^ 1);
      full.arrive_expecting(kStageBytes);
      if constexpr (kClusterN > 1) {
        tma_multicast(stage + x_row * kRowBytes, args.x_map, corner.row + x_row, k, full, same_rows);
      } else {
        tma_load(stage, args.x_map, corner.row, k, full);
      }
      for_weight_boxes(block, corner.col, k, [&](const CUtensorMap& map, int row, int col, int offset) {
        if constexpr (kClusterM == 2) {
          tma_multicast(stage + offset, map, row, col, full, same_cols, args.weight_eviction);
        } else {
          tma_load(stage + offset, map, row, col, full, args.weight_eviction);
        }
      });
    }
  }
  let_next_kernel_start();
  // The block must outlive its neighbours' last arrivals on its barriers.
  if constexpr (kClusterSize > 1) {
    for (int i = 0; i < kStages; ++i, ring.advance(kStages)) block.empty[ring.stage].wait(ring.parity ^ 1);
  }
}

__device__ __forceinline__ void release_stage(const Block& block, int stage) {
  if constexpr (kClusterSize == 1) {
    if (lane_index() == 0) block.empty[stage].arrive();
  } else {
    const int rank = lane_index();
    const bool is_peer =
        kPeers == kClusterSize || rank % kClusterM == block.rank_m || rank / kClusterM == block.rank_n;
    if (rank < kClusterSize && is_peer) block.empty[stage].arrive_in_block(rank);
  }
}

__device__ __forceinline__ void consume(const Block& block, Epilogue epilogue, int warp) {
  const Arguments& args = block.args;
  const int group = warp / 4;
  const int group_row = kPingPong ? 0 : group * kGroupRows;
  const int prepare_step = max(0, block.k_steps - kEpilogueLead);
  const int tile_step = block.tile_step * (kPingPong ? 2 : 1);
  RingPosition ring;
  if (kPingPong && group == 1) ring.skip(block.k_steps, kStages);
  wait_for_previous_kernel();

  for (int tile = block.first_tile + (kPingPong ? group * block.tile_step : 0); tile < block.tiles;
       tile += tile_step) {
    Corner corner = block.corner(tile);
    corner.row += group_row + warp % 4 * kWarpRows;
    const TileBias bias(args, corner.col);
    Accumulators accumulators = {};
    for (auto& values : accumulators) pin_accumulators(values);
    if (kPingPong && tile != block.first_tile) sync_threads(kFirstTurnBarrier + group, 256);

    // On a path that skips the loop, ptxas would copy accumulators, and so serialise every wgmma.
    __builtin_assume(block.k_steps > 0);
    int previous_stage = 0;
#pragma unroll 1
    for (int step = 0; step < block.k_steps; ++step, ring.advance(kStages)) {
      const uint32_t stage = block.stages + ring.stage * kStageBytes;
      block.full[ring.stage].wait(ring.parity);
      mma_begin();
#pragma unroll
      for (int k = 0; k < kBlockK / kMmaK; ++k) {
#pragma unroll
        for (int m = 0; m < kMmaBlocks; ++m) {
          mma(accumulators[m], MmaOperand<false>::at(stage + (group_row + m * kMmaM) * kRowBytes, k),
              MmaOperand<kTransposedWeight>::at(stage + kXBytes, k));
        }
      }
      mma_commit();
      mma_wait<1>();
      if (step > 0) release_stage(block, previous_stage);
      previous_stage = ring.stage;
      if (step == prepare_step) epilogue.prepare(corner);
    }
    if constexpr (kPingPong) {
      if (tile + block.tile_step < block.tiles) signal_threads(kFirstTurnBarrier + (group ^ 1), 256);
      ring.skip(block.k_steps, kStages);
    }
    mma_wait<0>();
    for (auto& values : accumulators) pin_accumulators(values);
    release_stage(block, previous_stage);
    bias.add_to(accumulators);
    epilogue.run(accumulators, corner, tile + block.tile_step >= block.tiles);
  }
  epilogue.finish();
}

__global__ void __launch_bounds__(kThreads, 1) tiled_gemm(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Mbarrier barriers = {shared_address(shared + kBarriersOffset)};
  const int rank = blockIdx.x % kClusterSize;
  const Block block = {args,
                       shared_address(shared),
                       barriers,
                       barriers[kStages],
                       rank % kClusterM,
                       rank / kClusterM,
                       static_cast<int>(blockIdx.x / kClusterSize),
                       static_cast<int>(gridDim.x / kClusterSize),
                       args.clusters_m * args.clusters_n,
                       (args.params.k + kBlockK - 1) / kBlockK};

  static_assert((2 * kStages + kConsumerWarps * Epilogue::kBarriersPerWarp) * 8 <= kBarrierBytes);
  const Mbarrier epilogue_barriers = barriers[2 * kStages];
  const int warp = warp_index();
  if (elect_one()) {
    if (warp == 0) {
#pragma unroll
      for (int i = 0; i < kStages; ++i) {
        block.full[i].init(1);
        block.empty[i].init(kWarpsPerTile * kPeers);
      }
    } else if (warp == 1) {
      prefetch_tensor_map(args.x_map);
      prefetch_tensor_map(args.weight_map);
      if (kGated) prefetch_tensor_map(args.up_weight_map);
    } else if (warp >= 4) {
#pragma unroll
      for (int i = 0; i < Epilogue::kBarriersPerWarp; ++i) {
        epilogue_barriers[(warp - 4) * Epilogue::kBarriersPerWarp + i].init(1);
      }
    }
    Mbarrier::publish_inits();
  }
  __syncthreads();
  if constexpr (kClusterSize > 1) cluster_arrive_relaxed();
  if (warp == 1) warm_caches(block);
  __syncwarp();
  if constexpr (kClusterSize > 1) cluster_wait();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == 0 && elect_one()) produce(block);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    consume(block, Epilogue(args, shared, epilogue_barriers, warp - 4), warp - 4);
  }
}

struct Params {
  GemmParams gemm;
  int32_t fetch_ahead;  // whether L2 fetches 256 bytes on a miss
};

void launch(const Params& all, void* const* raw_pointers, void*, cudaStream_t stream) {
  const GemmParams& params = all.gemm;
  Arguments args = {};
  args.params = params;
  args.pointers = GemmPointers<T>::from(params, raw_pointers);

  args.clusters_m = ceil_div(params.m, kTileM * kClusterM);
  args.clusters_n = ceil_div(params.n, kOutN * kClusterN);
  args.band_height = std::clamp(kBandRows / (kTileM * kClusterM), 1, args.clusters_m);

  allow_shared_bytes<tiled_gemm>(kSharedBytes);
  static PerDevice resident;
  const int64_t room = resident.get([&] {
    return DependentLaunch(kClusterSize, kThreads, kClusterSize, kSharedBytes, stream)
        .resident_clusters(tiled_gemm);
  });
  // The fewest clusters that need no extra round. They stay in step, so they share more in L2.
  const int64_t tiles = int64_t{args.clusters_m} * args.clusters_n;
  const int64_t rounds = ceil_div(tiles, room);
  const int64_t clusters = ceil_div(tiles, rounds);

  const bool few_rows = params.m <= kFewRows;
  args.prefetch_steps = few_rows ? 8 : 4;
  args.weight_eviction = few_rows && args.clusters_m == 1 ? Eviction::kFirst : Eviction::kNormal;
  args.out_eviction = int64_t{params.m} * params.n * (params.fp32_out ? 4 : 2) > kCachedOutputBytes
                          ? Eviction::kFirst
                          : Eviction::kNormal;
  const bool fetch_ahead = all.fetch_ahead;
  const auto weight_map = [&](const T* data, const Layout& layout) {
    if (kTransposedWeight) {
      return make_tensor_map(data, params.k, params.n, layout.col_stride, kBlockK / kClusterM, kSwizzledWidth,
                             fetch_ahead);
    }
    return make_tensor_map(data, params.n, params.k, layout.row_stride, kTileN / kWeightParts, kBlockK,
                           fetch_ahead);
  };
  args.x_map = make_tensor_map(args.pointers.x, params.m, params.k, params.x.row_stride, kTileM / kClusterN,
                               kBlockK, fetch_ahead);
  args.weight_map = weight_map(args.pointers.weight, params.weight);
  if (kGated) args.up_weight_map = weight_map(args.pointers.up_weight, params.up_weight);
  TileBias::describe(args);
  Epilogue::describe(args);

  DependentLaunch(clusters * kClusterSize, kThreads, kClusterSize, kSharedBytes, stream)(tiled_gemm, args);
}

}  // namespace fv::tiled

FV_DEFINE_LIBRARY(fv::tiled::Params, fv::tiled::launch)
