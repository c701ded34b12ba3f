// The router's choices, and the tables that group them by expert.
//
// A *pair* is a token with one of its choices, numbered token * top_k + choice. Grouped by expert, the pairs
// are the *rows* of both products. A pair whose id names no expert gets no row. The order within an expert is
// left to chance, since a row's sums do not depend on its place or its neighbours.
#pragma once

#include "common/abi.h"
#include "common/gemm_params.h"
#include "native_fused/sm90/threads.cuh"

namespace fv::moe {

// The most rows of a tile. An expert's rows are spread evenly over as few tiles as will hold them.
constexpr int kTileRows = FV_MMA_N;
constexpr int kNone = -1;
// Whether the build takes the options of `extended_moe`.
constexpr bool kExtended = FV_EXTENDED;

// A share is the router's weight of a pair.
__device__ __forceinline__ float load_share(const Operand& shares, ScaleType type, int64_t token,
                                            int choice) {
  const int64_t offset = token * shares.row_stride + choice * shares.col_stride;
  if (type == ScaleType::kFloat32) return __ldcg(shares.as<float>() + offset);
  const uint16_t bits = __ldcg(shares.as<uint16_t>() + offset);
  return type == ScaleType::kFloat16 ? widen(float16{bits}) : widen(bfloat16{bits});
}

struct Routing {
  Operand ids;
  int has_wide_ids;
  int pairs, top_k, experts;
#if FV_EXTENDED
  Operand input_shares;  // absent unless they multiply the experts' inputs
  ScaleType share_type;
#endif

  // Of rows. The worst routing gives each expert's last tile one row.
  int most_tiles() const {
    const int hit = lesser(experts, pairs);
    return hit + (pairs - hit) / kTileRows;
  }

  // It reads past L1, so that it may come before the wait for a kernel that does not write the ids.
  __device__ int expert_of(int pair) const {
    const int token = pair / top_k, choice = pair - token * top_k;
    const int64_t offset = token * ids.row_stride + choice * ids.col_stride;
    const int64_t id = has_wide_ids ? __ldcg(ids.as<long long>() + offset) : __ldcg(ids.as<int>() + offset);
    return id >= 0 && id < experts ? id : kNone;
  }
};

// One expert's rows. The table repeats it for each of that expert's tiles of rows.
struct alignas(16) Group {
  int expert, first_tile, first_row, rows;
};

struct Tables {
  Group* groups;
  int* row_tiles;  // how many entries `groups` has
  int* token_of_row;
  int* row_of_pair;
#if FV_EXTENDED
  float* share_of_row;  // filled only with the routing's input_shares
#endif

  __device__ __forceinline__ void describe_row(const Routing& routing, int row, int pair) const {
    const int token = pair / routing.top_k;
    token_of_row[row] = token;
#if FV_EXTENDED
    if (routing.input_shares.data != nullptr)
      share_of_row[row] = load_share(routing.input_shares, routing.share_type, token, pair % routing.top_k);
#endif
  }
};

// The tables may lie in shared or global memory. These loads read past L1, so that they may come before the
// wait for a kernel that does not write the tables.
__device__ __forceinline__ int load_entry(const int* entry) {
  return *static_cast<const volatile int*>(entry);
}

__device__ __forceinline__ Group load_entry(const Group* entry) {
  Group group;
  asm volatile("ld.volatile.v4.s32 {%0, %1, %2, %3}, [%4];"
               : "=r"(group.expert), "=r"(group.first_tile), "=r"(group.first_row), "=r"(group.rows)
               : "l"(entry)
               : "memory");
  return group;
}

__device__ __forceinline__ int tiles_of(uint32_t rows) { return (rows + kTileRows - 1) / kTileRows; }

// Counts of rows and of their tiles.
struct Extent {
  int rows, tiles;

  __device__ Extent operator+(Extent other) const { return {rows + other.rows, tiles + other.tiles}; }
  __device__ Extent operator-(Extent other) const { return {rows - other.rows, tiles - other.tiles}; }
  __device__ Extent of_lane(int lane) const {
    return {__shfl_sync(~0u, rows, lane), __shfl_sync(~0u, tiles, lane)};
  }

  // The sum over this lane and those before it.
  __device__ Extent running_sum() const {
    Extent sum = *this;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const Extent earlier = sum.of_lane(lane_index() - distance);
      if (lane_index() >= distance) sum = sum + earlier;
    }
    return sum;
  }
};

// Up to here, each block of a product groups the pairs for itself, which is quicker than a launch that sorts.
constexpr int kFewPairs = 32;

struct FewTables {
  Group groups[kFewPairs];
  int token_of_row[kFewPairs];
  int row_tiles;
#if FV_EXTENDED
  float share_of_row[kFewPairs];
#endif

  __device__ __forceinline__ Tables as_tables() {
    Tables tables = {groups, &row_tiles, token_of_row};
#if FV_EXTENDED
    tables.share_of_row = share_of_row;
#endif
    return tables;
  }

  // A whole warp calls this, with a pair for each lane. Returns that pair's row. Every block gets the same.
  __device__ __forceinline__ int fill(const Routing& routing) {
    const int pair = lane_index();
    const int expert = pair < routing.pairs ? routing.expert_of(pair) : kNone;
    const uint32_t peers = __match_any_sync(~0u, expert);
    const int leader = __ffs(peers) - 1;
    const int rows = pair == leader && expert != kNone ? __popc(peers) : 0;
    const Extent own = {rows, tiles_of(rows)}, end = own.running_sum(), start = end - own;
    for (int tile = start.tiles; tile < end.tiles; ++tile)
      groups[tile] = {expert, start.tiles, start.rows, rows};
    if (pair == 31) row_tiles = end.tiles;
    const int row = start.of_lane(leader).rows + __popc(peers & ((1u << pair) - 1));
    if (expert == kNone) return kNone;
    as_tables().describe_row(routing, row, pair);
    return row;
  }

  // The tables that a product is to use, once its block has synchronised. Every warp calls this.
  __device__ __forceinline__ Tables or_sorted(const Routing& routing, Tables tables, int warp,
                                              bool is_first_product) {
    if (routing.pairs <= kFewPairs) {
      if (warp == 0) {
        const int row = fill(routing);
        if (is_first_product && blockIdx.x == 0 && threadIdx.x < routing.pairs)
          tables.row_of_pair[threadIdx.x] = row;
      }
      tables = as_tables();
    }
    return tables;
  }
};

}  // namespace fv::moe
