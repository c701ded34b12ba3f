// The fused GEMM for many rows: persistent, with one warp that loads by TMA and two warpgroups that multiply.
//
// The blocks of a cluster work on neighbouring tiles, and each loads a part of the operands that they share.
//
// A Job says which weights a tile's columns come from, and brings the Output that takes its sums. There is
// one in tiled.cu for a single product, and one in qkv/tiled.cu for three side by side.
#pragma once

#include "native_fused/gemm/tiled_scales.cuh"

namespace fv::tiled {

// The residual is requested this many steps of K before it is needed: early enough to come from DRAM.
constexpr int kEpilogueLead = 8;
// Up to here a call is bound by reading the weights.
constexpr int kFewRows = 256;

// A cluster is 1 or 2 blocks high, and 1, 2 or 4 wide. These are the logarithms.
struct Cluster {
  int32_t log_high, log_wide;

  __host__ __device__ int size() const { return 1 << (log_high + log_wide); }
  // A [N, K] weight tile is loaded in halves when they come from two weights or from two blocks.
  __host__ __device__ int weight_box_rows() const { return kGated ? kOutN : kTileN >> log_high; }
};

template <class Job, class Scheduler>
struct Arguments {
  RowBoxes x;
  Job job;
  Cluster cluster;
  Scheduler scheduler;
  int prefetch_steps;
  Eviction weight_eviction;
};

template <class Element, class Job, class Scheduler>
struct Block {
  using Output = typename Job::Output;
  static constexpr int kDepth = kStepDepth<Element>;

  const Arguments<Job, Scheduler>& args;
  Ring ring;

  __device__ const GemmParams& gemm() const { return args.job.gemm(); }
  __device__ int steps() const { return steps_along<Element>(gemm().k); }
  __device__ int first_tile() const { return blockIdx.x >> (args.cluster.log_high + args.cluster.log_wide); }
  // This block's place in its cluster, whose blocks are numbered column by column.
  __device__ int rank_m() const { return blockIdx.x & args.cluster.log_high; }
  __device__ int rank_n() const { return (blockIdx.x & (args.cluster.size() - 1)) >> args.cluster.log_high; }
  // The blocks that read the same x, and those that read the same weights, as bits.
  __device__ uint32_t same_rows() const {
    return (args.cluster.log_high ? 0x55 << rank_m() : 0xff) & ((1 << args.cluster.size()) - 1);
  }
  __device__ uint32_t same_cols() const { return args.cluster.log_high ? 3 << 2 * rank_n() : 1 << rank_n(); }
  // Where this block's share of a tile's x starts.
  __device__ int x_part() const { return rank_n() * (kTileM >> args.cluster.log_wide); }

  __device__ Corner corner(int tile) const {
    const Corner cluster = args.scheduler.corner(tile);
    return {cluster.row + rank_m() * kTileM, cluster.col + rank_n() * kOutN};
  }

  // Calls box(map, row, col, offset in the stage) for this block's share of one step's weights.
  template <class Box>
  __device__ __forceinline__ void for_weight_boxes(const TileWeights& weights, int k, Box&& box) const {
    const int col = weights.col;
    const auto map = [&](int n) -> const CUtensorMap& { return weights.maps[kGated && n >= kOutN]; };
    if constexpr (kTransposedWeight) {
      const int depth = rank_m() * (kDepth / 2);
#pragma unroll
      for (int n = 0; n < kTileN; n += kMmaM) {
        box(map(n), k + depth, col + n % kOutN, kXBytes + (n + depth) * kRowBytes);
      }
    } else {
      const int n = rank_m() * (kTileN / 2);
      box(map(n), kGated ? col : col + n, k, kXBytes + n * kRowBytes);
      if (kGated && args.cluster.log_high == 0) box(map(kOutN), col, k, kXBytes + kOutN * kRowBytes);
    }
  }

