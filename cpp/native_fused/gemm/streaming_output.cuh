// Adds up a cluster's partial sums, and takes them through the epilogue and out to global memory.
//
// A thread keeps to a quad: four neighbouring columns. The blocks of a cluster take turns at the tokens, and
// each thread works on a batch of them at once, because a read from another block takes long.
#pragma once

#include "native_fused/gemm/streaming_config.cuh"

namespace fv::streaming {

template <class Out>
class Output {
  template <class Element>
  using Quad = Packed<Element, 4>;
  static constexpr int kQuadsPerToken = kOutN / 4;
  static constexpr int kTokensAtOnce = kConsumers / kQuadsPerToken;
  static constexpr int kBatch = lesser(kGroups == 1 ? 4 : 2, kTokens / kTokensAtOnce);

  template <class Part>
  struct Reader {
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
  using Parts = WholeEpilogue<Epilogue<kGated>, Reader>;

 public:
  static bool is_in_quads(const GemmParams& gemm) {
    bool result = gemm.n % 4 == 0 && gemm.out.has_aligned_rows<Out>(sizeof(Quad<Out>));
    Parts().for_readers(gemm, [&](auto& reader) { result &= reader.is_in_quads(gemm); });
    return result;
  }

  __device__ Output(const Arguments& args, const SplitTile& tile)
      : args_(args),
        gemm_(args.gemm),
        first_token_(tile.token),
        tile_col_(threadIdx.x % kQuadsPerToken * 4),
        col_(tile.col + tile_col_),
        tokens_(col_ < gemm_.n ? min(kTokens, gemm_.m - tile.token) : 0),
        token_step_(args.splits * kTokensAtOnce),
        token_(tile.rank * kTokensAtOnce + threadIdx.x / kQuadsPerToken) {}

  __device__ __forceinline__ void prefetch() {
    parts_.for_readers(gemm_, [&](auto& reader) { reader.prefetch(*this); });
  }

  __device__ __forceinline__ void load_operands() {
    parts_.for_readers(gemm_, [&](auto& reader) { reader.load(*this); });
  }

  __device__ __forceinline__ void write(const float* partials) {
    while (token_ < tokens_) {
      float values[kBatch * 4], ups[kBatch * 4];
      sum(values, partials);
      if constexpr (kGated) sum(ups, partials + kMmaM);
      parts_.apply(gemm_, Sums<kBatch * 4>{values, ups}, nullptr);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) store(values + 4 * i, token_ + i * token_step_);
      token_ += kBatch * token_step_;
      if (token_ >= tokens_) return;
      parts_.for_readers(gemm_, [&](auto& reader) {
        if (!reader.kIsVector) reader.load(*this);
      });
    }
  }

 private:
  template <class Element>
  __device__ Element* locate(const Operand& operand, int token) const {
    return operand.at<Element>(first_token_ + token, col_);
  }

  template <class Element>
  __device__ Quad<Element> load(const Operand& operand, int token) const {
    if (token >= tokens_) return {};
    const Element* first = locate<Element>(operand, token);
    if (args_.is_in_quads) return *reinterpret_cast<const Quad<Element>*>(first);
    return Quad<Element>::gather([&](int i) { return first + i * operand.col_stride; },
                                 [&](int i) { return col_ + i < gemm_.n; });
  }

  __device__ void store(const float* values, int token) const {
    if (token >= tokens_) return;
    const auto results = Quad<Out>::pack(values);
    Out* first = locate<Out>(gemm_.out, token);
    if (args_.is_in_quads) {
      *reinterpret_cast<Quad<Out>*>(first) = results;
    } else {
      results.scatter([&](int i) { return first + i * gemm_.out.col_stride; },
                      [&](int i) { return col_ + i < gemm_.n; });
    }
  }

  // In rank order, so that the result does not depend on which block adds.
  __device__ __forceinline__ void sum(float (&values)[kBatch * 4], const float* partials) const {
    partials += token_ * kPartialPitch + tile_col_;
#pragma unroll
    for (float& value : values) value = 0;
    for (int first = 0; first < args_.splits; first += 2) {
      float4 parts[kBatch * 2] = {};
#pragma unroll
      for (int i = 0; i < kBatch * 2; ++i) {
        const int rank = first + i % 2;
        const float* part = partials + i / 2 * token_step_ * kPartialPitch;
        if (rank >= args_.splits || token_ + i / 2 * token_step_ >= tokens_) continue;
        parts[i] = rank == blockIdx.x % args_.splits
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

  const Arguments& args_;
  const GemmParams& gemm_;
  const int first_token_, tile_col_, col_, tokens_, token_step_;
  int token_;  // the first of the current batch, within the tile
  Parts parts_;
};

}  // namespace fv::streaming
