// The fused GEMM for many rows: persistent, with one warp that loads by TMA and two warpgroups that multiply.
//
// The blocks of a cluster work on neighbouring tiles, and each loads a part of the operands that they share.

#include "native_fused/gemm/tiled_output.cuh"

namespace fv::tiled {

// A [N, K] weight tile is loaded in halves when they come from two weights or from two blocks.
constexpr int kWeightParts = kGated || kClusterM == 2 ? 2 : 1;
constexpr int kXPartRows = kTileM / kClusterN;
// The residual is requested this many steps of K before it is needed: early enough to come from DRAM.
constexpr int kEpilogueLead = 8;
// Up to here a call is bound by reading the weights.
constexpr int kFewRows = 256;

template <class Scheduler>
struct Arguments {
  RowBoxes<kXPartRows> x;
  CUtensorMap weight_map, up_weight_map;
  OutputPlan output;
  GemmParams gemm;
  Scheduler scheduler;
  int prefetch_steps;
  Eviction weight_eviction;
};

template <class Element, class Scheduler>
struct Block {
  static constexpr int kDepth = kStepDepth<Element>;

  const Arguments<Scheduler>& args;
  Ring ring;
  int rank_m, rank_n;

  __device__ int steps() const { return steps_along<Element>(args.gemm.k); }

  __device__ Corner corner(int tile) const {
    const Corner cluster = args.scheduler.corner(tile);
    return {cluster.row + rank_m * kTileM, cluster.col + rank_n * kOutN};
  }

  // Calls box(map, row, col, offset in the stage) for this block's share of one step's weights.
  template <class Box>
  __device__ __forceinline__ void for_weight_boxes(int col, int k, Box&& box) const {
    const auto map = [&](int n) -> const CUtensorMap& {
      return n < kOutN ? args.weight_map : args.up_weight_map;
    };
    if constexpr (kTransposedWeight) {
      const int depth = rank_m * (kDepth / kClusterM);
#pragma unroll
      for (int n = 0; n < kTileN; n += kMmaM) {
        box(map(n), k + depth, col + n % kOutN, kXBytes + (n + depth) * kRowBytes);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWeightParts / kClusterM; ++i) {
        const int n = (i + rank_m) * (kTileN / kWeightParts);
        box(map(n), col + n % kOutN, k, kXBytes + n * kRowBytes);
      }
    }
  }

  // Runs while the barriers are set up, and perhaps while the previous kernel ends.
  __device__ __forceinline__ void warm_caches() const {
    const Corner first = corner(args.scheduler.first());
    Output::prefetch_columns(args.gemm, first.col);
    if (!elect_one()) return;
    // Blocks that share an operand take turns at it.
    const int end = min(args.prefetch_steps, steps());
    const auto of_weights = args.scheduler.of_weights(), of_x = args.scheduler.of_x();
    for (int step = of_weights.place; step < end; step += of_weights.count) {
      for_weight_boxes(first.col, step * kDepth,
                       [](const CUtensorMap& map, int row, int col, int) { tma_prefetch(map, row, col); });
    }
    const int row = first.row + rank_n * kXPartRows;
    for (int step = of_x.place; step < end && row < args.gemm.m; step += of_x.count) {
      tma_prefetch(args.x.map_at(row, args.gemm.m), row, step * kDepth);
    }
  }