  // Runs while the barriers are set up, and perhaps while the previous kernel ends.
  __device__ __forceinline__ void warm_caches() const {
    const Corner first = corner(first_tile());
    args.job.prefetch_columns(first.col);
    Scales::prefetch(gemm(), first.col);
    if (!elect_one()) return;
    // Blocks that share an operand take turns at it.
    const int end = min(args.prefetch_steps, steps());
    const auto of_weights = args.scheduler.of_weights(first_tile()), of_x = args.scheduler.of_x(first_tile());
#pragma unroll 1
    for (int step = of_weights.place; step < end; step += of_weights.count) {
      for_weight_boxes(args.job.weights_at(first.col), step * kDepth,
                       [](const CUtensorMap& map, int row, int col, int) { tma_prefetch(map, row, col); });
    }
    const int row = first.row + x_part();
#pragma unroll 1
    for (int step = of_x.place; step < end && row < gemm().m; step += of_x.count) {
      tma_prefetch(args.x.map_at(row), row, step * kDepth);
    }
  }

  // Fills the stages for one tile. An operand is multicast if other blocks of the cluster read it too.
  template <bool kSharesX, bool kSharesWeights>
  __device__ __forceinline__ void load_tile(Corner at, RingPosition& position) const {
    const int x_row = at.row + x_part(), x_offset = x_part() * kRowBytes, depth = gemm().k;
    const bool has_rows = x_row < gemm().m;
    const CUtensorMap& x_map = args.x.map_at(x_row);
    const int bytes = kWeightBytes + min(max(gemm().m - at.row, 0), kTileM) * kRowBytes;
    const uint16_t x_readers = same_rows(), weight_readers = same_cols();
    const TileWeights weights = args.job.weights_at(at.col);
    wait_for_previous_kernel();  // as late as it can be
#pragma unroll 1
    for (int k = 0; k < depth; k += kDepth, position.advance(kStages)) {
      const uint32_t stage = ring.address(position);
      const Mbarrier full = ring.full[position.stage];
      ring.wait_until_empty(position);
      full.arrive_expecting(bytes);
      if (has_rows && kSharesX) tma_multicast(stage + x_offset, x_map, x_row, k, full, x_readers);
      if (has_rows && !kSharesX) tma_load(stage, x_map, x_row, k, full);
      for_weight_boxes(weights, k, [&](const CUtensorMap& map, int row, int col, int offset) {
        if (kSharesWeights)
          tma_multicast(stage + offset, map, row, col, full, weight_readers, args.weight_eviction);
        if (!kSharesWeights) tma_load(stage + offset, map, row, col, full, args.weight_eviction);
      });
    }
  }

  __device__ __forceinline__ void produce() const {
    RingPosition position;
    for (int tile = first_tile(); tile < args.scheduler.count(); tile += args.scheduler.clusters) {
      const Corner at = corner(tile);
      with_constant(args.cluster.log_wide > 0, [&](auto shares_x) {
        with_constant(args.cluster.log_high > 0, [&](auto shares_weights) {
          load_tile<decltype(shares_x)::value, decltype(shares_weights)::value>(at, position);
        });
      });
    }
    let_next_kernel_start();
    ring.drain(position, args.cluster.size() > 1);
  }

  __device__ __forceinline__ void write(Output& output, float (&sums)[kMmaBlocks][kAccumulators],
                                        typename Output::Columns& columns, Corner at, bool is_last) const {
    if constexpr (kOutBlocks == kMmaBlocks) {
      output.write(sums, columns, at, is_last);
    } else {
#pragma unroll 1
      for (int block = 1;; ++block) {
        output.write(reinterpret_cast<Accumulators&>(sums), columns, at, is_last);
        if (block == kMmaBlocks) return;
        at.row += kMmaM;
#pragma unroll
        for (int i = 0; i < (kMmaBlocks - 1) * kAccumulators; ++i)
          sums[i / kAccumulators][i % kAccumulators] = sums[i / kAccumulators + 1][i % kAccumulators];
        columns.for_readers(gemm(), [](auto& reader) { reader.move_down(); });
        output.move_down(at);
      }
    }
  }

