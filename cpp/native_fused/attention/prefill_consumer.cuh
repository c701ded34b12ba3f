// A consumer: one warpgroup with 64 of each tile's rows.
//
// It starts two products at once: this step's logits, and the step before's weights times its values. The
// softmax then runs under the second. That holds from one tile to the next as well, so the tensor cores do
// not drain between tiles. The warpgroups take turns to start, which puts one's softmax under another's
// products.
#pragma once

#include "native_fused/attention/prefill_parts.cuh"

namespace fv::attention::prefill {

class Consumer {
 public:
  __device__ Consumer(const Arguments& args, Header& header, int warp)
      : args_(args), header_(header), rings_(Rings::after(header)), warp_(warp), group_(warp / 4) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t index = warp * 16 + row * 8 + lane_index() / 4;
      places_ |= (index / args.run << 8 | index % args.run) << 16 * row;
    }
  }

  __device__ __forceinline__ void run() {
    if (!await_step(true)) return;
    if (group_ == kGroups - 1) pass_turn();
    Sums sums = {};
    Weights weights;
    {
      Logits logits;
      await_turn();
      start_logits(logits);
      pass_turn();
      mma_wait<0>();
      to_weights(logits, [](int, float) {});
      narrow(logits, weights);
    }
    float
        factors[2];  // for the sums so far: to the new largest logit, or if their tile is over, to its result
    while (true) {
#pragma unroll 1
      for (int left = step_ >> StepNote::kPlainShift & StepNote::kMostPlain; left > 0; --left)
        take_plain_step(sums, weights);
      const bool starts_tile = step_ & StepNote::kEndsTile;
      if (starts_tile) end_softmax(factors);
      if (!await_step(starts_tile)) break;
      Logits logits;
      await_turn();
      start_logits(logits);
      start_sums(sums, weights);
      pass_turn();
      mma_wait<1>();
      to_weights(logits, [&](int row, float factor) { factors[row] = starts_tile ? factors[row] : factor; });
      // The wait is inside the branches, or else the assembler would move it up before the softmax.
      if (starts_tile) {
        finish_sums(sums);
        narrow(logits, weights);
        write(sums, factors, tiles_ - 2);
#pragma unroll
        for (float& sum : sums) sum = 0;
      } else {
        finish_sums(sums);
        narrow(logits, weights);
        rescale(sums, factors);
      }
    }
    start_sums(sums, weights);
    finish_sums(sums);
    write(sums, factors, tiles_ - 1);
    if (group_ == 0) await_turn();  // takes up the last one's signal
  }

 private:
  using Weights = uint32_t[kKeys / 16][4];

  // What is worked out from this is not hoisted out of the loop, where it would hold registers.
  __device__ __forceinline__ RowPlace place_of(int row) const {
    uint32_t bytes;
    asm volatile("mov.b32 %0, %1;" : "=r"(bytes) : "r"(places_));
    return {int(bytes >> (16 * row + 8) & 0xff), int(bytes >> 16 * row & 0xff)};
  }

  __device__ __forceinline__ void await_turn() const {
    if constexpr (kTakesTurns) sync_threads(1 + group_, 256);
  }

  __device__ __forceinline__ void pass_turn() const {
    if constexpr (kTakesTurns) signal_threads(group_ == kGroups - 1 ? 1 : 2 + group_, 256);
  }

  static __device__ __forceinline__ void release(const Ring& ring, RingPosition& position) {
    __syncwarp();
    if (elect_one()) ring.empty[position.stage].arrive();
    position.advance(ring.stages);
  }

  __device__ __forceinline__ const TileNote& tile_note(uint32_t tile) const {
    return header_.tiles[tile % kTileNotes];
  }

  // False when there is none. The mask's bits are asked for now, to be there when the logits are.
  __device__ __forceinline__ bool await_step(bool starts_tile) {
    rings_.keys.wait_until_full(key_position_);
    // The shuffle tells the compiler that a warp's lanes branch alike.
    step_ = __shfl_sync(~0u, header_.step_at(key_position_).flags_and_block, 0);
    if (step_ & StepNote::kNoMore) return false;
    if (starts_tile) {
      rings_.queries.wait_until_full(query_position_);
      ++tiles_;
    }
    if (kLayout == Layout::dense && step_ & StepNote::kHasMask) {
      const TileNote& tile = tile_note(tiles_ - 1);
      const MaskSummary& mask = args_.mask;
      const Bits* bits = mask.bits + tile.bits + int64_t{step_ >> StepNote::kBlockShift} * mask.rows * 4;
#pragma unroll
      for (int row = 0; row < 2; ++row)
        masks_[row] = bits[min(tile.first_query + place_of(row).query, mask.rows - 1) * 4 + lane_index() % 4];
    }
    return true;
  }

  // The general step's branches leave the tensor cores idle for a seventh of it.
  __device__ __forceinline__ void take_plain_step(Sums& sums, Weights& weights) {
    Logits logits;
    float factors[2];
    rings_.keys.wait_until_full(key_position_);
    await_turn();
    start_logits(logits);
    start_sums(sums, weights);
    pass_turn();
    mma_wait<1>();
    pin_accumulators(logits);
    release(rings_.keys, key_position_);
    weigh(logits, rows_, args_.to_exponent, [&](int row, float factor) { factors[row] = factor; });
    pin_accumulators(logits);
    finish_sums(sums);
    narrow(logits, weights);
    rescale(sums, factors);
  }

  static __device__ __forceinline__ void rescale(Sums& sums, const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) sums[i] *= factors[i / 2 % 2];
  }

  __device__ __forceinline__ void end_softmax(float (&factors)[2]) {
    const TileNote& tile = tile_note(tiles_ - 1);
    if (tile.parts > 1) store_row_sums(args_, tile, warp_, rows_);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      factors[row] = final_factor(args_, tile, rows_[row], place_of(row));
      rows_[row] = no_keys();
    }
  }

  __device__ __forceinline__ void start_logits(Logits& logits) const {
    uint32_t own_queries = rings_.queries.address(query_position_) + group_ * kSquareBytes;
    asm volatile("" : "+r"(own_queries));  // or else each slice's address would keep a register
    const auto queries = MmaOperand<false>::at(own_queries, 0);
    const auto keys = MmaOperand<false>::at(rings_.keys.address(key_position_), 0);
    mma_begin();
    mma_afresh<T>(logits, queries, keys);
#pragma unroll
    for (int slice = 1; slice < kWidth / 16; ++slice) {
      const int slab = slice / 4, within = slice % 4 * kMmaBytes;
      mma<T>(logits, queries.moved(slab * kQuerySlabBytes + within),
             keys.moved(slab * kKeySlabBytes + within));
    }
    mma_commit();
  }

  template <class TakeFactor>
  __device__ __forceinline__ void to_weights(Logits& logits, TakeFactor&& take_factor) {
    pin_accumulators(logits);
    const StepNote& note = header_.step_at(key_position_);
    release(rings_.keys, key_position_);
    if (step_ & StepNote::kEndsTile) release(rings_.queries, query_position_);
    if (args_.params.softcap != 0) cap(logits, args_);
    if (step_ & (StepNote::kHasEdge | StepNote::kHasMask)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int query = place_of(row).query;
        Bits shown = bits_before(min(note.end + query, note.keys)) & ~bits_before(note.first + query);
        if (kLayout == Layout::dense && step_ & StepNote::kHasMask) shown &= masks_[row];
        hide(logits, row, shown);
      }
    }
    weigh(logits, rows_, args_.to_exponent, take_factor);
    pin_accumulators(logits);
  }

  static __device__ __forceinline__ void narrow(Logits& logits, Weights& weights) {
    pin_accumulators(logits);
#pragma unroll
    for (int i = 0; i < kAccumulators / 2; ++i)
      weights[i / 4][i % 4] = pack_pair<T>(logits[2 * i], logits[2 * i + 1]);
  }

  __device__ __forceinline__ void start_sums(Sums& sums, Weights& weights) const {
    const auto values = slabs_at<kKeySlabBytes>(rings_.values.address(value_position_));
    rings_.values.wait_until_full(value_position_);
    pin_accumulators<kWidth / 2>(sums);
#pragma unroll
    for (int i = 0; i < kAccumulators / 2; ++i) asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
    mma_begin();
#pragma unroll
    for (int slice = 0; slice < kKeys / 16; ++slice)
      mma_of_registers<T>(sums, weights[slice], values.moved(slice * 16 * kRowBytes));
    mma_commit();
  }

  __device__ __forceinline__ void finish_sums(Sums& sums) {
    mma_wait<0>();
    pin_accumulators<kWidth / 2>(sums);
    release(rings_.values, value_position_);
  }

  __device__ __forceinline__ void write(Sums& sums, float (&factors)[2], uint32_t index) const {
    const TileNote& tile = tile_note(index);
    if (__any_sync(~0u, tile.parts > 1)) {
      if (!store_sums(args_, tile, warp_, sums)) return;
      RowSum rows[2];
      merge_parts(args_, tile, warp_, sums, rows);
#pragma unroll
      for (int row = 0; row < 2; ++row) factors[row] = final_factor(args_, tile, rows[row], place_of(row));
    }
    write_result(args_, tile, sums, factors, {place_of(0), place_of(1)});
  }

  const Arguments& args_;
  Header& header_;
  const Rings rings_;
  const int warp_, group_;
  uint32_t places_ = 0;  // both rows', to save registers
  RingPosition query_position_, key_position_, value_position_;
  uint32_t tiles_ = 0;  // how many have begun
  uint32_t step_;       // its flags and block
  RowSum rows_[2] = {no_keys(), no_keys()};
  Bits masks_[2];
};

}  // namespace fv::attention::prefill
