// The epilogue: what happens to a GEMM's fp32 sums before they are stored. It is written here, once.
//
// It is a list of parts. A part says which operand it reads and what it does to a sum, but not how the
// operand is loaded. That depends on which sums a thread holds, so each kernel brings a Reader for each
// extent. A new part needs no change in any kernel, if it keeps the tiled kernel's order: vectors in Start,
// and matrices in Rest.
#pragma once

#include <type_traits>

#include "common/gemm_params.h"

namespace fv {

// Some of a thread's sums. In a gated GEMM, ups[i] is the up weight's sum for the same element as values[i].
template <int kSize>
struct Sums {
  static constexpr int kCount = kSize;
  float* values;
  float* ups;
};

enum class Extent {
  kNone,         // the part has no operand
  kPerColumn,    // a vector in the inputs' type
  kPerElement,   // a matrix in the inputs' type, which may be broadcast
  kLikeOutput,   // a matrix in the output's type, which a kernel may stage where it stages the output
  kRowScale,     // x's FP8 scale, in fp32
  kColumnScale,  // a weight's FP8 scale, of any ScaleType
};

template <Operand GemmParams::* kOperand, Extent kOperandExtent>
struct Reads {
  static constexpr Extent kExtent = kOperandExtent;
  template <class T, class Out>
  using Element = std::conditional_t<kExtent == Extent::kLikeOutput, Out, T>;

  static __host__ __device__ const Operand& operand(const GemmParams& gemm) { return gemm.*kOperand; }
};

struct ReadsNothing {
  static constexpr Extent kExtent = Extent::kNone;
};

// A part that some builds leave out.
template <class Part>
struct Omitted : ReadsNothing {
  template <int kCount>
  static __device__ void apply(const GemmParams&, Sums<kCount>) {}
};

template <bool kIsUsed, class Part>
using PartIf = std::conditional_t<kIsUsed, Part, Omitted<Part>>;

#if FV_SCALED
// FP8 scales that hold for all of K. Any other is the main loop's to apply.
template <Operand GemmParams::* kOperand>
struct ReadsWeightScale : Reads<kOperand, Extent::kColumnScale> {
  static __host__ __device__ ScaleType type(const GemmParams& gemm) { return gemm.weight_scale_type; }
};

struct ApplyWeightScale : ReadsWeightScale<&GemmParams::weight_scale> {
  static __device__ void apply(float& value, float&, float scale) { value = __fmul_rn(value, scale); }
};

struct ApplyUpWeightScale : ReadsWeightScale<&GemmParams::up_weight_scale> {
  static __device__ void apply(float&, float& up, float scale) { up = __fmul_rn(up, scale); }
};

struct ApplyXScale : Reads<&GemmParams::x_scale, Extent::kRowScale> {
  static __device__ void apply(float& value, float& up, float scale) {
    const float scaled_up = __fmul_rn(up, scale);  // first, since with no gate `up` may be `value` itself
    value = __fmul_rn(value, scale), up = scaled_up;
  }
};
#endif

// The bias comes after the whole sum. A sum that started from it would round it away whenever the terms grow
// large and then cancel.
struct AddBias : Reads<&GemmParams::bias, Extent::kPerColumn> {
  static __device__ void apply(float& value, float&, float bias) { value += bias; }
};

struct AddUpBias : Reads<&GemmParams::up_bias, Extent::kPerColumn> {
  static __device__ void apply(float&, float& up, float bias) { up += bias; }
};

template <bool kPrecise>
struct Activate : ReadsNothing {
  template <int kCount>
  static __device__ __forceinline__ void apply(const GemmParams& gemm, Sums<kCount> sums) {
    activate_all<kCount, kPrecise>(gemm.activation, sums.values);
  }
};

struct Gate : ReadsNothing {
  template <int kCount>
  static __device__ __forceinline__ void apply(const GemmParams&, Sums<kCount> sums) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums.values[i] *= sums.ups[i];
  }
};

