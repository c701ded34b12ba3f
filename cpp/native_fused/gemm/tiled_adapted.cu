// The tiled kernel for layers with low-rank adapters: a weight's product gains `narrow @ adapter.T`.
//
// That is only a few more steps of K, from a second pair of operands. So the sum is whole before the bias and
// the activation, the epilogue is the plain kernel's own, and nothing of the result's size is written first.
// TMA fills what lies past an operand with zeros. So a rank need not fill a step, and a weight that has no
// part in a step reads past its adapter.

#if FV_ADAPTS_QKV
#include "native_fused/qkv/tiled_heads.cuh"
#else
#include "native_fused/gemm/tiled_kernel.cuh"
#include "native_fused/gemm/tiled_output.cuh"
#endif

namespace fv::tiled {

#if FV_ADAPTS_QKV
using PlainParams = qkv::Params;
using PlainJob = qkv::TiledJob;

inline int columns_of(const PlainParams& params, int weight) { return params.sections[weight].n; }

// Whether the blocks of a cluster, which share their x, may work on different weights.
inline bool mixes_weights(const PlainJob& job, int cluster_cols) {
  return job.starts[1] % cluster_cols != 0 || job.starts[2] % cluster_cols != 0;
}
#else
using PlainParams = GemmParams;

struct PlainJob : OneProduct {
  using Output = tiled::Output;

  OutputPlan output_plan;

  void plan(const GemmParams& given) { Output::plan(params = given, output_plan); }
  __device__ void prefetch_columns(int col) const { Output::prefetch_columns(params, col); }

  __device__ Output output(uint32_t shared, Mbarrier barriers, int warp) const {
    return Output(params, output_plan, shared, barriers, warp);
  }
};

inline int columns_of(const PlainParams& params, int) { return params.n; }
inline bool mixes_weights(const PlainJob&, int) { return kGated; }
#endif

static_assert(!kIsFp8 && !kTransposedWeight);
constexpr int kWeights = sizeof(PlainJob::weight_maps) / sizeof(CUtensorMap);

// Both matrices are contiguous and aligned: [m, rank] and [n, rank].
struct Adapter {
  const Input* narrow;
  const Input* weight;
  int64_t rank;  // 0 if its weight has no adapter. At least one has.
};

struct AdaptedParams {
  PlainParams plain;
  Cluster cluster;
  Adapter adapters[kWeights];
};

struct AdaptedJob : PlainJob {
  RowBoxes narrow[kWeights];
  CUtensorMap adapter_maps[kWeights];
  // Along the added K: where each adapter starts, and where all have ended. An absent one starts there.
  int adapter_starts[kWeights], added_depth;
  // Weights that meet the same x in a stage need steps of their own. Otherwise all adapters start at 0.
  bool take_turns;

  void plan(const AdaptedParams& given) {
    PlainJob::plan(given.plain);
    take_turns = mixes_weights(*this, kOutN << given.cluster.log_wide);
    int present = 0;
    for (int i = 0; i < kWeights; ++i) {
      const int depth = steps_along<Input>(given.adapters[i].rank) * kStepDepth<Input>;
      adapter_starts[i] = take_turns ? added_depth : 0;
      if (adapter_starts[i] + depth > added_depth) added_depth = adapter_starts[i] + depth, present = i;
    }
    for (int i = 0; i < kWeights; ++i) {
      const int source = given.adapters[i].rank ? i : present;
      const auto [rows, weight, rank] = given.adapters[source];
      if (source != i) adapter_starts[i] = added_depth;
      narrow[i].describe(rows, gemm().m, rank, rank, kTileM >> given.cluster.log_wide, false);
      adapter_maps[i] = make_tensor_map(weight, columns_of(given.plain, source), rank, rank,
                                        given.cluster.weight_box_rows(), kStepDepth<Input>);
    }
  }

  // Whose narrow x a step holds, in a tile of that weight.
  __device__ int adapter_at(int k, int weight) const {
#pragma unroll
    for (int i = 0; i < kWeights; ++i) weight = take_turns && k >= adapter_starts[i] ? i : weight;
    return weight;
  }

  __device__ int column_in(int adapter, int k) const {
    return k >= adapter_starts[adapter] ? k - adapter_starts[adapter] : added_depth;
  }
};

// The kernel differs from the plain one in these two members alone.
using AdaptedBlock = Block<Input, AdaptedJob, BandScheduler>;

template <>
__device__ __forceinline__ int AdaptedBlock::steps() const {
  return steps_along<Input>(gemm().k) + args.job.added_depth / kDepth;
}

// As `load_tile`, for the added steps.
template <bool kSharesX, bool kSharesWeights>
__device__ __forceinline__ void load_adapters(const AdaptedBlock& block, Corner at, RingPosition& position) {
  const AdaptedJob& job = block.args.job;
  const int m = job.gemm().m, x_row = at.row + block.x_part();
  const TileWeights plain = job.weights_at(at.col);
  const int first = plain.maps - job.weight_maps;
#pragma unroll 1
  for (int k = 0; k < job.added_depth; k += block.kDepth, position.advance(kStages)) {
    const uint32_t stage = block.ring.address(position);
    const Mbarrier full = block.ring.full[position.stage];
    block.ring.wait_until_empty(position);
    full.arrive_expecting(kWeightBytes + min(max(m - at.row, 0), kTileM) * kRowBytes);
    if (x_row < m) {
      const int own = job.adapter_at(k, first), col = job.column_in(own, k);
      const CUtensorMap& map = job.narrow[own].map_at(x_row);
      if (kSharesX)
        tma_multicast(stage + block.x_part() * kRowBytes, map, x_row, col, full, block.same_rows());
      if (!kSharesX) tma_load(stage, map, x_row, col, full);
    }
    const TileWeights weights = {job.adapter_maps + first, plain.col};
    block.for_weight_boxes(weights, k, [&](const CUtensorMap& map, int row, int, int offset) {
      const int col = job.column_in(&map - job.adapter_maps, k);
      if (kSharesWeights) tma_multicast(stage + offset, map, row, col, full, block.same_cols());
      if (!kSharesWeights) tma_load(stage + offset, map, row, col, full);
    });
  }
}

template <>
__device__ __forceinline__ void AdaptedBlock::produce() const {
  RingPosition position;
  for (int tile = first_tile(); tile < args.scheduler.count(); tile += args.scheduler.clusters) {
    const Corner at = corner(tile);
    with_constant(args.cluster.log_wide > 0, [&](auto shares_x) {
      with_constant(args.cluster.log_high > 0, [&](auto shares_weights) {
        constexpr bool kSharesX = decltype(shares_x)::value, kSharesWeights = decltype(shares_weights)::value;
        load_tile<kSharesX, kSharesWeights>(at, position);
        load_adapters<kSharesX, kSharesWeights>(*this, at, position);
      });
    });
  }
  let_next_kernel_start();
  ring.drain(position, args.cluster.size() > 1);
}

// Any larger, and a launch would need a newer driver than the plain kernel does.
static_assert(sizeof(Arguments<AdaptedJob, BandScheduler>) <= 4096);

void launch(const AdaptedParams& params, void*, cudaStream_t stream) {
  launch_job<AdaptedJob>(params, params.cluster, stream);
}

}  // namespace fv::tiled

FV_DEFINE_LIBRARY(fv::tiled::AdaptedParams, fv::tiled::launch)