  __device__ __forceinline__ void consume(Output output, int warp) const {
    const int team = warp / kWarpsPerTile;
    const int group_row = warp % kWarpsPerTile / 4 * kGroupRows;
    const int stride = args.scheduler.clusters, count = args.scheduler.count();
    const int prepare_step = max(0, steps() - kEpilogueLead) & -(kIsFp8 ? kBatchSteps : 1);
    // Each lane tells one of the blocks that load into a stage when the warp is done with it.
    // Without the shuffle, ptxas would work that out again in every step, which small tiles cannot afford.
    const bool has_loader = __shfl_sync(~0u, same_rows() | same_cols(), 0) >> lane_index() & 1;
    const auto release = [&](int stage) {
      if (has_loader) ring.empty[stage].arrive_in_block(lane_index());
    };
    RingPosition position;
    position.skip(team * steps(), kStages);
    const auto warp_corner = [&](int tile) {
      Corner at = corner(tile);
      at.row += group_row + warp % 4 * kWarpRows;
      return at;
    };
    wait_for_previous_kernel();
    Scales scales;
    // Scales are asked for a tile ahead.
    Corner next;
    const auto look_ahead = [&](int tile) {
      scales.request(gemm(), next = warp_corner(min(tile, count - 1)));
    };
    if constexpr (kXByStep) look_ahead(first_tile() + team * stride);

    for (int tile = first_tile() + team * stride; tile < count; tile += kTeams * stride) {
      const Corner at = kXByStep ? next : warp_corner(tile);
      const bool is_last = tile + stride >= count;
      typename Output::Columns columns = output.load_columns(at.col, at.row);
      float sums[kMmaBlocks][kAccumulators] = {};
      for (auto& block : sums) pin_accumulators(block);
      if (kPingPong && tile >= stride) sync_threads(kFirstTurnBarrier + team, 2 * kWarpsPerTile * 32);

      const StageTile<false> x = {group_row * kRowBytes};
      const StageTile<kTransposedWeight> weights = {kXBytes};
      const auto after_step = [&](int step) {
        if (__builtin_expect(step == prepare_step, 0)) output.prepare(at);
      };
      const auto end_turn = [&] {
        if constexpr (kPingPong) {
          if (!is_last) signal_threads(kFirstTurnBarrier + (team + 1) % kTeams, 2 * kWarpsPerTile * 32);
          position.skip((kTeams - 1) * steps(), kStages);
        }
      };
      if constexpr (kIsFp8) {
        const int held_steps = __shfl_sync(~0u, steps(), 0);  // as with has_loader
        release(add_scaled_products<kTileN, kPartialRegisters>(sums, ring, position, held_steps, x, weights,
                                                               scales, release, after_step));
        end_turn();
        if constexpr (kXByStep) look_ahead(tile + kTeams * stride);
      } else {
        const int last_stage =
            start_products<Element>(sums, ring, position, steps(), x, weights, release, after_step);
        end_turn();
        finish_products(sums);
        release(last_stage);
      }
      write(output, sums, columns, at, is_last);
    }
    output.finish();
  }
};

template <class Element, class Job, class Scheduler>
__global__ void __launch_bounds__(kThreads, 1)
    tiled_gemm(const __grid_constant__ Arguments<Job, Scheduler> args) {
  using Output = typename Job::Output;
  extern __shared__ __align__(1024) uint8_t shared[];
  const Mbarrier barriers = {shared_address(shared + kBarriersOffset)};
  const Ring ring = {shared_address(shared), kStageBytes, kStages, barriers, barriers[kStages]};
  const Block<Element, Job, Scheduler> block = {args, ring};

  static_assert((2 * kStages + kConsumerWarps * Output::kBarriersPerWarp) * 8 <= kBarrierBytes);
  const Mbarrier output_barriers = barriers[2 * kStages];
  const int warp = warp_index();
  if (elect_one()) {
    if (warp == 0) {
      const int loaders = __popc(block.same_rows() | block.same_cols());
      ring.init(1, kWarpsPerTile * loaders);
    } else if (warp == 1) {
      args.x.prefetch_maps();
      for (const CUtensorMap& map : args.job.weight_maps) prefetch_tensor_map(map);
    } else if (warp >= 4) {
#pragma unroll
      for (int i = 0; i < Output::kBarriersPerWarp; ++i) {
        output_barriers[(warp - 4) * Output::kBarriersPerWarp + i].init(1);
      }
    }
    Mbarrier::publish_inits();
  }
  __syncthreads();
  if (args.cluster.size() > 1) cluster_arrive_relaxed();
  if (warp == 1) block.warm_caches();
  __syncwarp();
  if (args.cluster.size() > 1) cluster_wait();

  if (warp < Warps::kProducerWarps) {
    Warps::become_producer();
    if (warp == 0 && elect_one()) block.produce();
  } else {
    Warps::become_consumer();
    block.consume(args.job.output(ring.first_stage, output_barriers, warp - 4), warp - 4);
  }
}

template <class Job, class Scheduler>
struct Launcher {
  static constexpr auto kKernel = tiled_gemm<Input, Job, Scheduler>;

