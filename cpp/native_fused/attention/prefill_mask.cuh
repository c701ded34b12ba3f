// One pass over a boolean mask, of any length, strides and alignment. It says for each step whether the mask
// hides all of it, some or none, and turns the bytes into bits in the order of a consumer's logits.
#pragma once

#include "native_fused/attention/prefill_plan.cuh"

namespace fv::attention::prefill {

constexpr int kMostMaskWarps = 32;
constexpr int kMaskRowsAtOnce = 4;  // for each warp, to keep enough loads in flight

// A block for each step of each of the mask's matrices. It also sets the counters, if there are any.
__global__ void __launch_bounds__(32 * kMostMaskWarps)
    summarize_mask(const __grid_constant__ Arguments args) {
  const Mask& mask = args.params.mask;
  const MaskSummary& summary = args.mask;
  const int block = blockIdx.x % summary.blocks, tile = blockIdx.x / summary.blocks % summary.tiles;
  const int matrix = blockIdx.x / summary.blocks / summary.tiles;
  const uint8_t* bytes =
      mask.data + matrix / summary.heads * mask.batch_stride + matrix % summary.heads * mask.head_stride;
  Bits* bits = summary.bits + summary.bits_of(matrix) + int64_t{block} * summary.rows * 4;
  const int lane = lane_index(), end = min(summary.rows, (tile + 1) * args.run);
  const int keys = min(kKeys, args.params.key_rows - block * kKeys);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (blockIdx.x == 0 && args.tickets) clear_counters(args);

  bool shows = false, hides = false;
  for (int first = tile * args.run + warp_index() * kMaskRowsAtOnce; first < end;
       first += kMostMaskWarps * kMaskRowsAtOnce) {
    // Lane i reads, for each of a quad's four lanes, the key of that one's i-th logit.
    constexpr int kWords = sizeof(Bits) / 4;
    uint8_t values[kMaskRowsAtOnce][4 * kWords];
#pragma unroll
    for (int row = 0; row < kMaskRowsAtOnce; ++row) {
#pragma unroll
      for (int word = 0; word < 4 * kWords; ++word) {
        const int key = word % kWords * 128 + lane / 2 * 8 + word / kWords * 2 + lane % 2;
        // Beyond the mask's end, its last value again changes no verdict. The step's edge hides those keys.
        values[row][word] = bytes[min(first + row, end - 1) * mask.row_stride +
                                  (block * kKeys + min(key, keys - 1)) * mask.key_stride];
      }
    }
    uint32_t own = 0;
#pragma unroll
    for (int i = 0; i < kMaskRowsAtOnce * 4 * kWords; ++i) {
      const uint32_t word = __ballot_sync(~0u, values[i / (4 * kWords)][i % (4 * kWords)]);
      shows |= word != 0;
      hides |= word != ~0u;
      if (lane == i) own = word;
    }
    if (lane < min(kMaskRowsAtOnce, end - first) * 4 * kWords)
      reinterpret_cast<uint32_t*>(bits + int64_t{first} * 4)[lane] = own;
  }
  shows = __syncthreads_or(shows);
  hides = __syncthreads_or(hides);
  if (threadIdx.x == 0)
    summary.coverages[blockIdx.x] = !shows ? Coverage::kHidden : hides ? Coverage::kMixed : Coverage::kShown;
}

// Hands out the workspace. attention_prefill.py adds up the same parts.
struct Workspace {
  char* start;
  int64_t bytes, used = 0;

  template <class Item>
  Item* take(int64_t count) {
    Item* items = reinterpret_cast<Item*>(start + used);
    used += count * sizeof(Item);
    if (used > bytes) fail("%s", "the workspace is too small");
    return items;
  }
};

inline MaskSummary summary_for(const Params& params, int run, Workspace& workspace) {
  const Mask& mask = params.mask;
  MaskSummary summary = {};
  summary.batches = mask.batch_stride ? params.sequences : 1;
  summary.heads = mask.head_stride ? params.heads : 1;
  summary.rows = mask.row_stride ? params.query_rows : 1;
  summary.tiles = parts_of(summary.rows, run);
  summary.blocks = parts_of(params.key_rows, kKeys);
  const int64_t blocks = int64_t{summary.batches} * summary.heads * summary.blocks;
  summary.bits = workspace.take<Bits>(blocks * summary.rows * 4);
  summary.coverages = workspace.take<Coverage>(blocks * summary.tiles);
  return summary;
}

inline void launch_summary(const Arguments& args, cudaStream_t stream) {
  const MaskSummary& mask = args.mask;
  const dim3 grid = grid_of(int64_t{mask.batches} * mask.heads * mask.tiles * mask.blocks);
  // A small mask leaves most SMs idle, so its time is that of one warp's round trips.
  const int warps = lesser(kMostMaskWarps, parts_of(lesser(mask.rows, args.run), kMaskRowsAtOnce));
  DependentLaunch(grid, 32 * warps, 1, 0, stream)(summarize_mask, args);
}

}  // namespace fv::attention::prefill
