// Adds up a cluster's partial sums, and takes them through the epilogue and out to global memory.
//
// A thread keeps to a quad: four neighbouring columns. The blocks of a cluster take turns at the tokens, and
// each thread works on a batch of them at once, because a read from another block takes long.
#pragma once

#include "native_fused/gemm/streaming_config.cuh"

namespace fv::streaming {

constexpr int kQuadsPerToken = kOutN / 4;
constexpr int kTokensAtOnce = kConsumers / kQuadsPerToken;
constexpr int kBatch = lesser(kConsumers == 128 ? 4 : 2, ceil_div(kTokens, kTokensAtOnce));

template <class Element>
using Quad = Packed<Element, 4>;

// Where a thread's batch lies in the output.
struct Batch {
  int first_row, step, end_row, col;

  __device__ int row(int i) const { return first_row + i * step; }
  __device__ bool holds(int i) const { return row(i) < end_row; }
};

// The last step for a batch. Another job's may have operands of its own to load first.
template <class Out>
struct RowStore {
  const GemmParams& gemm;
  bool is_in_quads;

  __device__ void load(const Batch&) const {}

  __device__ __forceinline__ void store(float (&values)[kBatch * 4], const Batch& batch) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!batch.holds(i)) continue;
      const auto results = Quad<Out>::pack(values + 4 * i);
      Out* first = gemm.out.at<Out>(batch.row(i), batch.col);
      if (is_in_quads) {
        *reinterpret_cast<Quad<Out>*>(first) = results;
      } else {
        results.scatter([&](int j) { return first + j * gemm.out.col_stride; },
                        [&](int j) { return batch.col + j < gemm.n; });
      }
    }
  }
};

template <class Out, class Store = RowStore<Out>>
class Output {
  template <class Part>
  struct QuadReader {
    using Element = typename Part::template Element<T, Out>;
    static constexpr bool kIsVector = Part::kExtent == Extent::kPerColumn;
    Quad<Element> quads[kIsVector ? 1 : kBatch];

    static bool is_in_quads(const GemmParams& gemm) {
      return Part::operand(gemm).template has_aligned_rows<Element>(sizeof(Quad<Element>));
    }

    static __device__ void prefetch(const Output& at) {
      for (int token = at.token_; token < at.tokens_; token += kIsVector ? kTokens : at.token_step_) {
        prefetch_to_l2(at.locate<Element>(Part::operand(at.gemm_), token));
      }
    }

    __device__ void load(const Output& at) {
#pragma unroll
      for (int i = 0; i < (kIsVector ? 1 : kBatch); ++i) {
        quads[i] = at.load<Element>(Part::operand(at.gemm_), at.token_ + i * at.token_step_);
      }
    }