// It is never fused with the next addition, so that every kernel rounds alike.
struct Scale : Reads<&GemmParams::scale, Extent::kPerElement> {
  static __device__ void apply(float& value, float&, float scale) { value = __fmul_rn(value, scale); }
};

struct AddResidual : Reads<&GemmParams::residual, Extent::kLikeOutput> {
  static __device__ void apply(float& value, float&, float residual) { value += residual; }
};

// A thread's run through some parts, with a Reader for each one that has an operand.
//
// reader.read(place, use) calls use(i, the operand's value for sum i). What a place is, is up to the kernel.
template <template <class> class Reader, class... Parts>
class Chain {
  struct NoReader {};
  template <class Part>
  struct Holder {
    std::conditional_t<Part::kExtent == Extent::kNone, NoReader, Reader<Part>> reader;
  };
  struct Holders : Holder<Parts>... {};

 public:
  // Calls body(reader) for each operand that the call has.
  template <class Body>
  __host__ __device__ __forceinline__ void for_readers(const GemmParams& gemm, Body&& body) {
    (with_reader<Parts>(gemm, body), ...);
  }

  template <int kCount, class Place>
  __device__ __forceinline__ void apply(const GemmParams& gemm, Sums<kCount> sums, Place&& place) {
    (apply_part<Parts>(gemm, sums, place), ...);
  }

 private:
#pragma nv_exec_check_disable
  template <class Part, class Body>
  __host__ __device__ __forceinline__ void with_reader(const GemmParams& gemm, Body& body) {
    if constexpr (Part::kExtent != Extent::kNone) {
      if (Part::operand(gemm).data != nullptr) body(static_cast<Holder<Part>&>(holders_).reader);
    }
  }

  template <class Part, int kCount, class Place>
  __device__ __forceinline__ void apply_part(const GemmParams& gemm, Sums<kCount> sums, Place& place) {
    if constexpr (Part::kExtent == Extent::kNone) {
      Part::apply(gemm, sums);
    } else if (Part::operand(gemm).data != nullptr) {
      static_cast<Holder<Part>&>(holders_).reader.read(
          place, [&](int i, float operand) { Part::apply(sums.values[i], sums.ups[i], operand); });
    }
  }

  Holders holders_ = {};
};

// The parts come in two stretches, so that a kernel can run the cheap first one on all its sums at once.
// Fp8Scales are the parts that turn sums of FP8 products into the sums of what they stand for.
template <bool kGated, bool kPrecise = false, class... Fp8Scales>
struct Epilogue {
  // residual + scale * activation(sum + bias)
  template <template <class> class Reader>
  using Start = Chain<Reader, Fp8Scales..., AddBias>;
  template <template <class> class Reader>
  using Rest = Chain<Reader, Activate<kPrecise>, Scale, AddResidual>;
};

template <bool kPrecise, class... Fp8Scales>
struct Epilogue<true, kPrecise, Fp8Scales...> {
  // activation(sum + bias) * (up sum + up bias)
  template <template <class> class Reader>
  using Start = Chain<Reader, Fp8Scales..., AddBias, AddUpBias>;
  template <template <class> class Reader>
  using Rest = Chain<Reader, Activate<kPrecise>, Gate>;
};

// Both stretches, for a kernel that runs them together.
template <class Kind, template <class> class Reader>
struct WholeEpilogue {
  typename Kind::template Start<Reader> start;
  typename Kind::template Rest<Reader> rest;

  template <class Body>
  __host__ __device__ __forceinline__ void for_readers(const GemmParams& gemm, Body&& body) {
    start.for_readers(gemm, body);
    rest.for_readers(gemm, body);
  }

  template <int kCount, class Place>
  __device__ __forceinline__ void apply(const GemmParams& gemm, Sums<kCount> sums, Place&& place) {
    start.apply(gemm, sums, place);
    rest.apply(gemm, sums, place);
  }
};

}  // namespace fv
