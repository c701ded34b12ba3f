// The fast epilogue of the tiled GEMM: 16-bit output and residual, both moved by TMA.
//
// Each warp works alone, on chunks of 16 x 64. A chunk's residual arrives in one of the warp's slots, is
// replaced there by the result, and leaves again. In ping-pong the two warpgroups share the slots, which
// frees room for one more pipeline stage.
#pragma once

#include "native_fused/tiled_config.cuh"

namespace fv::tiled {

class TmaEpilogue {
  static constexpr int kChunksPerRow = ceil_div(kOutN, kSwizzledWidth);
  static constexpr int kChunks = kMmaBlocks * kChunksPerRow;

  template <int kIndex>
  struct Chunk {
    static constexpr int kBlock = kIndex / kChunksPerRow;
    static constexpr int kRow = kBlock * kMmaM;
    static constexpr int kCol = kIndex % kChunksPerRow * kSwizzledWidth;
    static constexpr bool kFull = kCol + kSwizzledWidth <= kOutN;
    static constexpr int kWidth = kFull ? kSwizzledWidth : kOutN - kCol;
    static constexpr int kSlot = kIndex % kSlots;

    static __device__ const CUtensorMap& map(const ChunkMaps& maps) { return kFull ? maps.full : maps.tail; }
  };

 public:
  static constexpr int kBarriers = kConsumerWarps * (kSlots + 1);

  static void describe(Arguments& args) {
    const auto maps = [&](const void* data, const Layout& layout) {
      const auto map = [&](int width) {
        return make_tensor_map(data, args.params.m, args.params.n, layout.row_stride, kWarpRows, width);
      };
      constexpr int kTail = kOutN % kSwizzledWidth;
      return ChunkMaps{map(kSwizzledWidth), kTail ? map(kTail) : CUtensorMap{}};
    };
    args.out_maps = maps(args.pointers.out, args.params.out);
    if (args.pointers.residual) args.residual_maps = maps(args.pointers.residual, args.params.residual);
  }

  __device__ TmaEpilogue(const Arguments& args, uint8_t* slots, Mbarrier barriers, int warp)
      : args_(args),
        slots_(shared_address(slots) + warp % kSlotOwners * kSlots * kSlotBytes),
        turns_(barriers),
        loaded_(barriers[kConsumerWarps + warp * kSlots]),
        warp_(warp),
        parities_(warp < 4 ? kTurnBit : 0) {}

  // Called shortly before the main loop ends.
  __device__ void prepare(Corner corner) const {
    if (!has_residual() || !elect_one()) return;
    if constexpr (!kPingPong) fill_slots(corner);
    static_for<kChunks, kPingPong ? 0 : kSlots>([&](auto index) {
      using C = Chunk<decltype(index)::value>;
      tma_prefetch(C::map(args_.residual_maps), corner.row + C::kRow, corner.col + C::kCol);
    });
  }

  __device__ void run(Accumulators& accumulators, Corner corner) {
    if constexpr (kPingPong) {
      turns_[warp_].wait((parities_ & kTurnBit) != 0);
      parities_ ^= kTurnBit;
      if (has_residual() && elect_one()) fill_slots(corner);
    }
    static_for<kChunks>([&](auto index) { run_chunk<decltype(index)::value>(accumulators, corner); });
    if (kPingPong && elect_one()) {
      wait_for_store_reads<0>();
      turns_[warp_ ^ 4].arrive();
    }
  }

  __device__ void finish() const {
    if (elect_one()) wait_for_store_reads<0>();
  }

 private:
  static constexpr uint32_t kTurnBit = 1u << kSlots;

  __device__ bool has_residual() const { return !kGated && args_.pointers.residual != nullptr; }

  template <int kIndex>
  __device__ void load_residual(Corner corner) const {
    using C = Chunk<kIndex>;
    loaded_[C::kSlot].arrive_expecting(kWarpRows * C::kWidth * 2);
    tma_load(slots_ + C::kSlot * kSlotBytes, C::map(args_.residual_maps), corner.row + C::kRow,
             corner.col + C::kCol, loaded_[C::kSlot], Eviction::kFirst);
  }

