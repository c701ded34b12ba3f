// The epilogue of the streaming GEMM, which also adds up the cluster's partial sums.
//
// A thread keeps to four neighbouring columns. The blocks of a cluster take turns at the tokens, and each
// thread works on a batch of them at once, because a read from another block takes long.
#pragma once

#include "native_fused/quads.cuh"
#include "native_fused/streaming_config.cuh"

namespace fv::streaming {

template <class Out>
class Epilogue {
  static constexpr int kQuadsPerToken = kOutN / 4;
  static constexpr int kTokensAtOnce = kConsumers / kQuadsPerToken;
  static constexpr int kBatch = std::min(kGroups == 1 ? 4 : 2, kTokens / kTokensAtOnce);

 public:
  __device__ Epilogue(const Arguments& args, const Work& work)
      : args_(args),
        params_(args.all.gemm),
        first_token_(work.token),
        tile_col_(threadIdx.x % kQuadsPerToken * 4),
        col_(work.col + tile_col_),
        tokens_(col_ < params_.n ? min(kTokens, params_.m - work.token) : 0),
        token_step_(args.all.splits * kTokensAtOnce),
        token_(work.rank * kTokensAtOnce + threadIdx.x / kQuadsPerToken) {}

  __device__ void prefetch() const {
    if (token_ >= tokens_) return;
    if (args_.pointers.bias) prefetch_to_l2(locate(args_.pointers.bias, params_.bias, 0));
    if (residual() == nullptr) return;
    for (int token = token_; token < tokens_; token += token_step_) {
      prefetch_to_l2(locate(residual(), params_.residual, token));
    }
  }

  __device__ void load_operands() {
    bias_ = load(args_.pointers.bias, params_.bias, token_);
    if constexpr (kGated) up_bias_ = load(args_.pointers.up_bias, params_.up_bias, token_);
    load_batch();
  }

  __device__ void run(const float* partials) {
    while (token_ < tokens_) {
      float values[kBatch][4];
      sum(values, partials, bias_);
      activate_all<kBatch * 4>(params_.activation, values[0]);
      if constexpr (kGated) {
        float ups[kBatch][4];
        sum(ups, partials + kMmaM, up_bias_);
#pragma unroll
        for (int i = 0; i < kBatch * 4; ++i) values[i / 4][i % 4] *= ups[i / 4][i % 4];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) finish(values[i], i);
      token_ += kBatch * token_step_;
      if (token_ < tokens_) load_batch();
    }
  }

 private:
  __device__ const T* scale() const { return kGated ? nullptr : args_.pointers.scale; }
  __device__ const Out* residual() const {
    return kGated ? nullptr : static_cast<const Out*>(args_.pointers.residual);
  }

  template <class Element>
  __device__ Element* locate(Element* data, const Layout& layout, int token) const {
    return data + layout.row_offset(first_token_ + token) + col_ * layout.col_stride;
  }

  template <class Element>
  __device__ Quad<Element> load(const Element* data, const Layout& layout, int token) const {
    if (data == nullptr || token >= tokens_) return {};
    data = locate(data, layout, token);
    if (args_.epilogue_in_quads) return *reinterpret_cast<const Quad<Element>*>(data);
    return Quad<Element>::gather([&](int i) { return data + i * layout.col_stride; },
                                 [&](int i) { return col_ + i < params_.n; });
  }

  __device__ void load_batch() {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      scales_[i] = load(scale(), params_.scale, token_ + i * token_step_);
      residuals_[i] = load(residual(), params_.residual, token_ + i * token_step_);
    }
  }

  // In rank order, so that the result does not depend on which block adds. The bias comes last: large partial
  // sums that later cancel would round it away.
  __device__ void sum(float (&values)[kBatch][4], const float* partials, const Quad<T>& bias) const {
    partials += token_ * kPartialPitch + tile_col_;
    const auto add = [](float (&total)[4], const float4& part) {
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    };
#pragma unroll
    for (int i = 0; i < kBatch * 4; ++i) values[i / 4][i % 4] = 0;
    for (int first = 0; first < args_.all.splits; first += 2) {
      float4 parts[kBatch][2] = {};
#pragma unroll
      for (int i = 0; i < kBatch * 2; ++i) {
        const int rank = first + i % 2;
        const float* part = partials + i / 2 * token_step_ * kPartialPitch;
        if (rank >= args_.all.splits || token_ + i / 2 * token_step_ >= tokens_) continue;
        parts[i / 2][i % 2] = rank == blockIdx.x % args_.all.splits
                                  ? *reinterpret_cast<const float4*>(part)
                                  : load_from_cluster(address_in_block(shared_address(part), rank));
      }
#pragma unroll
      for (int i = 0; i < kBatch * 2; ++i) add(values[i / 2], parts[i / 2][i % 2]);
    }
    float addends[4];
    bias.unpack(addends);
#pragma unroll
    for (int i = 0; i < kBatch * 4; ++i) values[i / 4][i % 4] += addends[i % 4];
  }

  __device__ void finish(float (&values)[4], int index) const {
    const int token = token_ + index * token_step_;
    if (token >= tokens_) return;
    float scales[4], addends[4];
    scales_[index].unpack(scales);
    residuals_[index].unpack(addends);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = fmaf(values[i], scale() ? scales[i] : 1.0f, addends[i]);
    const auto results = Quad<Out>::pack(values);
    Out* out = locate(static_cast<Out*>(args_.pointers.out), params_.out, token);
    if (args_.epilogue_in_quads) {
      *reinterpret_cast<Quad<Out>*>(out) = results;
    } else {
      results.scatter([&](int i) { return out + i * params_.out.col_stride; },
                      [&](int i) { return col_ + i < params_.n; });
    }
  }

  const Arguments& args_;
  const GemmParams& params_;
  const int first_token_, tile_col_, col_, tokens_, token_step_;
  int token_;  // the first of the current batch, within the tile
  Quad<T> bias_, up_bias_, scales_[kBatch];
  Quad<Out> residuals_[kBatch];
};

}  // namespace fv::streaming
