// Attention for sequences with few queries, whose time is the time to read their keys and values.
//
// The heads that share keys, times the queries, are the rows of one small product. Every warp streams its own
// steps of keys through its own stages and keeps its own softmax, so the main loop has no barrier. The warps
// of a cluster take a tile's steps in turn, and teams of clusters divide the batch by its real lengths. One
// launch also merges what they find.

#include "common/launch.cuh"
#include "native_fused/attention/decode_merge.cuh"
#include "native_fused/attention/decode_prefetch.cuh"

namespace fv::attention::decode {

__device__ __forceinline__ void attend(const Arguments& args, const Place& place, Share share,
                                       Shared& shared) {
  const Params& params = args.params;
  if constexpr (kMasked) share.keys = keys_shown(params.mask, place, share, shared);
  const Loader loader = {params, args.page_keys, place, share, shared};
  const Merge merge = {args, place, share, shared};
  const int round = 1 << args.round_shift;
  int key = share.keys.first + place.first_key(args);

  KeyPlace found[kStages + 1];
#pragma unroll
  for (int i = 0; i <= kStages; ++i) found[i] = loader.look_up(key + i * round);
  copy_queries(params, place, share, shared);
#pragma unroll
  for (int i = 0; i < kStages; ++i) loader.fill(i, key + i * round, found[i]);
  Softmax softmax(params, place, share);
  wait_for_copy_groups<kStages>();
  __syncthreads();  // the queries are there
  merge.prepare();
  __syncwarp();

  KeyPlace next = found[kStages];
#pragma unroll 1
  for (int stage = 0; key < loader.end(); key += round, stage = stage + 1 < kStages ? stage + 1 : 0) {
    wait_for_copy_groups<kStages - 1>();
    __syncwarp();
    softmax.add_step(shared_address(shared.queries), loader.address(stage), key,
                     shared.rows_that_see[place.warp][stage]);
    __syncwarp();
    loader.fill(stage, key + kStages * round, next);
    next = loader.look_up(key + (kStages + 1) * round);
  }
  softmax.store(merge.of_warp(place.warp, 0), share.rows(place));
  merge.run();
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    decode_attention(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) uint8_t memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Place place = Place::of_this_warp(args);
  const void* lookup = likely_lookup(args.params, place);
  if (lookup) prefetch_to_l2(lookup);
  prefetch_first_steps(args, place);
  __syncwarp();
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (lookup) prefetch_to_l1(lookup);
  for_each_share<false>(args, place.team, [&](const Share& share) { attend(args, place, share, shared); });
  clear_padding(args.params, blockIdx.x * kThreads + threadIdx.x, gridDim.x * kThreads);
}

struct DecodeParams : Params {
  int64_t cluster;  // or 0, to choose it from the sizes
  int64_t workspace_bytes;
};

// How many blocks run at once. Clusters of 4 or 8 fill only 120 of an H100's 132 SMs.
inline int room_for_blocks(const Params& params, int cluster) {
  return kBlocksPerSm * (cluster > 2 ? params.sm_count * 10 / 11 : params.sm_count);
}

// The largest that leaves a team for each sequence, and keys for each block. Long tiles are cut among teams
// anyway, and smaller clusters then fill the SMs more evenly.
inline int cluster_for(const Params& params, int slices) {
  int cluster = params.max_keys > kUncutKeys * kMostCluster ? kMostCluster / 2 : kMostCluster;
  while (cluster > 1 && (int64_t{params.sequences} * slices * cluster > room_for_blocks(params, cluster) ||
                         cluster / 2 * kWarps * kStepKeys >= params.max_keys))
    cluster /= 2;
  return cluster;
}

void launch(const DecodeParams& params, void* workspace, cudaStream_t stream) {
  Arguments args = {params};
  // Beside prefills, the hint says nothing about the short sequences, and most of those have one query.
  const int queries = params.max_queries > params.few_queries ? 1 : max(1, params.max_queries);
  args.group = params.heads / params.key_heads;
  args.group_slices = ceil_div(args.group, max(1, kRows / queries));
  args.slice_heads = ceil_div(args.group, args.group_slices);
  args.tile_queries = kRows / args.slice_heads;
  args.slices = params.key_heads * args.group_slices;
  args.cluster = params.cluster ? params.cluster : cluster_for(params, args.slices);
  args.round_shift = __builtin_ctz(args.cluster * kWarps * kStepKeys);

  const int64_t team_blocks = int64_t{args.slices} * args.cluster;
  const bool is_one_part_each = params.max_keys <= kUncutKeys * args.cluster && queries <= args.tile_queries;
  const int most_teams = is_one_part_each ? lesser(params.sequences, Tally::kMostBlocks) : Tally::kMostBlocks;
  args.teams = max(1, lesser(room_for_blocks(params, args.cluster) / team_blocks, most_teams));
  args.early_steps = ceil_div(kPrefetchBytes, args.teams * team_blocks * kWarps * 2 * kStepBytes);
  args.page_keys = Divisor::of(params.key_rows);
  if (args.teams > 1) {
    const int64_t floats = int64_t{2} * args.teams * args.slices * kRows * kSumsPitch;
    if (4 * floats + 8 * args.teams * team_blocks > params.workspace_bytes)
      fail("%s", "the workspace is too small");
    args.sums = static_cast<float*>(workspace);
    args.tallies = reinterpret_cast<Tally::Word*>(args.sums + floats);
  }
  allow_shared_bytes<decode_attention>(sizeof(Shared));
  DependentLaunch(grid_of(args.teams * team_blocks), kThreads, args.cluster, sizeof(Shared), stream)(
      decode_attention, args);
}

}  // namespace fv::attention::decode

FV_DEFINE_LIBRARY(fv::attention::decode::DecodeParams, fv::attention::decode::launch)
