// Takes a finished tile's sums through the epilogue and out to global memory.
//
// Each warp works alone, in rounds of as many chunks as it has slots. A chunk's residual arrives in a slot,
// is replaced there by the result, and leaves again. In ping-pong the teams share the slots, which
// frees room for one more stage. Nothing hides a block's last epilogue, so that one borrows the idle stages,
// and has a slot for every chunk.
#pragma once

#include "native_fused/gemm/tiled_readers.cuh"

namespace fv::tiled {

class Output {
  using Matrices = GemmEpilogue::Rest<MatrixReader>;
  // Without ping-pong, the first round's residual is in the warp's own slots before the main loop ends.
  static constexpr int kFirstBorrowed = kPingPong ? 0 : kSlots;
  static constexpr int kFirstRound = lesser(kSlots, kChunks);
  // A larger output would not stay in L2 for the next kernel, and only push out the operands.
  static constexpr int64_t kCachedBytes = 28 << 20;

  static_assert(kWarpsPerTile * kChunks * kSlotBytes <= kSlotsOffset);

 public:
  using Columns = GemmEpilogue::Start<VectorReader>;
  static constexpr int kBarriersPerWarp = kChunks + 1;

  static void plan(const GemmParams& gemm, OutputPlan& plan) {
    plan.out_eviction =
        int64_t{gemm.m} * gemm.n * kOutBytes > kCachedBytes ? Eviction::kFirst : Eviction::kNormal;
    // TMA stores whole pieces of 16 bytes, even at the end of a row.
    plan.stores_by_tma = ChunkMaps::can_describe(gemm, gemm.out) && gemm.n % Chunk::kPerPiece == 0;
    if (plan.stores_by_tma) plan.out_maps.describe(gemm, gemm.out);

    plan.vectors_in_pairs = plan.matrices_in_pairs = true;
    Columns().for_readers(gemm, [&](auto& reader) { plan.vectors_in_pairs &= reader.has_fast_way(gemm); });
    bool is_all_fast = plan.stores_by_tma;
    Matrices().for_readers(gemm, [&](auto& reader) {
      is_all_fast &= reader.has_fast_way(gemm);
      if (!reader.kIsStaged) plan.matrices_in_pairs &= reader.has_fast_way(gemm);
    });
    if (!is_all_fast && !kThreadsCanMove) fail("%s", "this tile needs aligned operands");
    // TMA fills the slots early, so no other operand may pass through them.
    Matrices().for_readers(gemm, [&](auto& reader) {
      if (!reader.kIsStaged || !is_all_fast) return;
      plan.stages_by_tma = true;
      plan.staged_maps.describe(gemm, reader.operand(gemm));
    });
  }

  static __device__ void prefetch_columns(const GemmParams& gemm, int tile_col) {
    Columns().for_readers(gemm, [&](auto& reader) { reader.prefetch(gemm, tile_col); });
  }

  // Only x's FP8 scale needs the row.
  __device__ __forceinline__ Columns load_columns(int tile_col, int warp_row) const {
    Columns columns;
    columns.for_readers(gemm_, [&](auto& reader) { reader.load(gemm_, plan_, tile_col, warp_row); });
    return columns;
  }

  __device__ Output(const GemmParams& gemm, const OutputPlan& plan, uint32_t shared, Mbarrier barriers,
                    int warp)
      : gemm_(gemm), plan_(plan), shared_(shared), barriers_(barriers), warp_(warp) {}

  // Called shortly before the main loop ends.
  __device__ __forceinline__ void prepare(Corner corner) const {
    if (kThreadsCanMove && !stages_by_tma()) {
      Matrices().for_readers(gemm_, [&](auto& reader) {
        if (reader.kIsStaged) reader.prefetch(gemm_, corner);
      });
    }
    if (!stores_by_tma() || !elect_one()) return;
    prefetch_tensor_map(plan_.out_maps.full);
    if (kTailWidth) prefetch_tensor_map(plan_.out_maps.tail);
    if (!stages_by_tma()) return;
    if constexpr (!kPingPong) stage_in_own_slots<0, kFirstRound>(corner);
#pragma unroll 1
    for (int index = kPingPong ? 0 : kFirstRound; index < kMmaBlocks * kChunksPerRow; ++index) {
      const Chunk chunk = chunk_at(corner, index, false);
      tma_prefetch(chunk.map(plan_.staged_maps), chunk.row, chunk.col);
    }
  }

