// The Job of the q, k and v projections, for the kernels whose sums leave through gemm/streaming_output.cuh.
// A token's head lies in neighbouring lanes of a warp.
#pragma once

#include "native_fused/gemm/streaming_output.cuh"
#include "native_fused/qkv/sections.cuh"

namespace fv::qkv {

using streaming::Batch;
using streaming::kBatch;
using streaming::Quad;

static_assert(streaming::kOutN == kTileCols);

class HeadStore {
  static constexpr int kLanes = kHeadSize / 4;

 public:
  __device__ explicit HeadStore(Heads heads) : heads_(heads) {}

  // For use inside a loop. What `load` may leave unset would otherwise hold its registers all the way round.
  static __device__ __forceinline__ HeadStore cleared(Heads heads) {
    HeadStore store(heads);
    store.norm_weight_ = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) store.cos_[i] = store.sin_[i] = {}, store.targets_[i] = nullptr;
    return store;
  }

  // The first batch's operands are loaded before the main loop, which hides the wait.
  __device__ __forceinline__ void load(const Batch& batch) {
    const int in_head = batch.col % kHeadSize;
    if (heads_.are_normalised()) {
      norm_weight_ = *reinterpret_cast<const Quad<NormWeight>*>(heads_.section().norm_weight + in_head);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!batch.holds(i)) continue;
      if (heads_.are_turned()) {
        cos_[i] = *reinterpret_cast<const Quad<Table>*>(heads_.params.cos.at<Table>(batch.row(i), in_head));
        sin_[i] = *reinterpret_cast<const Quad<Table>*>(heads_.params.sin.at<Table>(batch.row(i), in_head));
      }
      T* const row = heads_.out_row(batch.row(i));
      targets_[i] = kPaged && row == nullptr ? nullptr : row + heads_.out_offset(batch.col);
    }
  }

  __device__ __forceinline__ void store(float (&values)[kBatch * 4], const Batch& batch) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!batch.holds(i)) continue;
      float* quad = values + 4 * i;
      if (heads_.are_normalised()) normalise(quad);
      if (heads_.are_turned()) turn(quad, cos_[i], sin_[i]);
      if (!kPaged || targets_[i] != nullptr) *reinterpret_cast<Quad<T>*>(targets_[i]) = Quad<T>::pack(quad);
    }
  }

 private:
  // The warp's other lanes may lie beyond the section, and have left.
  static __device__ uint32_t lanes_of_head() {
    return ~0u >> (32 - kLanes) << lane_index() / kLanes * kLanes;
  }

  __device__ __forceinline__ void normalise(float* quad) const {
    float squares = 0, weights[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) squares = fmaf(quad[j], quad[j], squares);
#pragma unroll
    for (int lanes = 1; lanes < kLanes; lanes *= 2)
      squares += __shfl_xor_sync(lanes_of_head(), squares, lanes);
    norm_weight_.unpack(weights);
    const float inverse = heads_.inverse_rms(squares);
#pragma unroll
    for (int j = 0; j < 4; ++j) quad[j] = quad[j] * inverse * weights[j];
  }

  static __device__ __forceinline__ void turn(float* quad, const Quad<Table>& cos, const Quad<Table>& sin) {
    float partners[4], cosines[4], sines[4];
    cos.unpack(cosines), sin.unpack(sines);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      partners[j] = kInterleaved ? quad[j ^ 1] : __shfl_xor_sync(lanes_of_head(), quad[j], kLanes / 2);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const bool is_first = kInterleaved ? j % 2 == 0 : lane_index() % kLanes < kLanes / 2;
      quad[j] = turned(quad[j], partners[j], is_first, cosines[j], sines[j]);
    }
  }

  const Heads heads_;
  Quad<NormWeight> norm_weight_;
  Quad<Table> cos_[kBatch], sin_[kBatch];
  T* targets_[kBatch];
};

struct StreamingJob : ThreeProducts {
  template <class Body>
  __device__ __forceinline__ void with_output(const streaming::SplitTile& tile, Body&& body) const {
    const Heads heads = heads_at(tile.col);
    body(
        streaming::Output<T, HeadStore>(heads.section(), true, tile, in_section(tile.col), HeadStore(heads)));
  }
};

}  // namespace fv::qkv