  Cluster cluster;
  cudaStream_t stream;

  DependentLaunch with_clusters(int count) const {
    allow_shared_bytes<kKernel>(kSharedBytes);
    return DependentLaunch(count * cluster.size(), kThreads, cluster.size(), kSharedBytes, stream);
  }

  // How many clusters run at once in the stream's context.
  int room() const { return with_clusters(1).resident_clusters(kKernel); }

  template <class JobParams>
  Arguments<Job, Scheduler> plan(const JobParams& params, int room) const {
    Arguments<Job, Scheduler> args = {};
    args.cluster = cluster;
    args.job.plan(params);
    const GemmParams& gemm = args.job.gemm();
    const Scheduler& scheduler = args.scheduler = Scheduler::plan(
        gemm.m, args.job.columns(), kTileM << cluster.log_high, kOutN << cluster.log_wide, room);

    const bool few_rows = gemm.m <= kFewRows;
    args.prefetch_steps = few_rows ? 8 : 4;
    args.weight_eviction = few_rows && scheduler.reads_weights_once() ? Eviction::kFirst : Eviction::kNormal;
    // A short call waits on latency, and gains if L2 fetches ahead. A long one pays for that in power.
    const bool fetch_ahead =
        !few_rows && scheduler.rounds <= 2 && gemm.k * sizeof(Input) <= 16384 / scheduler.rounds;

    const int outputs = kTransposedWeight ? kMmaM : cluster.weight_box_rows();
    const int depth = kStepDepth<Input> >> (kTransposedWeight ? cluster.log_high : 0);
    args.x.describe(gemm.x.as<Input>(), gemm.m, gemm.k, gemm.x.row_stride, kTileM >> cluster.log_wide,
                    fetch_ahead);
    args.job.map_weights(outputs, depth, fetch_ahead);
    return args;
  }

  void launch(const Arguments<Job, Scheduler>& args) const {
    with_clusters(args.scheduler.clusters)(kKernel, args);
  }
};

// No cluster waits for another, so a context with less room than was remembered is only slower.
template <class Job, class JobParams>
void launch_job(const JobParams& params, Cluster cluster, cudaStream_t stream) {
  const Launcher<Job, BandScheduler> launcher = {cluster, stream};
  static PerDevice rooms[4];
  const int room = rooms[cluster.log_high + cluster.log_wide].get([&] { return launcher.room(); });
  launcher.launch(launcher.plan(params, room));
}

}  // namespace fv::tiled