  // Called between the blocks of rows of a tile that is written in parts.
  __device__ __forceinline__ void move_down(Corner corner) const {
    static_assert(kOutBlocks == kMmaBlocks || (!kPingPong && kChunks <= kSlots));
    if (stages_by_tma() && elect_one()) stage_in_own_slots<0, kFirstRound>(corner);
  }

  __device__ __forceinline__ void write(const Accumulators& accumulators, Columns& columns, Corner corner,
                                        bool is_last) {
    float values[kValues];
    apply_epilogue<true>(accumulators, values, columns, corner, is_last);
    pass_on_slots(is_last);
  }

  __device__ void finish() const {
    if (elect_one()) wait_for_store_reads();
  }

 protected:
  static constexpr int kValues = kOutBlocks * kOutN / 2;

  // Leaves the results in `values`. Unless it stores them too, the residual must be one that TMA loads.
  template <bool kStores>
  __device__ __forceinline__ void apply_epilogue(const Accumulators& accumulators, float (&values)[kValues],
                                                 Columns& columns, Corner corner, bool is_last) const {
    float ups[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values[i] = accumulators[i / (kOutN / 2)][i % (kOutN / 2)];
      ups[i] = accumulators[i / (kOutN / 2)][i % (kOutN / 2) + kAccumulators - kOutN / 2];
    }

    if (borrows_stages(is_last)) {
      sync_threads(kLastTileBarrier, kWarpsPerTile * 32);  // no warp still reads the stages
      if (stages_by_tma() && elect_one()) stage<kFirstBorrowed, kChunks>(corner, true);
    } else if (kPingPong && stages_by_tma()) {
      wait_for_turn();
      if (elect_one()) stage<0, kFirstRound>(corner, false);
    }

    columns.apply(gemm_, Sums<kValues>{values, ups}, nullptr);
    for_rounds(corner, is_last, [&](const auto& round) { round.template run<kStores>(values, ups); });
  }

  // For values that changed after apply_epilogue<false>(). TMA must be able to store the result.
  __device__ __forceinline__ void store(const float (&values)[kValues], Corner corner, bool is_last) const {
    for_rounds(corner, is_last, [&](const auto& round) { round.store(values); });
  }

  __device__ __forceinline__ void pass_on_slots(bool is_last) {
    parity_ ^= 1;
    if (kPingPong && !is_last && elect_one()) {
      wait_for_store_reads();
      turn((warp_ + kWarpsPerTile) % kConsumerWarps).arrive();
    }
  }

  const GemmParams& gemm_;

 private:
  // The chunks that go through each step together. A lone warp cannot hide the latency of a branch or a
  // fence, so those should be few.
  template <int kFirst, int kEnd>
  struct Round {
    const Output& output;
    const GemmParams& gemm;
    const OutputPlan& plan;
    Corner corner;
    bool borrows;

    // A thread's sums are numbered through the tile, chunk by chunk.
    static constexpr __device__ int first_sum(int chunk) {
      return (chunk / kChunksPerRow * kOutN + chunk % kChunksPerRow * kChunkWidth) / 2;
    }

    // Calls body(chunk, its first sum within the round, its width as a constant).
    template <class Body>
    __device__ __forceinline__ void for_chunks(Body&& body) const {
      static_for<kEnd, kFirst>([&](auto index) {
        constexpr int kWidth = lesser(kChunkWidth, kOutN - index % kChunksPerRow * kChunkWidth);
        body(output.chunk_at(corner, index, borrows), first_sum(index) - first_sum(kFirst),
             std::integral_constant<int, kWidth>{});
      });
    }

    // For steps that touch no sums, and so need not be unrolled.
    template <class Body>
    __device__ __forceinline__ void loop_over_chunks(Body&& body) const {
#pragma unroll 1
      for (int index = kFirst; index < kEnd; ++index) body(output.chunk_at(corner, index, borrows));
    }

    __device__ __forceinline__ void wait_for_staged() const {
#pragma unroll
      for (int index = kFirst; index < kEnd; ++index) output.loaded(index).wait(output.parity_);
    }

    // Until nothing reads what the slots held before.
    __device__ __forceinline__ void wait_for_slots() const {
      if (!output.stages_by_tma() && !(borrows && kFirst >= kFirstBorrowed)) {
        if (kPingPong && kFirst == 0) {
          output.wait_for_turn();
        } else if (elect_one()) {
          wait_for_store_reads();
        }
      }
      __syncwarp();
    }

