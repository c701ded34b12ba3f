// The fast epilogue of the tiled GEMM: 16-bit output and residual, both moved by TMA.
//
// Each warp works alone, on chunks of 16 x 64. A chunk's residual arrives in one of the warp's slots, is
// replaced there by the result, and leaves again. In ping-pong the two warpgroups share the slots, which
// frees room for one more pipeline stage. Nothing hides a block's last epilogue, so that one borrows the idle
// stages and has a slot for every chunk.
//
// The loop over chunks is not unrolled, because that would overflow the instruction cache. Instead each chunk
// moves into the registers of the first.
#pragma once

#include "native_fused/tiled_config.cuh"

namespace fv::tiled {

#if FV_TRACE == 2
#define FLAGS args_.serpentine
#define CSTAMP(i) if (threadIdx.x % 128 == 0 && (kPingPong || warp_ == 0)) { extern __shared__ uint8_t sh_[]; ((volatile uint64_t*)(sh_ + kBarriersOffset + 768))[index * 5 + i] = clock64(); }
#else
#define FLAGS 0
#define CSTAMP(i)
#endif
class TmaEpilogue {
  static constexpr int kChunksPerRow = ceil_div(kOutN, kSwizzledWidth);
  static constexpr int kChunks = kMmaBlocks * kChunksPerRow;
  static constexpr int kTail = kOutN % kSwizzledWidth;
  static constexpr int kSquares = std::min(kOutN, kSwizzledWidth) / 16;
  static constexpr int kValues = 8 * kSquares;
  static constexpr int kOwnChunks = std::min(kSlots, kChunks);

  struct Chunk {
    int row, col, width;
    uint32_t slot;

    __device__ bool is_full() const { return width == kSwizzledWidth; }
    __device__ const CUtensorMap& map(const ChunkMaps& maps) const { return is_full() ? maps.full : maps.tail; }

    // This lane's row address for an ldmatrix or stmatrix of a 16 x 16 square.
    __device__ uint32_t square_address(int square) const {
      const int row = lane_index() % 16;
      const int piece = 2 * square + lane_index() / 16;
      return slot + row * width * 2 + (is_full() ? piece ^ (row % 8) : piece) * 16;
    }
  };

 public:
  static constexpr int kBarriersPerWarp = kChunks + 1;

  static void describe(Arguments& args) {
    const auto maps = [&](const void* data, const Layout& layout) {
      const auto map = [&](int width) {
        return make_tensor_map(data, args.params.m, args.params.n, layout.row_stride, kWarpRows, width);
      };
      return ChunkMaps{map(kSwizzledWidth), kTail ? map(kTail) : CUtensorMap{}};
    };
    args.out_maps = maps(args.pointers.out, args.params.out);
    if (args.pointers.residual) args.residual_maps = maps(args.pointers.residual, args.params.residual);
  }

  __device__ TmaEpilogue(const Arguments& args, uint8_t* shared, Mbarrier barriers, int warp)
      : args_(args), shared_(shared_address(shared)), barriers_(barriers), warp_(warp) {}

  // Called shortly before the main loop ends.
  __device__ void prepare(Corner corner) const {
    if (!elect_one()) return;
    prefetch_tensor_map(args_.out_maps.full);
    if (kTail) prefetch_tensor_map(args_.out_maps.tail);
    if (!has_residual()) return;
    if constexpr (!kPingPong) fill_slots(corner);
#pragma unroll 1
    for (int index = kPingPong ? 0 : kOwnChunks; index < kChunks; ++index) {
      const Chunk chunk = chunk_at(corner, index, false);
      tma_prefetch(chunk.map(args_.residual_maps), chunk.row, chunk.col);
    }
  }

  __device__ void run(Accumulators& accumulators, Corner corner, bool is_last) {
    if constexpr (kPingPong) {
      turn(warp_).wait(parity_ ^ (warp_ < 4));
      if (has_residual() && elect_one()) fill_slots(corner);
    }
    const bool borrows = is_last && kChunks > kSlots;
    if (borrows) {
      sync_threads(kLastTileBarrier, kWarpsPerTile * 32);  // no warp still reads the stages
      if (has_residual() && elect_one()) load_residuals(corner, kSlots, kChunks, true);
    }
#pragma unroll 1
    for (int index = 0; index < kChunks; ++index) {
      move_to_front(accumulators, index);
      run_chunk(accumulators[0], corner, index, borrows);
    }
    parity_ ^= 1;
    if (kPingPong && elect_one()) {
      wait_for_store_reads<0>();
      turn(warp_ ^ 4).arrive();
    }
  }

  __device__ void finish() const {
    if (elect_one()) wait_for_store_reads<0>();
  }

 private:
  __device__ bool has_residual() const { return !kGated && args_.pointers.residual != nullptr; }
  // The other warpgroup is done with the slots.
  __device__ Mbarrier turn(int warp) const { return barriers_[warp * kBarriersPerWarp + kChunks]; }
  // A chunk's residual has arrived.
  __device__ Mbarrier loaded(int index) const { return barriers_[warp_ * kBarriersPerWarp + index]; }

