// The q, k and v projections of attention as one launch, from three separate weights.
//
// Each is a *section* of the columns, and starts on a new tile. After the bias, the heads of q and k may be
// normalised and turned by a rotary embedding, and those of k and v may go straight into a KV cache. A tile
// holds whole heads, so none of that needs another block's sums.
#pragma once

#include "native_fused/gemm/variant.cuh"

namespace fv::qkv {

constexpr int kHeadSize = FV_HEAD_SIZE;
// A rotary embedding turns pairs of columns: neighbours, or else those that lie half a head apart.
constexpr bool kInterleaved = FV_INTERLEAVED;
using Table = FV_TABLE_DTYPE;  // of the cosines and sines
using NormWeight = FV_NORM_DTYPE;

// With paged caches, `out` has a batch for each page, and each row of x has a position of its own.
#ifdef FV_PAGED
constexpr bool kPaged = true;
#else
constexpr bool kPaged = false;
#endif

constexpr int kSections = 3;
constexpr int kTileCols = 128;

static_assert(kTileCols % kHeadSize == 0 && !kGated && !kTransposedWeight && !kXByStep && !kWeightsByStep);

// fused_vendor/backends/native/qkv.py fills these in. All rows are contiguous and aligned.
struct Section : GemmParams {
  const NormWeight* norm_weight;
  int64_t head_stride;  // of `out`. For a cache, its rows are the slots and its batches the sequences.
};

struct Params {
  Section sections[kSections];  // only the first has x, x's scale and m
  Operand cos, sin;
  // With a cache: the slot of each of a sequence's tokens, or with a stride of 0, that of the first.
  Operand position;
  int64_t length, slots;  // of each sequence, in x and in the cache
  double eps;             // which leaves no padding for a derived structure to reuse
};

// The columns of one section.
struct Heads {
  const Params& params;
  int index;

  __device__ const Section& section() const { return params.sections[index]; }
  __device__ bool are_normalised() const { return section().norm_weight != nullptr; }
  __device__ bool are_turned() const { return index < 2 && params.cos.data != nullptr; }
  __device__ bool are_cached() const { return index > 0 && params.position.data != nullptr; }

  __device__ float inverse_rms(float squares) const {
    return rsqrtf(squares * (1.0f / kHeadSize) + static_cast<float>(params.eps));
  }

  // Null for a row that is not stored, which only a paged cache has.
  __device__ __forceinline__ T* out_row(uint32_t row) const {
    const Operand& out = section().out;
    if (!are_cached()) return out.as<T>() + row * out.row_stride;
    if constexpr (kPaged) {
      const int64_t slot = params.position.as<int64_t>()[row];
      if (slot >= params.slots) __trap();
      return slot < 0 ? nullptr : out.as<T>() + out.row_offset(slot);
    }
    const uint32_t sequence = row / static_cast<uint32_t>(params.length),
                   token = row - sequence * params.length;
    const int64_t stride = params.position.col_stride;
    const int64_t slot = params.position.as<int64_t>()[token * stride] + (stride == 0 ? token : 0);
    // torch stops here too. Its `assert` is a call, which would make ptxas serialise every wgmma.
    if (slot < 0 || slot >= params.slots) __trap();
    return out.as<T>() + sequence * out.batch_stride + slot * out.row_stride;
  }

  __device__ int64_t out_offset(uint32_t col) const {
    return col / kHeadSize * section().head_stride + col % kHeadSize;
  }
};

// The first of a pair subtracts its partner's share, and the second adds it.
__device__ __forceinline__ float turned(float value, float partner, bool is_first, float cos, float sin) {
  return fmaf(value, cos, (is_first ? -partner : partner) * sin);
}

// What both kernels' jobs have in common. See OneProduct in gemm/variant.cuh.
struct ThreeProducts {
  CUtensorMap weight_maps[kSections];
  Params params;
  int starts[kSections + 1];

  void plan(const Params& given) {
    params = given;
    for (int i = 0; i < kSections; ++i) {
      Section& section = params.sections[i];
      section.m = gemm().m;
#if FV_SCALED
      section.x_scale = gemm().x_scale;
#endif
      starts[i + 1] = starts[i] + ceil_div(section.n, kTileCols) * kTileCols;
    }
  }

  void map_weights(int outputs, int depth, bool fetch_ahead) {
    for (int i = 0; i < kSections; ++i) {
      const Section& section = params.sections[i];
      weight_maps[i] = make_weight_map(section, section.weight, outputs, depth, fetch_ahead);
    }
  }

  __host__ __device__ const GemmParams& gemm() const { return params.sections[0]; }
  __host__ __device__ int columns() const { return starts[kSections]; }

  __device__ Heads heads_at(int col) const { return {params, (col >= starts[1]) + (col >= starts[2])}; }
  __device__ int in_section(int col) const { return col - starts[heads_at(col).index]; }
  __device__ TileWeights weights_at(int col) const {
    return {weight_maps + heads_at(col).index, in_section(col)};
  }
};

}  // namespace fv::qkv
