// A grouped product's main loop on 4-bit weights. A step is 128 of K: 64 bytes of a weight's row, and two
// boxes of x. The consumers read the scales themselves, which the loader has asked into L2.
#pragma once

#include "native_fused/formats/group_scales.cuh"
#include "native_fused/moe/product_config.cuh"
#include "native_fused/pipeline/widening_loop.cuh"

namespace fv::moe {

// Both ends must lie on 16 bytes.
__device__ __forceinline__ void prefetch_range_to_l2(const void* start, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
}

template <class Kind>
class Widening {
  using Decoder = DecoderOf<Kind::kGated>;
  using Scale = typename Decoder::Scale;
  static constexpr int kStepChunks = 2 * kStepBoxes;
  static constexpr uint32_t kMostPrefetchedBytes = 32 * 1024;  // for 64 rows; L2 would not keep more
  using Groups = GroupScales<Decoder, 2 * Kind::kBlocks, kStepChunks>;

 public:
  static __device__ __forceinline__ void prefetch_scales(const ProductArguments& args, const Tile& tile) {
    const GroupParts& parts = args.parts;
#pragma unroll 1
    for (int i = 0; i < kWarpgroups * Kind::kBlocks; ++i) {
      const int row = Kind::weight_row(tile.column, i * kMmaM, args.gemm.n);
      const int first = row * parts.groups, count = min(kMmaM, rows_of_weight(args) - row) * parts.groups;
      if (count <= 0 || count * sizeof(Scale) > kMostPrefetchedBytes) continue;
      prefetch_range_to_l2(parts.scales_of<Scale>(tile.expert) + first, count * sizeof(Scale));
      if (Decoder::kHasZeros) prefetch_range_to_l2(parts.zeros_of(tile.expert) + first, count);
    }
  }

  // As start_products does, it releases every stage but the last, and returns that one.
  template <class Release>
  static __device__ __forceinline__ int add_products(float (&sums)[Kind::kBlocks][kAccumulators],
                                                     const ProductArguments& args, const Tile& tile,
                                                     const Ring& ring, RingPosition& position, int steps,
                                                     int warpgroup, Release&& release) {
    const GroupParts& parts = args.parts;
    const int first_row = warpgroup * Kind::kBlocks * kMmaM + threadIdx.x / 32 % 4 * 16;
    uint32_t starts[Kind::kBlocks];
#pragma unroll
    for (int block = 0; block < Kind::kBlocks; ++block) {
      const int row = Kind::weight_row(tile.column, first_row + block * kMmaM, args.gemm.n);
      starts[block] = (min(row, rows_of_weight(args) - 16) + lane_index() / 4) * parts.groups;
    }
    const Scale* scales = parts.scales_of<Scale>(tile.expert);
    const uint8_t* zeros = parts.zeros_of(tile.expert);
    // Or the compiler would work them out again in every step.
    asm("" : "+l"(scales));
    asm("" : "+l"(zeros));
    __builtin_assume(__isGlobal(scales));
    if constexpr (Decoder::kHasZeros) __builtin_assume(__isGlobal(zeros));
    const auto locate = [&](int row, int chunk) -> GroupPlace<typename Decoder::Scale> {
      const uint32_t index = starts[row / 2] + row % 2 * 8 * parts.groups + parts.group_of(chunk);
      return {scales + index, zeros + index};
    };
    Groups groups;
    groups.request(0, locate);

    // The swizzle of 64 bytes gives each pair of rows another order of their chunks.
    const int line = first_row + lane_index() % 16;
    const uint32_t own_codes = line * kWeightRowBytes + (lane_index() / 16 ^ line / 2 % 4) * kChunkBytes;
    int last_stage;
    __builtin_assume(steps > 0);
    with_width(tile.rows, [&](auto width) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step, position.advance(ring.stages)) {
        const uint32_t stage = ring.address(position);
        groups.advance(step, locate);
        ring.wait_until_full(position);
        add_widened_boxes<T, Decoder, width, kStepBoxes, kRowsBoxBytes>(
            sums,
            [&](int block, int box) {
              return stage + (own_codes ^ 2 * box * kChunkBytes) + block * kBlockBytes;
            },
            [&](int row, int chunk) { return groups.get(row, chunk); },
            [&] { return stage + Kind::kWeightBytes; }, [] {});
        last_stage = position.stage;
        if (step + 1 < steps) release(last_stage);
      }
    });
    return last_stage;
  }

 private:
  static __device__ int rows_of_weight(const ProductArguments& args) {
    return (Kind::kGated ? 2 : 1) * args.gemm.n;
  }
};

}  // namespace fv::moe
