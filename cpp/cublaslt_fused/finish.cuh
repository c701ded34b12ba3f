// The second launch, for the parts of the epilogue that cuBLASLt lacks.
#pragma once

#include "common/abi.h"
#include "common/elements.cuh"
#include "common/epilogue.cuh"

namespace fv::lt {

constexpr int kFinishThreads = 256;

template <class Element, int kWidth>
struct alignas(lesser(kWidth * sizeof(Element), 16)) Piece {
  Element values[kWidth];
};

// A thread takes kWidth neighbours in one row. More than one needs contiguous, aligned rows.
template <class T, class Out, int kWidth>
struct Pieces {
  template <class Part>
  struct Reader {
    using Element = typename Part::template Element<T, Out>;
    Piece<Element, kWidth> piece;

    __device__ void load(const GemmParams& gemm, int row, int col) {
      piece = *reinterpret_cast<const Piece<Element, kWidth>*>(
          Part::operand(gemm).template at<Element>(row, col));
    }

    template <class Use>
    __device__ void read(std::nullptr_t, Use&& use) const {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) use(i, widen(piece.values[i]));
    }
  };
};

// out = epilogue(product)
template <class T, class Product, class Out, int kWidth>
__global__ void __launch_bounds__(kFinishThreads)
    finish_epilogue(const __grid_constant__ GemmParams gemm, const Operand product) {
  const uint32_t pieces_per_row = gemm.n / kWidth;
  const uint64_t piece = uint64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  const uint64_t row = piece >> 32 ? piece / pieces_per_row : static_cast<uint32_t>(piece) / pieces_per_row;
  if (row >= gemm.m) return;
  const int col = (piece - row * pieces_per_row) * kWidth;

  const auto sums = *reinterpret_cast<const Piece<Product, kWidth>*>(product.at<Product>(row, col));
  WholeEpilogue<Epilogue<false, std::is_same_v<T, float>>, Pieces<T, Out, kWidth>::template Reader> epilogue;
  epilogue.for_readers(gemm, [&](auto& reader) { reader.load(gemm, row, col); });

  float values[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) values[i] = widen(sums.values[i]);
  epilogue.apply(gemm, Sums<kWidth>{values, values}, nullptr);
  Piece<Out, kWidth> results;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) results.values[i] = narrow<Out>(values[i]);
  *reinterpret_cast<Piece<Out, kWidth>*>(gemm.out.at<Out>(row, col)) = results;
}

template <class T, class Product, class Out>
void finish(const GemmParams& gemm, const Operand& product, bool aligned, cudaStream_t stream) {
  constexpr int kWidth = 16 / sizeof(T);
  const auto kernel =
      aligned ? finish_epilogue<T, Product, Out, kWidth> : finish_epilogue<T, Product, Out, 1>;
  const int64_t pieces = int64_t{gemm.m} * (aligned ? gemm.n / kWidth : gemm.n);
  const cudaLaunchConfig_t config = {dim3(ceil_div(pieces, kFinishThreads)), dim3(kFinishThreads), 0, stream};
  check(cudaLaunchKernelEx(&config, kernel, gemm, product));
}

}  // namespace fv::lt
