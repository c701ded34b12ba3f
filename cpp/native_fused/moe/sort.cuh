// Fills the tables of routing.cuh, by a counting sort in one launch.
//
// Each block of one cluster counts a stretch of the pairs. It reads the other blocks' counts from their
// shared memory, so nothing in global memory has to start as zero.
#pragma once

#include "common/launch.cuh"
#include "native_fused/moe/routing.cuh"

namespace fv::moe {

constexpr int kSortThreads = 1024;  // and the most experts: each has a thread
constexpr int kMostSortBlocks = 8;

// Calls body(pair, expert) for this block's pairs. Several ids are loaded at a time, to share the wait.
template <class Body>
__device__ __forceinline__ void for_own_pairs(const Routing& routing, Body&& body) {
  constexpr int kAtOnce = 4;
  const uint32_t step = gridDim.x * blockDim.x;
  for (uint32_t first = blockIdx.x * blockDim.x + threadIdx.x; first < routing.pairs;
       first += kAtOnce * step) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      experts[i] = routing.expert_of(min(first + i * step, routing.pairs - 1));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * step < routing.pairs) body(first + i * step, experts[i]);
    }
  }
}

__device__ __forceinline__ int load_count(const int* count, int block) {
  int value;
  asm volatile("ld.shared::cluster.s32 %0, [%1];"
               : "=r"(value)
               : "r"(address_in_block(shared_address(count), block))
               : "memory");
  return value;
}

__global__ void __launch_bounds__(kSortThreads) sort_pairs(const Routing routing, const Tables tables) {
  __shared__ int counts[kSortThreads], next_rows[kSortThreads];
  __shared__ Extent of_warps[32];
  const int expert = threadIdx.x, warp = warp_index();
  const bool has_neighbours = gridDim.x > 1;
  counts[expert] = 0;
  let_next_kernel_start();
  __syncthreads();
  wait_for_previous_kernel();
  for_own_pairs(routing, [&](int, int chosen) {
    if (chosen != kNone) atomicAdd(counts + chosen, 1);
  });
  __syncthreads();

  int rows = counts[expert], in_earlier_blocks = 0;
  if (has_neighbours) {
    cluster_arrive();
    cluster_wait();
    rows = 0;
#pragma unroll
    for (int block = 0; block < kMostSortBlocks; ++block) {
      const int count =
          block < gridDim.x && expert < routing.experts ? load_count(counts + expert, block) : 0;
      rows += count;
      if (block < blockIdx.x) in_earlier_blocks += count;
    }
  }
  const Extent own = {rows, tiles_of(rows)}, in_warp = own.running_sum();
  if (lane_index() == 31) of_warps[warp] = in_warp;
  __syncthreads();
  if (has_neighbours) cluster_arrive_relaxed();
  const Extent of_earlier_warps =
      (lane_index() < warp ? of_warps[lane_index()] : Extent{}).running_sum().of_lane(31);
  const Extent end = of_earlier_warps + in_warp, start = end - own;
  next_rows[expert] = start.rows + in_earlier_blocks;
  for (int tile = start.tiles + blockIdx.x; tile < end.tiles; tile += gridDim.x) {
    tables.groups[tile] = {expert, start.tiles, start.rows, rows};
  }
  if (blockIdx.x == 0 && expert == blockDim.x - 1) *tables.row_tiles = end.tiles;
  __syncthreads();

  for_own_pairs(routing, [&](int pair, int chosen) {
    const int row = chosen == kNone ? kNone : atomicAdd(next_rows + chosen, 1);
    tables.row_of_pair[pair] = row;
    if (row != kNone) tables.describe_row(routing, row, pair);
  });
  if (has_neighbours) cluster_wait();  // a block must outlive its neighbours' reads of its counts
}

inline void launch_sort(const Routing& routing, const Tables& tables, cudaStream_t stream) {
  if (routing.experts > kSortThreads) fail("there must be at most %d experts", kSortThreads);
  int blocks = 1;
  while (blocks < kMostSortBlocks && blocks * 2 * kSortThreads < routing.pairs) blocks *= 2;
  const int threads = ceil_div(max(routing.experts, lesser(routing.pairs, kSortThreads)), 32) * 32;
  DependentLaunch(blocks, threads, blocks, 0, stream)(sort_pairs, routing, tables);
}

}  // namespace fv::moe
