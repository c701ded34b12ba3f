// The warp that fills a streaming product's stages. TMA brings the codes. It cannot bring the scales, whose
// rows may have any length: gpt-oss's have 90 bytes. So the lanes copy the words in which those lie.
#pragma once

#include "native_fused/moe/streaming_config.cuh"
#include "native_fused/sm90/gather.cuh"

namespace fv::moe::streaming {

constexpr int kLoaderArrivals = 32 + 1;

// Two lanes share a line. It gets `count` elements, from the one numbered `first`.
template <class Element>
__device__ __forceinline__ void copy_part(uint32_t target, const Element* of_expert, uint32_t first,
                                          int count) {
  const uint32_t start = first * sizeof(Element), bytes = start % 4 + count * sizeof(Element);
  const float* words = reinterpret_cast<const float*>(of_expert) + start / 4;
  target += lane_index() / 2 * kPartPitch<Element>;
#pragma unroll 1
  for (uint32_t word = lane_index() % 2; 4 * word < bytes; word += 2)
    copy_float(target + 4 * word, words + word);
}

template <class Kind>
__device__ __forceinline__ void produce(const Arguments& args, const Tables& tables, const Ring& ring) {
  const GemmParams& gemm = args.gemm;
  const GroupParts& parts = args.parts;
  RingPosition position;
  for_own_runs<Kind>(tables, gemm.n, [&](const Run& run) {
    const auto* scales = parts.scales_of<typename Kind::Scale>(run.expert);
    const Eviction eviction = run.shares_weights ? Eviction::kNormal : Eviction::kFirst;
    if (gemm.bias.data != nullptr && lane_index() < 2 * run.units)
      prefetch_to_l2(
          bias_of<Kind>(gemm, run.expert, run.first_unit + lane_index() / 2, lane_index() % 2 * 8));
#pragma unroll 1
    for (int chunk = 0; chunk <= parts.last_chunk; chunk += kSegmentChunks) {
      const int first_group = parts.group_of(chunk);
      const int groups = parts.group_of(chunk + kSegmentChunks - 1) - first_group + 1;
#pragma unroll 1
      for (int unit = run.first_unit; unit < run.first_unit + run.units;
           ++unit, position.advance(ring.stages)) {
        const uint32_t stage = ring.address(position);
        const Mbarrier full = ring.full[position.stage];
        ring.wait_until_empty(position);
        if (elect_one()) {
          full.arrive_expecting(Kind::kCodeBytes);
#pragma unroll
          for (int line = 0; line < kUnitRows; line += Kind::kBoxRows) {
            const StackCorner corner = {run.expert, Kind::weight_row(unit, line, gemm.n),
                                        chunk * kChunkBytes / 4};
            tma_load(stage + line * kLineBytes, args.codes, corner, full, eviction);
          }
        }
        const uint32_t first = Kind::weight_row(unit, lane_index() / 2, gemm.n) * parts.groups + first_group;
        copy_part(stage + Kind::kCodeBytes, scales, first, groups);
        if constexpr (Kind::Decoder::kHasZeros)
          copy_part(stage + Kind::kZerosOffset, parts.zeros_of(run.expert), first, groups);
        arrive_after_copies(full);
        __syncwarp();
      }
    }
  });
  // The sum reads the first product's tables as soon as it starts.
  wait_for_previous_kernel();
  let_next_kernel_start();
  wait_for_copies();
}

}  // namespace fv::moe::streaming
