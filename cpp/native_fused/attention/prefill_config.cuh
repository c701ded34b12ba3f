// The prefill kernel's tiles, its arguments and its shared memory.
//
// A *tile* is kRows rows of the result: a run of one sequence's queries, in each of `pack` heads that share
// their keys. A *step* is a tile with one block of kKeys keys. In shared memory, q, k and v lie in *slabs*
// of 64 features.
#pragma once

#include <cuda.h>

#include "common/launch.cuh"
#include "native_fused/attention/sequences.cuh"
#include "native_fused/pipeline/ring.cuh"
#include "native_fused/sm90/wgmma_registers.cuh"

namespace fv::attention::prefill {

constexpr int kGroups = FV_GROUPS;  // of consumers
constexpr int kConsumerWarps = 4 * kGroups;
constexpr int kRows = kMmaM * kGroups;
constexpr int kKeys = kMmaN;
constexpr int kWidth = FV_WIDTH;  // at least a head's; the rest is filled with zeros
constexpr int kStages = FV_STAGES;
constexpr int kQueryStages = FV_QUERY_STAGES;
constexpr bool kTakesTurns = FV_TAKES_TURNS && kGroups > 1;

constexpr int kSlabWidth = kRowBytes / sizeof(T);
constexpr int kSlabs = ceil_div(kWidth, kSlabWidth);
constexpr int kQuerySlabBytes = kRows * kRowBytes;
constexpr int kKeySlabBytes = kKeys * kRowBytes;

using Warps = Roles<kGroups, kGroups == 2 ? 40 : 32>;

// fused_vendor/backends/native/attention_prefill.py chooses these.
struct PrefillParams : Params {
  void* workspace;
  int64_t workspace_bytes;
  int32_t pack;   // divides the heads that share keys, and is 1 if they have masks of their own
  void* summary;  // the mask's, if prefill_summary.cu has made it already
};

// A bit for each of a thread's logits in one row.
using Bits = std::conditional_t<(kKeys > 128), uint64_t, uint32_t>;

enum class Coverage : uint8_t { kHidden, kMixed, kShown };

// A mask, as prefill_mask.cuh rewrites it. A count is 1 where the mask is the same along that dimension.
struct MaskSummary {
  Bits* bits;           // [batches, heads, blocks, rows, 4 lanes], or null
  Coverage* coverages;  // [batches, heads, tiles, blocks]
  int batches, heads, rows, tiles, blocks;

  __device__ int64_t matrix(int batch, int head) const {
    return int64_t{batches > 1 ? batch : 0} * heads + (heads > 1 ? head : 0);
  }
  __device__ int64_t bits_of(int64_t matrix) const { return matrix * blocks * rows * 4; }
  __device__ Coverage* coverages_of(int64_t matrix, int tile) const {
    return coverages + (matrix * tiles + (tiles > 1 ? tile : 0)) * blocks;
  }
};

// The plan has one of these for each part of each run of queries. All of a sequence's are the same.
struct alignas(16) PlannedRun {
  Sequence sequence;
  int first_run;          // where the sequence starts in the plan
  int parts, first_slot;  // how many each of its tiles has, and where they start in the workspace
};

// See prefill_parts.cuh.
struct Part {
  struct OfWarp {
    float4 sums[kWidth / 8][32], rows[32];
  } warps[kConsumerWarps];
};

struct alignas(16) Tickets {
  int next, runs;
};

// See prefill_boxes.cuh.
struct BoxMap {
  CUtensorMap map;
  int row_units, batch_units;  // steps along its last dimension
};

struct Arguments {
  BoxMap q_map, k_map, v_map;
  Params params;
  MaskSummary mask;
  Tickets* tickets;  // null if the blocks take the tiles in a fixed order
  PlannedRun* plan;
  Part* parts;  // a slot for each SM, or null if no tile is cut
  int* ended;   // for each slot and warp: how many parts of the tile that starts there
  int most_runs, dense_parts;
  int pack, run;  // a tile's heads, and its queries in each
  int packs_of_key_head;
  int box_keys;  // how many keys one copy brings
  // Factors for a product of a query and a key, or with a softcap, the first two for its tanh.
  float to_logit, to_exponent, to_tanh_exponent;
};

// What the loader tells the consumers of a tile.
struct alignas(16) TileNote {
  int64_t out, bits;  // as offsets, since a pointer that was in shared memory might point anywhere
  int first_query, queries, first_head;
  int part, parts, first_slot;
};

// And of a step. Query i of the run sees the block's keys from first + i up to, but without, end + i.
struct alignas(16) StepNote {
  static constexpr int kEndsTile = 1, kHasEdge = 2, kHasMask = 4, kNoMore = 8;
  // Above the flags: how many *plain* steps follow, which have no flag and whose notes go unread.
  static constexpr int kPlainShift = 4, kMostPlain = 31, kBlockShift = 9;
  uint32_t flags_and_block;
  int first, end, keys;
};

// Some rows of one head of q, k or v: at most a box of them.
struct Box {
  int batch, head;
  Span rows;
};

// Pages take many copies, so then a second warp loads the values. It follows the keys' stages.
constexpr bool kHasValueLoader = kLayout == Layout::paged;

// A tile's note is last read in the next tile's first step, which is after its queries are released.
constexpr int kTileNotes = 4;
static_assert(kQueryStages + 2 <= kTileNotes);

struct alignas(1024) Header {
  uint64_t query_barriers[2][kQueryStages], key_barriers[2][kStages], value_barriers[2][kStages];
  TileNote tiles[kTileNotes];
  StepNote steps[2][kStages];  // two for each stage, since a note is read after its keys are released
  Box blocks[2][kStages];      // the same, for the value loader

  __device__ StepNote& step_at(RingPosition at) { return steps[at.parity][at.stage]; }
  __device__ Box& block_at(RingPosition at) { return blocks[at.parity][at.stage]; }
};

constexpr int kQueryBytes = kSlabs * kQuerySlabBytes, kKeyBytes = kSlabs * kKeySlabBytes;
constexpr int kSharedBytes = sizeof(Header) + kQueryStages * kQueryBytes + 2 * kStages * kKeyBytes;
static_assert(kSharedBytes <= kMaxSharedBytes && kStages >= 2);

struct Rings {
  Ring queries, keys, values;

  static __device__ __forceinline__ Rings after(Header& header) {
    const auto ring = [](uint32_t first, int bytes, auto& barriers) -> Ring {
      return {first,
              bytes,
              sizeof(barriers[0]) / 8,
              {shared_address(barriers[0])},
              {shared_address(barriers[1])}};
    };
    const uint32_t queries = shared_address(&header + 1), keys = queries + kQueryStages * kQueryBytes;
    return {ring(queries, kQueryBytes, header.query_barriers), ring(keys, kKeyBytes, header.key_barriers),
            ring(keys + kStages * kKeyBytes, kKeyBytes, header.value_barriers)};
  }
};

__host__ __device__ __forceinline__ int parts_of(uint32_t count, uint32_t part) {
  return (count + part - 1) / part;
}

}  // namespace fv::attention::prefill
