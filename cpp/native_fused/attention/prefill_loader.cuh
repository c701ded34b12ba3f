// The producer: one warp that turns tiles into a stream of steps, and leaves out those that see no key.
#pragma once

#include "native_fused/attention/prefill_boxes.cuh"
#include "native_fused/attention/prefill_schedule.cuh"

namespace fv::attention::prefill {

class Loader {
 public:
  __device__ Loader(const Arguments& args, Header& header)
      : args_(args), header_(header), rings_(Rings::after(header)) {}

  __device__ __forceinline__ void run() {
    Scheduler scheduler{args_};
    for (Tile tile; scheduler.next(tile);) load_tile(tile);
    load_values();
    rings_.keys.wait_until_empty(key_position_);
    if (elect_one()) {
      header_.step_at(key_position_) = {StepNote::kNoMore};
      if constexpr (kHasValueLoader) header_.block_at(key_position_) = kNoBlock;
      rings_.keys.full[key_position_.stage].arrive();
    }
  }

  // The whole job of the second warp.
  __device__ __forceinline__ void follow_with_values() {
    for (;; key_position_.advance(kStages)) {
      rings_.keys.wait_until_full(key_position_);
      waiting_ = header_.block_at(key_position_);
      if (waiting_.rows.count < 0) return;
      __syncwarp();
      if (elect_one()) rings_.keys.empty[key_position_.stage].arrive();
      load_values();
    }
  }

 private:
  // For paged keys, `batch` is the sequence and `rows` count from its start.
  using Block = Box;
  static constexpr Block kNoBlock = {0, 0, {0, -1}};

  __device__ __forceinline__ void load_tile(const Tile& tile) {
    const Params& params = args_.params;
    const Sequence& sequence = tile.sequence;
    bool has_mask = kLayout == Layout::dense && args_.mask.bits != nullptr;
    const Span queries = queries_of(tile, params.right < kUnbounded && !has_mask);
    const int first_query = queries.first;
    const Span rows = {sequence.queries.first + first_query, queries.count};
    const Span seen = sequence.keys_seen(params, queries);
    const int64_t matrix = has_mask ? args_.mask.matrix(sequence.index, tile.first_head) : 0;
    const Coverage* coverages = has_mask ? args_.mask.coverages_of(matrix, tile.run) : nullptr;

    // Blocks start at the first key that is seen, or where a mask's block or a page's box does.
    const int grain = has_mask ? kKeys : kLayout == Layout::paged ? args_.box_keys : 1;
    int start = seen.first - seen.first % grain, end = seen.first + seen.count;
    int blocks = seen.count > 0 ? parts_of(end - start, kKeys) : 0;
    if (has_mask) blocks = up_to_last_shown(coverages + start / kKeys, blocks);
    if (tile.parts > 1) {
      const int before = uint32_t(blocks) * tile.part / tile.parts;
      start += before * kKeys;
      blocks = uint32_t(blocks) * (tile.part + 1) / tile.parts - before;
      if (has_mask) blocks = up_to_last_shown(coverages + start / kKeys, blocks);
    }
    // A tile that sees nothing still needs its result, and gets a step of no keys.
    if (blocks == 0) start = end = 0, blocks = 1, has_mask = false;

    rings_.queries.wait_until_empty(query_position_);
    if (elect_one()) {
      header_.tiles[tiles_ % kTileNotes] = {
          params.out.at(sequence.batch(), rows.first, tile.first_head) - params.out.data,
          args_.mask.bits_of(matrix),
          first_query,
          queries.count,
          tile.first_head,
          tile.part,
          tile.parts,
          tile.first_slot};
      const Mbarrier full = rings_.queries.full[query_position_.stage];
      full.arrive_expecting(args_.run * args_.pack * kSlabs * kRowBytes);
      load_box<kQuerySlabBytes>(rings_.queries.address(query_position_), args_.q_map,
                                {sequence.batch(), tile.first_head, rows}, full, Eviction::kFirst);
    }
    query_position_.advance(kQueryStages);
    ++tiles_;

    const int own = sequence.own_key(first_query), last_key = start + (blocks - 1) * kKeys;
    const int key_head = uint32_t(tile.first_head) / (args_.pack * args_.packs_of_key_head);
    const auto note_at = [&](int key) -> StepNote {
      return {0, own - params.left - key, own + params.right + 1 - key, min(kKeys, end - key)};
    };
    const auto has_edge = [&](const StepNote& note) {
      return note.first + queries.count > 1 || min(note.end, note.keys) < kKeys;
    };
#pragma unroll 1
    for (int key = start; key <= last_key; key += kKeys) {
      const int block = key / kKeys;
      const Coverage coverage = has_mask ? coverages[block] : Coverage::kShown;
      if (coverage == Coverage::kHidden) continue;
      // Each lane looks at one of the steps that follow.
      const int later = key + (1 + lane_index()) * kKeys;
      const bool is_plain = later < last_key && params.softcap == 0 && !has_edge(note_at(later)) &&
                            (!has_mask || coverages[later / kKeys] == Coverage::kShown);
      const int plain = __ffs(~__ballot_sync(~0u, is_plain) | 1u << StepNote::kMostPlain) - 1;
      StepNote note = note_at(key);
      note.flags_and_block = uint32_t(block) << StepNote::kBlockShift | plain << StepNote::kPlainShift |
                             (key == last_key) * StepNote::kEndsTile | has_edge(note) * StepNote::kHasEdge |
                             (coverage == Coverage::kMixed) * StepNote::kHasMask;
      const Block next = {
          kLayout == Layout::packed ? 0 : sequence.index, key_head, {sequence.keys.first + key, note.keys}};
      load_block(rings_.keys, key_position_, args_.k_map, next, [&] {
        header_.step_at(key_position_) = note;
        if constexpr (kHasValueLoader) header_.block_at(key_position_) = next;
      });
      if constexpr (kHasValueLoader) continue;
      // The consumers want a step's values after the next step's keys.
      load_values();
      waiting_ = next;
    }
  }