  __device__ __forceinline__ void produce() const {
    const int m = args.gemm.m;
    const uint16_t same_rows = ((1 << kClusterSize) - 1) / ((1 << kClusterM) - 1) << rank_m;
    const uint16_t same_cols = 3 << (kClusterM * rank_n);

    wait_for_previous_kernel();

    RingPosition position;
    for (int tile = args.scheduler.first(); tile < args.scheduler.count(); tile += args.scheduler.stride()) {
      const Corner at = corner(tile);
      const int x_row = at.row + rank_n * kXPartRows;
      const CUtensorMap& x_map = args.x.map_at(x_row, m);
      const int bytes = kWeightBytes + min(max(m - at.row, 0), kTileM) * kRowBytes;
      for (int k = 0; k < args.gemm.k; k += kDepth, position.advance(kStages)) {
        const uint32_t stage = ring.address(position);
        const Mbarrier full = ring.full[position.stage];
        ring.empty[position.stage].wait(position.parity ^ 1);
        full.arrive_expecting(bytes);
        if (x_row < m) {
          if constexpr (kClusterN > 1) {
            tma_multicast(stage + rank_n * kXPartRows * kRowBytes, x_map, x_row, k, full, same_rows);
          } else {
            tma_load(stage, x_map, x_row, k, full);
          }
        }
        for_weight_boxes(at.col, k, [&](const CUtensorMap& map, int row, int col, int offset) {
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
    for (int i = 0; i < kStages && kClusterSize > 1; ++i, position.advance(kStages)) {
      ring.empty[position.stage].wait(position.parity ^ 1);
    }
  }

  // Tells every block that loads into this stage that the warp is done with it.
  __device__ __forceinline__ void release(int stage) const {
    if constexpr (kClusterSize == 1) {
      if (lane_index() == 0) ring.empty[stage].arrive();
    } else {
      const int rank = lane_index();
      const bool is_peer = kPeers == kClusterSize || rank % kClusterM == rank_m || rank / kClusterM == rank_n;
      if (rank < kClusterSize && is_peer) ring.empty[stage].arrive_in_block(rank);
    }
  }

  __device__ __forceinline__ void consume(Output output, int warp) const {
    const int group = warp / 4;
    const int group_row = kPingPong ? 0 : group * kGroupRows;
    const int first = args.scheduler.first(), stride = args.scheduler.stride();
    const int count = args.scheduler.count();
    const int prepare_step = max(0, steps() - kEpilogueLead);
    RingPosition position;
    if (kPingPong && group == 1) position.skip(steps(), kStages);
    wait_for_previous_kernel();

    for (int tile = first + (kPingPong ? group * stride : 0); tile < count; tile += stride << kPingPong) {
      Corner at = corner(tile);
      at.row += group_row + warp % 4 * kWarpRows;
      const bool is_last = tile + stride >= count;
      Output::Columns columns = Output::load_columns(args.gemm, at.col);
      Accumulators sums = {};
      for (auto& block : sums) pin_accumulators(block);
      if (kPingPong && tile != first) sync_threads(kFirstTurnBarrier + group, 256);

      const int last_stage = start_products<Element>(
          sums, ring, position, steps(), StageTile<false>{group_row * kRowBytes},
          StageTile<kTransposedWeight>{kXBytes}, [&](int stage) { release(stage); },
          [&](int step) {
            if (step == prepare_step) output.prepare(at);
          });
      if constexpr (kPingPong) {
        if (!is_last) signal_threads(kFirstTurnBarrier + (group ^ 1), 256);
        position.skip(steps(), kStages);
      }
      finish_products(sums);
      release(last_stage);
      output.write(sums, columns, at, is_last);
    }
    output.finish();
  }
};

template <class Element, class Scheduler>
__global__ void __launch_bounds__(kThreads, 1) tiled_gemm(const __grid_constant__ Arguments<Scheduler> args) {
  extern __shared__ __align__(1024) uint8_t shared[];
  const Mbarrier barriers = {shared_address(shared + kBarriersOffset)};
  const int rank = blockIdx.x % kClusterSize;
  const Ring ring = {shared_address(shared), kStageBytes, kStages, barriers, barriers[kStages]};
  const Block<Element, Scheduler> block = {args, ring, rank % kClusterM, rank / kClusterM};

  static_assert((2 * kStages + kConsumerWarps * Output::kBarriersPerWarp) * 8 <= kBarrierBytes);
  const Mbarrier output_barriers = barriers[2 * kStages];
  const int warp = warp_index();
  if (elect_one()) {
    if (warp == 0) {
#pragma unroll
      for (int i = 0; i < kStages; ++i) {
        ring.full[i].init(1);
        ring.empty[i].init(kWarpsPerTile * kPeers);
      }
    } else if (warp == 1) {
      args.x.prefetch_maps(args.gemm.m);
      prefetch_tensor_map(args.weight_map);
      if (kGated) prefetch_tensor_map(args.up_weight_map);
    } else if (warp >= 4) {
#pragma unroll
      for (int i = 0; i < Output::kBarriersPerWarp; ++i) {
        output_barriers[(warp - 4) * Output::kBarriersPerWarp + i].init(1);
      }
    }
    Mbarrier::publish_inits();
  }
  __syncthreads();
  if constexpr (kClusterSize > 1) cluster_arrive_relaxed();
  if (warp == 1) block.warm_caches();
  __syncwarp();
  if constexpr (kClusterSize > 1) cluster_wait();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == 0 && elect_one()) block.produce();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    block.consume(Output(args.gemm, args.output, ring.first_stage, output_barriers, warp - 4), warp - 4);
  }
}

void launch(const GemmParams& gemm, void*, cudaStream_t stream) {
  using Scheduler = BandScheduler<kTileM * kClusterM, kOutN * kClusterN, kClusterSize>;
  constexpr auto kKernel = tiled_gemm<Input, Scheduler>;
  allow_shared_bytes<kKernel>(kSharedBytes);
  static PerDevice resident;
  const int room = resident.get([&] {
    return DependentLaunch(kClusterSize, kThreads, kClusterSize, kSharedBytes, stream)
        .resident_clusters(kKernel);
  });

  Arguments<Scheduler> args = {};
  args.gemm = gemm;
  const Scheduler& scheduler = args.scheduler = Scheduler::plan(gemm.m, gemm.n, room);
  const bool few_rows = gemm.m <= kFewRows;
  args.prefetch_steps = few_rows ? 8 : 4;
  args.weight_eviction = few_rows && scheduler.reads_weights_once() ? Eviction::kFirst : Eviction::kNormal;
  // A short call waits on latency, and gains if L2 fetches ahead. A long one pays for that in power.
  const bool fetch_ahead = !few_rows && scheduler.rounds <= 2 && gemm.k <= 8192 / scheduler.rounds;

  constexpr int kDepth = kStepDepth<Input>;
  constexpr int kBoxOutputs = kTransposedWeight ? kMmaM : kTileN / kWeightParts;
  constexpr int kBoxDepth = kTransposedWeight ? kDepth / kClusterM : kDepth;
  args.x.describe(gemm.x.as<Input>(), gemm.m, gemm.k, gemm.x.row_stride, fetch_ahead);
  args.weight_map = make_weight_map(gemm, gemm.weight, kBoxOutputs, kBoxDepth, fetch_ahead);
  if (kGated) args.up_weight_map = make_weight_map(gemm, gemm.up_weight, kBoxOutputs, kBoxDepth, fetch_ahead);
  Output::plan(gemm, args.output);

  DependentLaunch(scheduler.clusters() * kClusterSize, kThreads, kClusterSize, kSharedBytes, stream)(kKernel,
                                                                                                     args);
}

}  // namespace fv::tiled

FV_DEFINE_LIBRARY(fv::GemmParams, fv::tiled::launch)
