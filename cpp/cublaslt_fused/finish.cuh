// The second launch, for the parts of the epilogue that cuBLASLt lacks.
#pragma once

#include "common/abi.h"
#include "common/elements.cuh"
#include "common/gemm_params.h"

namespace fv::lt {

constexpr int kFinishThreads = 256;

template <class Element, int kWidth>
struct alignas(kWidth * sizeof(Element) < 16 ? kWidth * sizeof(Element) : 16) Piece {
  Element values[kWidth];
};

// out = residual + scale * activation(product + bias), where `product` is laid out as params.x says.
// A kWidth above 1 needs contiguous, aligned rows.
template <class T, class Product, class Out, int kWidth>
__global__ void __launch_bounds__(kFinishThreads)
    finish_epilogue(const GemmParams params, const GemmPointers<T> pointers, const Product* product) {
  const uint32_t pieces_per_row = params.n / kWidth;
  const uint64_t piece = uint64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  const uint64_t row = piece >> 32 ? piece / pieces_per_row : static_cast<uint32_t>(piece) / pieces_per_row;
  if (row >= params.m) return;
  const int64_t col = (piece - row * pieces_per_row) * kWidth;

  const auto offset = [&](const Layout& layout) { return layout.row_offset(row) + col * layout.col_stride; };
  const auto load = [&](const auto* data, const Layout& layout) {
    using Loaded = Piece<std::decay_t<decltype(*data)>, kWidth>;
    return data ? *reinterpret_cast<const Loaded*>(data + offset(layout)) : Loaded{};
  };
  const auto sums = load(product, params.x);
  const auto bias = load(pointers.bias, params.bias);
  const auto scale = load(pointers.scale, params.scale);
  const auto residual = load(static_cast<const Out*>(pointers.residual), params.residual);

  float values[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = float(sums.values[i]) + float(bias.values[i]);
  activate_all<kWidth, std::is_same_v<T, float>>(params.activation, values);
  Piece<Out, kWidth> results;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    results.values[i] =
        Out(values[i] * (pointers.scale ? float(scale.values[i]) : 1.0f) + float(residual.values[i]));
  }
  *reinterpret_cast<Piece<Out, kWidth>*>(static_cast<Out*>(pointers.out) + offset(params.out)) = results;
}

template <class T, class Product, class Out>
void finish(const GemmParams& params, const GemmPointers<T>& pointers, const void* product, bool aligned,
            cudaStream_t stream) {
  constexpr int kWidth = 16 / sizeof(T);
  const auto kernel =
      aligned ? finish_epilogue<T, Product, Out, kWidth> : finish_epilogue<T, Product, Out, 1>;
  const int64_t pieces = int64_t{params.m} * (aligned ? params.n / kWidth : params.n);
  const cudaLaunchConfig_t config = {dim3(ceil_div(pieces, kFinishThreads)), dim3(kFinishThreads), 0, stream};
  check(cudaLaunchKernelEx(&config, kernel, params, pointers, static_cast<const Product*>(product)));
}

}  // namespace fv::lt
