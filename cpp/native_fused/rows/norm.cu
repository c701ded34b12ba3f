// LayerNorm and RMSNorm of x, or of x + residual, with Welford statistics. See rows.cuh for the shape.

#include "native_fused/rows/rows.cuh"

namespace fv::rows {

using Sum = FV_SUM_DTYPE;  // also the residual's type
using Weight = FV_WEIGHT_DTYPE;
using Bias = FV_BIAS_DTYPE;
constexpr bool kCentred = FV_CENTRED;  // LayerNorm, as against RMSNorm
constexpr bool kHasResidual = FV_HAS_RESIDUAL;
// An fp32 row can vary by only a few ulps of its mean, so that the mean's own rounding would show.
constexpr bool kCompensated = std::is_same_v<Sum, float>;

struct alignas(16) Moments {
  float count = 0, mean = 0, squares = 0;  // squares are taken about the mean
  float mean_remainder = 0;                // what rounding has dropped from the mean, if kCompensated

  __device__ float deviation_of(float value) const {
    return kCompensated ? value - mean - mean_remainder : value - mean;
  }

  template <class Holds>
  static __device__ Moments of(const float (&values)[kPiece], Holds&& holds) {
    Moments result;
    if constexpr (kCentred) {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        result.count += holds(i);
        result.mean += values[i];
      }
      result.mean /= result.count;
      if constexpr (kCompensated) {
        float excess = 0;
#pragma unroll
        for (int i = 0; i < kPiece; ++i) excess += holds(i) ? values[i] - result.mean : 0.0f;
        result.mean += excess / result.count;
      }
    }
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const float deviation = holds(i) ? values[i] - result.mean : 0.0f;
      result.squares = fmaf(deviation, deviation, result.squares);
    }
    return result;
  }

  __device__ Moments merged(const Moments& other) const {
    if constexpr (!kCentred) return {0, 0, squares + other.squares};
    if (kCompensated && count == 0) return other;
    const float total = count + other.count;
    const float gap = kCompensated ? deviation_of(other.mean) + other.mean_remainder : other.mean - mean;
    // Exact when this side is empty, or the first mean would be off by its own size times the error.
    const float shift = count == 0 ? gap : gap * __fdividef(other.count, total);
    const float moved = mean + shift;
    return {total, moved, squares + other.squares + count * shift * gap,
            kCompensated ? mean - moved + shift + mean_remainder : 0};
  }
};

__global__ void __launch_bounds__(kMostThreads, kBlocksPerSm)
    cluster_norm(const __grid_constant__ Params params) {
  auto x = static_cast<const T*>(params.x);
  auto residual = static_cast<const Sum*>(params.other);
  auto weight = static_cast<const Weight*>(params.weight);
  auto bias = static_cast<const Bias*>(params.bias);
  auto out = static_cast<T*>(params.out);
  auto sums = static_cast<Sum*>(params.sums);
  extern __shared__ __align__(16) uint8_t shared[];
  Piece<Sum>* held = reinterpret_cast<Piece<Sum>*>(shared + kStatisticsBytes);
  const Part part = Part::of_this_block(params);
  x += part.offset(params, params.x_strides);
  if constexpr (kHasResidual) residual += part.offset(params, params.other_strides);
  part.prefetch(params, x);
  wait_for_previous_kernel();
  let_next_kernel_start();

  struct Inputs {
    Piece<T> x;
    Piece<Sum> residual;
  };
  const Input<Sum> input(part, x, params.x_strides.col, held);
  Moments moments;
  part.for_each<kHasResidual && !Input<Sum>::kStaged ? 2 : 4>(
      [&](int piece) {
        Inputs inputs = {input.request(piece)};
        if constexpr (kHasResidual) inputs.residual = part.load(residual, params.other_strides.col, piece);
        return inputs;
      },
      [&](int piece, const Inputs& inputs) {
        float values[kPiece];
        const Piece<T> given = input.receive(piece, inputs.x);
        given.unpack(values);
        if constexpr (kHasResidual) {
          float addends[kPiece];
          inputs.residual.unpack(addends);
#pragma unroll
          for (int i = 0; i < kPiece; ++i) values[i] += addends[i];
          const auto rounded = Piece<Sum>::pack(values);
          rounded.unpack(values);
          held[piece] = rounded;
          part.store(sums, piece, rounded);
        } else if constexpr (!Input<Sum>::kStaged) {
          reinterpret_cast<Piece<T>*>(held)[piece] = given;
        }
        moments = moments.merged(part.is_whole(piece)
                                     ? Moments::of(values, [](int) { return true; })
                                     : Moments::of(values, [&](int i) { return part.holds(piece, i); }));
      });
  moments = merge_cluster(moments, params, shared);
  const float inverse_deviation = rsqrtf(moments.squares / params.width + params.eps);

  float units[kPiece];
#pragma unroll
  for (float& unit : units) unit = 1;
  const auto ones = Piece<Weight>::pack(units);
  struct Affine {
    Piece<Weight> weight;
    Piece<Bias> bias;
  };
  part.for_each<kAligned && sizeof(Affine) == 32 ? 4 : 2>(
      [&](int piece) {
        Affine affine = {ones, {}};
        if (weight != nullptr) affine.weight = part.load(weight, params.weight_stride, piece);
        if (kCentred && bias != nullptr) affine.bias = part.load(bias, params.bias_stride, piece);
        return affine;
      },
      [&](int piece, const Affine& affine) {
        float values[kPiece], factors[kPiece], addends[kPiece];
        const Piece<Sum> kept = held[piece];
        kept.unpack(values);
#pragma unroll
        for (int i = 0; i < kPiece; ++i) values[i] = moments.deviation_of(values[i]) * inverse_deviation;
        affine.weight.unpack(factors);
        affine.bias.unpack(addends);
#pragma unroll
        for (int i = 0; i < kPiece; ++i) values[i] = fmaf(values[i], factors[i], addends[i]);
        if constexpr (kCentred) activate_all<kPiece, std::is_same_v<T, float>>(params.activation, values);
        part.store(out, piece, Piece<T>::pack(values));
      });
  leave_cluster(params);
}

constexpr auto launch = launch_rows<cluster_norm, Sum>;

}  // namespace fv::rows

FV_DEFINE_LIBRARY(fv::rows::Params, fv::rows::launch)
