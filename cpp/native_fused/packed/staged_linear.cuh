// How `linear` and `gated_linear` leave the tiled kernel. TMA brings the residual while the main loop runs,
// and takes the result while the next one does.
#pragma once

#include "native_fused/packed/products.cuh"
#include "native_fused/packed/staging.cuh"

namespace fv::packed {

struct StagedLinear : OneProduct {
  CUtensorMap out_map, residual_map;

  void plan(const GemmParams& given) {
    params = given;
    const auto map = [&](const Operand& matrix) {
      return make_tensor_map(matrix.as<T>(), params.m, params.n, matrix.row_stride, kTileTokens, kMmaM);
    };
    out_map = map(params.out);
    if (params.residual.data != nullptr) residual_map = map(params.residual);
  }

  __device__ __forceinline__ void move(const Staging& staging, Corner at) const {
    const auto for_boxes = [&](auto&& box) {
#pragma unroll
      for (int i = 0; i < kOutBoxes; ++i) box(staging.address + i * kOutBoxBytes, at.col + i * kMmaM);
    };
    if (params.residual.data == nullptr) {
      staging.ready.arrive();
    } else {
      staging.ready.arrive_expecting(kStagingBytes);
      for_boxes([&](uint32_t box, int col) { tma_load(box, residual_map, at.row, col, staging.ready); });
    }
    staging.written.wait(staging.parity);
    for_boxes([&](uint32_t box, int col) { tma_store(out_map, at.row, col, box, Eviction::kNormal); });
    commit_stores();
    wait_for_store_reads();
  }

  __device__ __forceinline__ void write(Accumulators& sums, const Staging& staging, Corner at) const {
    float values[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = sums[i / kAccumulators][i % kAccumulators];
    WholeEpilogue<GemmEpilogue, PanelReader> parts;
    parts.for_readers(params, [&](auto& reader) { reader.load(params, at.col); });
    staging.ready.wait(staging.parity);
    parts.apply(params, Sums<kValues>{values, kGated ? sums[1] : values}, staging);
    staging.store(values);
    publish_to_tma();
    __syncwarp();
    if (lane_index() == 0) staging.written.arrive();
  }
};

}  // namespace fv::packed