  // Where late queries see more keys, the run that is not full is the first and cheapest.
  __device__ __forceinline__ Span queries_of(const Tile& tile, bool counts_from_end) const {
    const int count = tile.sequence.queries.count;
    const int spare = counts_from_end ? parts_of(count, args_.run) * args_.run - count : 0;
    const int first = max(0, tile.run * args_.run - spare);
    return {first, min(count, (tile.run + 1) * args_.run - spare) - first};
  }

  static __device__ __forceinline__ int up_to_last_shown(const Coverage* coverages, int blocks) {
#pragma unroll 1
    for (; blocks > 0; blocks -= 32) {
      const int block = blocks - 1 - lane_index();
      const uint32_t shown = __ballot_sync(~0u, block >= 0 && coverages[block] != Coverage::kHidden);
      if (shown) return blocks + 1 - __ffs(shown);
    }
    return 0;
  }

  __device__ __forceinline__ void load_values() {
    if (waiting_.rows.count >= 0) load_block(rings_.values, value_position_, args_.v_map, waiting_, [] {});
  }

  template <class WriteNote>
  __device__ __forceinline__ void load_block(const Ring& ring, RingPosition& position, const BoxMap& map,
                                             const Block& block, WriteNote&& write_note) {
    const Mbarrier full = ring.full[position.stage];
    const uint32_t stage = ring.address(position);
    // Each lane copies a page's part, and looks it up while the stage is still in use.
    const int box_keys = kLayout == Layout::paged ? args_.box_keys : kKeys;
    int offset = lane_index() * box_keys;
    Box box = kLayout == Layout::paged ? in_page(block, offset) : block;
    ring.wait_until_empty(position);
    if (elect_one()) {
      write_note();
      full.arrive_expecting(kKeyBytes);
      if constexpr (kLayout != Layout::paged)
        load_box<kKeySlabBytes>(stage, map, box, full, Eviction::kNormal);
    }
    __syncwarp();
    if constexpr (kLayout == Layout::paged) {
#pragma unroll 1
      for (; offset < kKeys; box = in_page(block, offset += 32 * box_keys))
        load_box<kKeySlabBytes>(stage + offset * kRowBytes, map, box, full, Eviction::kNormal);
      __syncwarp();
    }
    position.advance(kStages);
  }

  __device__ __forceinline__ Box in_page(const Block& block, int offset) const {
    const int keys = min(args_.box_keys, block.rows.count - offset);
    if (keys <= 0) return {};
    const uint32_t key = block.rows.first + offset, page_size = args_.params.key_rows;
    return {page_of(args_.params, block.batch, key / page_size), block.head, {int(key % page_size), keys}};
  }

  const Arguments& args_;
  Header& header_;
  const Rings rings_;
  RingPosition query_position_, key_position_, value_position_;
  uint32_t tiles_ = 0;
  Block waiting_ = kNoBlock;  // whose values are still to be loaded
};

}  // namespace fv::attention::prefill
