// Masked softmax and log-softmax, with an online maximum and sum. See rows.cuh for the shape.

#include <math_constants.h>

#include <cmath>

#include "native_fused/rows/rows.cuh"

namespace fv::rows {

using boolean = uint8_t;
using Mask = FV_MASK_DTYPE;
constexpr bool kHasMask = FV_HAS_MASK;
constexpr bool kLog = FV_LOG;
// With a positive scale and no additive mask, x itself can stand for its logit, in half the space.
constexpr bool kHoldsX = FV_HOLDS_X;
using Held = std::conditional_t<kHoldsX, T, float>;

// The difference comes first: a logit near the largest float would overflow when multiplied.
__device__ __forceinline__ float exp_of_gap(float value, float peak) {
  return fast_exp2((value - peak) * CUDART_L2E_F);
}

struct alignas(16) Exponentials {
  float peak = -INFINITY, sum = 0, unused[2] = {};  // the sum is relative to the peak

  static __device__ float finite(float peak) { return peak == -INFINITY ? 0.0f : peak; }

  __device__ Exponentials merged(const Exponentials& other) const {
    const float top = fmaxf(peak, other.peak);
    return {top, sum * exp_of_gap(peak, finite(top)) + other.sum * exp_of_gap(other.peak, finite(top))};
  }

  __device__ void add(const float (&logits)[kPiece]) {
    float top = peak;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) top = fmaxf(top, logits[i]);
    sum *= exp_of_gap(peak, finite(top));
#pragma unroll
    for (int i = 0; i < kPiece; ++i) sum += exp_of_gap(logits[i], finite(top));
    peak = top;
  }
};

__device__ __forceinline__ void to_logits(float (&values)[kPiece], const Params& params) {
  if constexpr (kHoldsX && !kLog) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) values[i] = __fmul_rn(values[i], params.scale);
  }
}

template <class Element>
__device__ __forceinline__ void apply_mask(float (&values)[kPiece], const Piece<Element>& mask) {
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    if constexpr (std::is_same_v<Element, boolean>) {
      if ((mask.words[i / 4] & 0xffu << i % 4 * 8) == 0) values[i] = -INFINITY;
    } else {
      values[i] += widen(mask.get(i));
    }
  }
}

__global__ void __launch_bounds__(kMostThreads, kBlocksPerSm)
    cluster_softmax(const __grid_constant__ Params params) {
  auto x = static_cast<const T*>(params.x);
  auto mask = static_cast<const Mask*>(params.other);
  auto out = static_cast<T*>(params.out);
  extern __shared__ __align__(16) uint8_t shared[];
  Piece<Held>* held = reinterpret_cast<Piece<Held>*>(shared + kStatisticsBytes);
  const Part part = Part::of_this_block(params);
  x += part.offset(params, params.x_strides);
  if constexpr (kHasMask) mask += part.offset(params, params.other_strides);
  part.prefetch(params, x);
  wait_for_previous_kernel();
  let_next_kernel_start();

  struct Inputs {
    Piece<T> x;
    Piece<Mask> mask;
  };
  const Input<Held> input(part, x, params.x_strides.col, held);
  Exponentials exponentials;
  part.for_each<(sizeof(Mask) == 1 ? 4 : 2) * (Input<Held>::kStaged ? 2 : 1)>(
      [&](int piece) {
        Inputs inputs = {input.request(piece)};
        if constexpr (kHasMask) inputs.mask = part.load(mask, params.other_strides.col, piece);
        return inputs;
      },
      [&](int piece, const Inputs& inputs) {
        float values[kPiece];
        input.receive(piece, inputs.x).unpack(values);
        if constexpr (!kHoldsX) {
#pragma unroll
          for (int i = 0; i < kPiece; ++i) values[i] *= params.scale;
        }
        if constexpr (kHasMask) apply_mask(values, inputs.mask);
        if (!part.is_whole(piece)) {
#pragma unroll
          for (int i = 0; i < kPiece; ++i) values[i] = part.holds(piece, i) ? values[i] : -INFINITY;
        }
        held[piece] = Piece<Held>::pack(values);
        to_logits(values, params);
        exponentials.add(values);
      });
  exponentials = merge_cluster(exponentials, params, shared);
  const float normaliser = kLog ? logf(exponentials.sum) : 1.0f / exponentials.sum;

  part.for_each<2>([&](int piece) { return held[piece]; },
                   [&](int piece, const Piece<Held>& kept) {
                     float values[kPiece];
                     kept.unpack(values);
                     to_logits(values, params);
#pragma unroll
                     for (int i = 0; i < kPiece; ++i) {
                       if constexpr (kLog) {
                         values[i] = values[i] - exponentials.peak - normaliser;
                       } else {
                         const float share = exp_of_gap(values[i], exponentials.peak) * normaliser;
                         values[i] = values[i] == -INFINITY ? 0.0f : share;
                       }
                     }
                     part.store(out, piece, Piece<T>::pack(values));
                   });
  leave_cluster(params);
}

constexpr auto launch = launch_rows<cluster_softmax, Held>;

}  // namespace fv::rows

FV_DEFINE_LIBRARY(fv::rows::Params, fv::rows::launch)
