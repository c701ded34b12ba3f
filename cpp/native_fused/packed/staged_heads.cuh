// How the q, k and v projections leave the tiled kernel. A head's columns are spread over a warpgroup, so
// they meet in the staging, rounded as a linear layer's result is. Each warp then finishes whole tokens.
#pragma once

#include "native_fused/packed/products.cuh"
#include "native_fused/packed/staging.cuh"
#include "native_fused/qkv/streaming_heads.cuh"

namespace fv::packed {

struct StagedHeads : qkv::ThreeProducts {
  __device__ void move(const Staging&, Corner) const {}

  __device__ __forceinline__ void write(Accumulators& sums, const Staging& staging, Corner at) const {
    const qkv::Heads heads = heads_at(at.col);
    const qkv::Section& section = heads.section();
    const auto meet = [&] { sync_threads(streaming::kConsumerBarrier + staging.panel, 128); };
    float values[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = sums[i / kAccumulators][i % kAccumulators];
    GemmEpilogue::Start<PanelReader> bias;
    bias.for_readers(section, [&](auto& reader) { reader.load(section, in_section(at.col)); });
    bias.apply(section, Sums<kValues>{values, values}, staging);
    meet();  // no warp still reads the tile before
    staging.store(values);
    meet();
    finish_tokens(heads, staging, at.row, in_section(at.col));
    __syncwarp();
  }

 private:
  // A batch's cosines and sines are loaded while the one before it is finished.
  __device__ __forceinline__ void finish_tokens(const qkv::Heads& heads, const Staging& staging,
                                                int first_row, int first_col) const {
    using streaming::kBatch;
    const int col = 4 * fresh_lane_index();
    const int end = first_col + col < heads.section().n ? min(first_row + kTileTokens, gemm().m) : 0;
    const auto batch_at = [&](int row) { return streaming::Batch{row, 4, end, first_col + col}; };
    const auto finish = [&](const qkv::HeadStore& store, const streaming::Batch& batch) {
      float values[kBatch * 4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto quad = load_shared<streaming::Quad<T>>(staging.at(batch.row(i) - first_row, col));
        quad.unpack(reinterpret_cast<float (&)[4]>(values[4 * i]));
      }
      store.store(values, batch);
    };
    constexpr int kRows = 4 * kBatch;  // of the four warps' batches
    static_assert(kTileTokens % (2 * kRows) == 0);
    qkv::HeadStore even = qkv::HeadStore::cleared(heads), odd = even;
    int row = first_row + Staging::warp();
    even.load(batch_at(row));
#pragma unroll 1
    for (; row < end; row += 2 * kRows) {
      odd.load(batch_at(row + kRows));
      finish(even, batch_at(row));
      even.load(batch_at(row + 2 * kRows));
      finish(odd, batch_at(row + kRows));
    }
  }
};

}  // namespace fv::packed