  __device__ Chunk chunk_at(Corner corner, uint32_t index, bool borrows) const {
    static_assert(kSlotOwners * kChunks * kSlotBytes <= kSlotsOffset || kGeneralEpilogue);
    const int col = index % kChunksPerRow * kSwizzledWidth;
    const uint32_t owner = warp_ % static_cast<uint32_t>(kSlotOwners);
    const uint32_t slot = borrows && index >= kSlots ? (owner * kChunks + index) * kSlotBytes
                                                     : kSlotsOffset + (owner * kSlots + index % kSlots) * kSlotBytes;
    return {corner.row + static_cast<int>(index / kChunksPerRow) * kMmaM, corner.col + col,
            kTail && col + kTail == kOutN ? kTail : kSwizzledWidth, shared_ + slot};
  }

  static __device__ void move_to_front(Accumulators& accumulators, int index) {
    static_for<kChunks, 1>([&](auto candidate) {
      constexpr int kFirst = candidate % kChunksPerRow * kValues;
      constexpr int kCount = std::min(kValues, kOutN / 2 - kFirst);
      if (index != candidate) return;
      const float* source = accumulators[candidate / kChunksPerRow] + kFirst;
#pragma unroll
      for (int half = 0; half < kAccumulators; half += kOutN / 2) {
#pragma unroll
        for (int i = half; i < half + kCount; ++i) {
          // Volatile, so that this stays a branch and does not become a chain of selections.
          asm volatile("mov.f32 %0, %1;" : "=f"(accumulators[0][i]) : "f"(source[i]));
        }
      }
    });
  }

  __device__ void load_residuals(Corner corner, int first, int end, bool borrows) const {
#pragma unroll 1
    for (int index = first; index < end; ++index) {
      const Chunk chunk = chunk_at(corner, index, borrows);
      loaded(index).arrive_expecting(kWarpRows * chunk.width * 2);
      tma_load(chunk.slot, chunk.map(args_.residual_maps), chunk.row, chunk.col, loaded(index), Eviction::kFirst);
    }
  }

  __device__ void fill_slots(Corner corner) const {
    wait_for_store_reads<0>();
    load_residuals(corner, 0, kOwnChunks, false);
  }

  __device__ void apply_scale(float* values, const Chunk& chunk) const {
    const GemmParams& params = args_.params;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(chunk.row + lane_index() / 4 + 8 * half, params.m - 1);
      const int col = chunk.col + lane_index() % 4 * 2;
      const T* scale = args_.pointers.scale + params.scale.row_offset(row) + col;
#pragma unroll
      for (int j = 0; j < kValues / 4; ++j) {
        const uint32_t bits = col + 8 * j < params.n ? *reinterpret_cast<const uint32_t*>(scale + 8 * j) : 0;
        const float2 pair = unpack_pair<T>(bits);
        values[4 * j + 2 * half] *= pair.x;
        values[4 * j + 2 * half + 1] *= pair.y;
      }
    }
  }

  static __device__ void add_residual(float* values, const Chunk& chunk) {
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      if (16 * square >= chunk.width) break;
      uint32_t bits[4];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3])
                   : "r"(chunk.square_address(square))
                   : "memory");
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair<T>(bits[i]);
        values[8 * square + 2 * i] += pair.x;
        values[8 * square + 2 * i + 1] += pair.y;
      }
    }
  }

  __device__ void store(const float* values, const Chunk& chunk, int index) const {
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      if (16 * square >= chunk.width) break;
      const float* v = values + 8 * square;
      asm volatile(
          "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(chunk.square_address(square)),
          "r"(pack_pair<T>(v[0], v[1])), "r"(pack_pair<T>(v[2], v[3])), "r"(pack_pair<T>(v[4], v[5])),
          "r"(pack_pair<T>(v[6], v[7]))
          : "memory");
    }
    CSTAMP(2);
    if (!(FLAGS & 1)) publish_to_tma();
    CSTAMP(3);
    __syncwarp();
    if (!(FLAGS & 2) && elect_one()) tma_store(chunk.map(args_.out_maps), chunk.row, chunk.col, chunk.slot, args_.out_eviction);
  }

  __device__ void run_chunk(float* values, Corner corner, int index, bool borrows) const {
    const Chunk chunk = chunk_at(corner, index, borrows);
    activate_all<kValues>(args_.params.activation, values);
    if constexpr (kGated) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] *= values[i + kOutN / 2];
    } else if (args_.pointers.scale != nullptr) {
      apply_scale(values, chunk);
    }

    CSTAMP(0);
    if (has_residual()) {
      // The previous chunk has left by now, so its slot can take a later residual.
      const int later = index - 1 + kSlots;
      if (!borrows && index > 0 && later < kChunks && elect_one()) {
        wait_for_store_reads<0>();
        load_residuals(corner, later, later + 1, false);
      }
      loaded(index).wait(parity_);
      add_residual(values, chunk);
    } else if (index == 0) {
      if (elect_one()) wait_for_store_reads<0>();
    } else if (!borrows && elect_one()) {
      wait_for_store_reads<kSlots - 1>();
    }
    __syncwarp();
    CSTAMP(1);
    store(values, chunk, index);
    CSTAMP(4);
  }

  const Arguments& args_;
  const uint32_t shared_;
  const Mbarrier barriers_;
  const int warp_;
  uint32_t parity_ = 0;  // of the tiles that this warp has finished
};

}  // namespace fv::tiled
