// The sizes and arguments of one variant of the decode kernel, derived from its build's FV_ definitions.
#pragma once

#include "native_fused/attention/sequences.cuh"
#include "native_fused/sm90/tally.cuh"
#include "native_fused/sm90/threads.cuh"

namespace fv::attention::decode {

constexpr int kWidth = FV_WIDTH;  // narrower heads are filled up with zeros, which cost no reads
constexpr int kRows = FV_ROWS;    // of a tile: a row is one head of one query
constexpr int kWarps = FV_WARPS;
constexpr int kStages = FV_STAGES;
constexpr int kBlocksPerSm = FV_BLOCKS_PER_SM;
constexpr bool kMasked = FV_MASKED;

constexpr int kThreads = 32 * kWarps;
constexpr int kMostCluster = 8;
constexpr int kStepKeys = kWidth == 64 ? 32 : 16;
constexpr int kHeadBytes = kWidth * sizeof(T);
constexpr int kStepBytes = kStepKeys * kHeadBytes;  // of keys; as many bytes of values follow them
constexpr int kRingBytes = kStages * 2 * kStepBytes;
// A row's sums, and then its largest logit and its total weight. The rest spreads rows over the banks.
constexpr int kSumsPitch = kWidth + 8;

// What one block reads in about the time that a merge through global memory takes, and in about the time that
// it needs to start and finish a tile. Both are estimates, and decide only how the work is dealt out.
constexpr int kUncutKeys = 192 * 1024 / (2 * kHeadBytes);
constexpr int kStartKeys = 32 * 1024 / (2 * kHeadBytes);

static_assert(kWidth % 64 == 0 && (kRows == 16 || kRows == 32) && (kWarps & (kWarps - 1)) == 0);
static_assert(kRows * kSumsPitch * 4 <= kRingBytes, "a warp's sums take the place of its stages");
static_assert(!kMasked || kLayout == Layout::dense);

struct Shared {
  uint8_t rings[kWarps][kRingBytes];
  uint8_t queries[kRows * kHeadBytes];
  uint32_t rows_that_see[kWarps][kStages][kMasked ? kStepKeys : 2];  // a bit for each row, for each key
  int2 shown[kWarps];
  int is_last;
};

// An SM has 228 KB, and keeps 1 for each block.
static_assert(kBlocksPerSm * (sizeof(Shared) + 1024) <= 228 * 1024);

// Divides numbers under 2^30 in two instructions, where a division takes twenty.
struct Divisor {
  uint32_t factor;
  int shift;

  static Divisor of(uint32_t divisor) {
    const int shift = 30 + (divisor > 1 ? 32 - __builtin_clz(divisor - 1) : 0);
    return {static_cast<uint32_t>(ceil_div(int64_t{1} << shift, divisor)), shift};
  }

  __device__ int quotient(uint32_t number) const { return uint64_t{number} * factor >> shift; }
};

struct Arguments {
  Params params;
  float* sums;           // [2 * teams][slices][kRows][kSumsPitch]
  Tally::Word* tallies;  // one for each block
  int teams, slices, cluster;
  int group, group_slices;  // the heads, and the slices, that share a head of keys
  int slice_heads, tile_queries;
  int round_shift;  // a round gives each warp of a cluster one step, and has 2^round_shift keys
  int early_steps;  // how many steps each warp prefetches before the previous kernel has ended
  Divisor page_keys;
};

// The grid is [team][slice][rank]. A team has a cluster for each slice of the heads, and these all read the
// same keys at about the same time, so that DRAM sees whole pages.
struct Place {
  int team, slice, rank, warp;
  int key_head;
  Span heads;
  int reciprocal;  // of the count of heads, in 1024ths, which is exact for 32 rows

  static __device__ Place of_this_warp(const Arguments& args) {
    const uint32_t cluster = blockIdx.x / args.cluster;
    const uint32_t team = cluster / args.slices, slice = cluster - team * args.slices;
    const uint32_t key_head = slice / args.group_slices;
    const int skipped = (slice - key_head * args.group_slices) * args.slice_heads;
    const int heads = min(args.slice_heads, args.group - skipped);
    return {int(team),
            int(slice),
            int(blockIdx.x - cluster * args.cluster),
            warp_index(),
            int(key_head),
            {int(key_head) * args.group + skipped, heads},
            (1023 + heads) / heads};
  }

  __device__ int query_of(int row) const { return row * reciprocal >> 10; }
  __device__ int head_of(int row) const { return heads.first + row - query_of(row) * heads.count; }

  // Neighbouring steps go to different blocks, so that a short sequence too is read by several SMs.
  __device__ int first_key(const Arguments& args) const { return (warp * args.cluster + rank) * kStepKeys; }
};

// What a team does for one tile of a sequence's queries. Row r is head r % heads of query r / heads.
struct Share {
  Sequence sequence;
  Span queries, keys;      // counted from the sequence's first
  int first_team, shares;  // of all the teams that have keys of this tile
  int number;              // of this share among them

  __device__ int rows(const Place& place) const { return queries.count * place.heads.count; }

  // In q or in the result.
  __device__ T* head(const Heads& tensor, const Place& place, int row) const {
    return tensor.at(sequence.batch(), sequence.queries.first + queries.first + place.query_of(row),
                     place.head_of(row));
  }
};

}  // namespace fv::attention::decode