  __device__ void fill_slots(Corner corner) const {
    wait_for_store_reads<0>();
    static_for<(kSlots < kChunks ? kSlots : kChunks)>(
        [&](auto index) { load_residual<decltype(index)::value>(corner); });
  }

  // This lane's row address for an ldmatrix or stmatrix of the 16 x 16 square number `square`.
  template <class C>
  __device__ uint32_t square_address(int square) const {
    const int row = lane_index() % 16;
    const int piece = 2 * square + lane_index() / 16;
    return slots_ + C::kSlot * kSlotBytes + row * C::kWidth * 2 + (C::kFull ? piece ^ (row % 8) : piece) * 16;
  }

  template <class C>
  __device__ void apply_scale(float* values, Corner corner) const {
    const GemmParams& params = args_.params;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(corner.row + C::kRow + lane_index() / 4 + 8 * half, params.m - 1);
      const int col = corner.col + C::kCol + lane_index() % 4 * 2;
      const T* scale = args_.pointers.scale + params.scale.row_offset(row) + col;
#pragma unroll
      for (int j = 0; j < C::kWidth / 8; ++j) {
        const uint32_t bits = col + 8 * j < params.n ? *reinterpret_cast<const uint32_t*>(scale + 8 * j) : 0;
        const float2 pair = unpack_pair<T>(bits);
        values[4 * j + 2 * half] *= pair.x;
        values[4 * j + 2 * half + 1] *= pair.y;
      }
    }
  }

  template <class C>
  __device__ void add_residual(float* values) {
    loaded_[C::kSlot].wait((parities_ >> C::kSlot) & 1);
    parities_ ^= 1u << C::kSlot;
#pragma unroll
    for (int square = 0; square < C::kWidth / 16; ++square) {
      uint32_t bits[4];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3])
                   : "r"(square_address<C>(square))
                   : "memory");
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair<T>(bits[i]);
        values[8 * square + 2 * i] += pair.x;
        values[8 * square + 2 * i + 1] += pair.y;
      }
    }
  }

  template <int kIndex>
  __device__ void run_chunk(Accumulators& accumulators, Corner corner) {
    using C = Chunk<kIndex>;
    constexpr int kValues = C::kWidth / 2;
    float* values = accumulators[C::kBlock] + C::kCol / 2;
    activate_all<kValues>(args_.params.activation, values);
    if constexpr (kGated) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] *= values[i + kOutN / 2];
    } else if (args_.pointers.scale != nullptr) {
      apply_scale<C>(values, corner);
    }

    if (has_residual()) {
      // The previous chunk has left by now, so its slot can take a later residual.
      if constexpr (kIndex > 0 && kIndex - 1 + kSlots < kChunks) {
        if (elect_one()) {
          wait_for_store_reads<0>();
          load_residual<kIndex - 1 + kSlots>(corner);
        }
      }
      add_residual<C>(values);
    } else if (elect_one()) {
      wait_for_store_reads<kIndex == 0 ? 0 : kSlots - 1>();
    }
    __syncwarp();

#pragma unroll
    for (int square = 0; square < C::kWidth / 16; ++square) {
      const float* v = values + 8 * square;
      asm volatile(
          "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(square_address<C>(square)),
          "r"(pack_pair<T>(v[0], v[1])), "r"(pack_pair<T>(v[2], v[3])), "r"(pack_pair<T>(v[4], v[5])),
          "r"(pack_pair<T>(v[6], v[7]))
          : "memory");
    }
    publish_to_tma();
    __syncwarp();
    if (elect_one()) {
      tma_store(C::map(args_.out_maps), corner.row + C::kRow, corner.col + C::kCol,
                slots_ + C::kSlot * kSlotBytes);
    }
  }

  const Arguments& args_;
  const uint32_t slots_;
  const Mbarrier turns_;   // one per warp: the other warpgroup is done with the slots
  const Mbarrier loaded_;  // one per slot: its residual has arrived
  const int warp_;
  uint32_t parities_;  // a bit for each slot, and kTurnBit
};

}  // namespace fv::tiled