    template <class Use>
    __device__ __forceinline__ void read(std::nullptr_t, Use&& use) const {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        float values[4];
        quads[kIsVector ? 0 : i].unpack(values);
#pragma unroll
        for (int j = 0; j < 4; ++j) use(4 * i + j, values[j]);
      }
    }
  };

  template <class Part>
  struct RowScaleReader {
    static constexpr bool kIsVector = false;
    float scales[kBatch];

    static bool is_in_quads(const GemmParams&) { return true; }
    static __device__ void prefetch(const Output&) {}  // they have only just been written

    __device__ void load(const Output& at) {
      const Operand& operand = Part::operand(at.gemm_);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = min(at.first_token_ + at.token_ + i * at.token_step_, at.gemm_.m - 1);
        scales[i] = operand.as<float>()[row * operand.row_stride];
      }
    }

    template <class Use>
    __device__ __forceinline__ void read(std::nullptr_t, Use&& use) const {
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) use(i, scales[i / 4]);
    }
  };

  template <class Part>
  struct ColumnScaleReader {
    static constexpr bool kIsVector = true;
    StoredScale scales[4];
    ScaleType type;

    static bool is_in_quads(const GemmParams&) { return true; }

    static __device__ int64_t index(const Output& at, int i) {
      return min(at.col_ + i, at.gemm_.n - 1) * Part::operand(at.gemm_).row_stride;
    }

    static __device__ void prefetch(const Output& at) {
      if (at.token_ >= at.tokens_) return;
      prefetch_to_l2(StoredScale::locate(Part::operand(at.gemm_).data, index(at, 0), Part::type(at.gemm_)));
    }

    __device__ void load(const Output& at) {
      type = Part::type(at.gemm_);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        scales[i] = StoredScale::load(Part::operand(at.gemm_).data, index(at, i), type);
    }

    template <class Use>
    __device__ __forceinline__ void read(std::nullptr_t, Use&& use) const {
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) use(i, scales[i % 4].value(type));
    }
  };

  template <class Part>
  using Reader = std::conditional_t<
      Part::kExtent == Extent::kRowScale, RowScaleReader<Part>,
      std::conditional_t<Part::kExtent == Extent::kColumnScale, ColumnScaleReader<Part>, QuadReader<Part>>>;
  using Parts = WholeEpilogue<GemmEpilogue, Reader>;

 public:
  // Whether the output and the epilogue's operands move as vectors of four neighbours.
  static bool is_in_quads(const GemmParams& gemm) {
    bool result = gemm.n % 4 == 0 && gemm.out.has_aligned_rows<Out>(sizeof(Quad<Out>));
    Parts().for_readers(gemm, [&](auto& reader) { result &= reader.is_in_quads(gemm); });
    return result;
  }

  // `col` is the tile's first column in this product.
  __device__ Output(const GemmParams& gemm, bool is_in_quads, const SplitTile& tile, int col,
                    const Store& store)
      : gemm_(gemm),
        is_in_quads_(is_in_quads),
        splits_(tile.splits),
        first_token_(tile.token),
        tile_col_(threadIdx.x % kQuadsPerToken * 4),
        col_(col + tile_col_),
        tokens_(col_ < gemm_.n ? min(kTokens, gemm_.m - tile.token) : 0),
        token_step_(splits_ * kTokensAtOnce),
        token_(tile.rank * kTokensAtOnce + threadIdx.x / kQuadsPerToken),
        store_(store) {}

  __device__ __forceinline__ void prefetch() {
    parts_.for_readers(gemm_, [&](auto& reader) { reader.prefetch(*this); });
  }

  __device__ __forceinline__ void load_operands() {
    parts_.for_readers(gemm_, [&](auto& reader) { reader.load(*this); });
    store_.load(batch());
  }

  __device__ __forceinline__ void write(const float* partials, const Norm& norm) {
    while (token_ < tokens_) {
      float values[kBatch * 4], ups[kBatch * 4];
      Norm::RowFactor factors[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch && Norm::kScalesSums; ++i)
        factors[i].request(norm, min(token_ + i * token_step_, tokens_ - 1), splits_);
      sum(values, partials);
      if constexpr (kGated) sum(ups, partials + kMmaM);
#pragma unroll
      for (int i = 0; i < 4 * kBatch && Norm::kScalesSums; ++i) {
        values[i] *= factors[i / 4].value(norm);
        if constexpr (kGated) ups[i] *= factors[i / 4].value(norm);
      }
      parts_.apply(gemm_, Sums<kBatch * 4>{values, ups}, nullptr);
      store_.store(values, batch());
      token_ += kBatch * token_step_;
      if (token_ >= tokens_) return;
      parts_.for_readers(gemm_, [&](auto& reader) {
        if (!reader.kIsVector) reader.load(*this);
      });
      store_.load(batch());
    }
  }

 private:
  __device__ Batch batch() const {
    return {first_token_ + token_, token_step_, first_token_ + tokens_, col_};
  }

  template <class Element>
  __device__ Element* locate(const Operand& operand, int token) const {
    return operand.at<Element>(first_token_ + token, col_);
  }

  template <class Element>
  __device__ Quad<Element> load(const Operand& operand, int token) const {
    if (token >= tokens_) return {};
    const Element* first = locate<Element>(operand, token);
    if (is_in_quads_) return *reinterpret_cast<const Quad<Element>*>(first);
    return Quad<Element>::gather([&](int i) { return first + i * operand.col_stride; },
                                 [&](int i) { return col_ + i < gemm_.n; });
  }

  // In rank order, so that the result does not depend on which block adds.
  __device__ __forceinline__ void sum(float (&values)[kBatch * 4], const float* partials) const {
    partials += token_ * kPartialPitch + tile_col_;
#pragma unroll
    for (float& value : values) value = 0;
    for (int first = 0; first < splits_; first += 2) {
      float4 parts[kBatch * 2] = {};
#pragma unroll
      for (int i = 0; i < kBatch * 2; ++i) {
        const int rank = first + i % 2;
        const float* part = partials + i / 2 * token_step_ * kPartialPitch;
        if (rank >= splits_ || token_ + i / 2 * token_step_ >= tokens_) continue;
        parts[i] = rank == blockIdx.x % splits_
                       ? *reinterpret_cast<const float4*>(part)
                       : load_from_cluster(address_in_block(shared_address(part), rank));
      }
#pragma unroll
      for (int i = 0; i < kBatch * 2; ++i) {
        float* total = values + i / 2 * 4;
        total[0] += parts[i].x, total[1] += parts[i].y, total[2] += parts[i].z, total[3] += parts[i].w;
      }
    }
  }

  const GemmParams& gemm_;
  const bool is_in_quads_;
  const int splits_, first_token_, tile_col_, col_, tokens_, token_step_;
  int token_;  // the first of the current batch, within the tile
  Store store_;
  Parts parts_;
};

}  // namespace fv::streaming