    __device__ __forceinline__ void fill_slots(const float* values) const {
      for_chunks([&](const Chunk& chunk, int first, auto width) {
        chunk.write_slot<width>(values + first_sum(kFirst) + first);
      });
    }

    __device__ __forceinline__ void start_stores(Eviction eviction) const {
      for_chunks([&](const Chunk& chunk, int, auto) {
        tma_store(chunk.map(plan.out_maps), chunk.row, chunk.col, chunk.slot, eviction);
      });
      commit_stores();
    }

    template <bool kStores>
    __device__ __forceinline__ void run(float* values, float* ups) const {
      constexpr int kStart = first_sum(kFirst);
      Matrices().apply(gemm, Sums<first_sum(kEnd) - kStart>{values + kStart, ups + kStart}, *this);
      if constexpr (kStores) {
        wait_for_slots();
        fill_slots(values);
      }
      publish_to_tma();
      __syncwarp();
      if (!output.stores_by_tma()) {
        loop_over_chunks([&](const Chunk& chunk) { chunk.store_by_threads(gemm); });
        __syncwarp();
      } else if (elect_one()) {
        if constexpr (kStores) start_stores(plan.out_eviction);
        if (kEnd < kChunks && output.stages_by_tma() && !borrows) {
          output.stage_in_own_slots<kEnd, lesser(kEnd + kSlots, kChunks)>(corner);
        }
      }
    }

    __device__ __forceinline__ void store(const float* values) const {
      if ((kFirst == 0 || !borrows) && elect_one()) wait_for_store_reads();
      __syncwarp();
      fill_slots(values);
      publish_to_tma();
      __syncwarp();
      if (elect_one()) start_stores(Eviction::kNormal);
    }
  };

  static __device__ bool borrows_stages(bool is_last) { return is_last && kChunks > kFirstBorrowed; }

  template <class Body>
  __device__ __forceinline__ void for_rounds(Corner corner, bool is_last, Body&& body) const {
    static_for<ceil_div(kChunks, kSlots)>([&](auto number) {
      constexpr int kFirst = number * kSlots, kEnd = lesser(kFirst + kSlots, kChunks);
      body(Round<kFirst, kEnd>{*this, gemm_, plan_, corner, borrows_stages(is_last)});
    });
  }

  __device__ bool stores_by_tma() const { return !kThreadsCanMove || plan_.stores_by_tma; }
  __device__ bool stages_by_tma() const { return !kGated && plan_.stages_by_tma; }

  // The team before is done with the slots.
  __device__ Mbarrier turn(int warp) const { return barriers_[warp * kBarriersPerWarp + kChunks]; }
  __device__ void wait_for_turn() const { turn(warp_).wait(parity_ ^ (warp_ < kWarpsPerTile)); }
  // TMA has filled a chunk's slot.
  __device__ Mbarrier loaded(int index) const { return barriers_[warp_ * kBarriersPerWarp + index]; }

  __device__ __forceinline__ Chunk chunk_at(Corner corner, uint32_t index, bool borrows) const {
    const int col = index % kChunksPerRow * kChunkWidth;
    const uint32_t owner = warp_ % static_cast<uint32_t>(kWarpsPerTile);
    const uint32_t slot = borrows && static_cast<int>(index) >= kFirstBorrowed
                              ? (owner * kChunks + index) * kSlotBytes
                              : kSlotsOffset + (owner * kSlots + index % kSlots) * kSlotBytes;
    return {corner.row + static_cast<int>(index / kChunksPerRow) * kMmaM, corner.col + col,
            kTailWidth && col + kTailWidth == kOutN ? kTailWidth : kChunkWidth, shared_ + slot};
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void stage(Corner corner, bool borrows) const {
#pragma unroll
    for (int index = kFirst; index < kEnd; ++index) {
      const Chunk chunk = chunk_at(corner, index, borrows);
      loaded(index).arrive_expecting(kWarpRows * chunk.width * kOutBytes);
      tma_load(chunk.slot, chunk.map(plan_.staged_maps), chunk.row, chunk.col, loaded(index),
               Eviction::kFirst);
    }
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void stage_in_own_slots(Corner corner) const {
    wait_for_store_reads();
    stage<kFirst, kEnd>(corner, false);
  }

  const OutputPlan& plan_;
  const uint32_t shared_;
  const Mbarrier barriers_;
  const int warp_;
  uint32_t parity_ = 0;  // of the tiles that this warp has finished
};

}  // namespace fv::tiled
