// What every kernel library exports. binding.cpp calls it, so kernels never include torch.
//
// Kernels also do without <string>, <atomic>, <algorithm> and CUDA's 16-bit headers. Together those take as
// long to compile as a kernel does, and there are well over a hundred libraries.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>

#define FV_EXPORT extern "C" __attribute__((visibility("default")))

namespace fv {

struct Failure {
  char message[256];
};

template <class... Values>
[[noreturn]] void fail(const char* format, Values... values) {
  Failure failure;
  std::snprintf(failure.message, sizeof(failure.message), format, values...);
  throw failure;
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) fail("%s", cudaGetErrorString(status));
}

// Exceptions must not cross the C boundary. Returns null, or a message that lasts until the next failure.
template <class Body>
const char* error_of(Body&& body) {
  try {
    body();
    return nullptr;
  } catch (const Failure& failure) {
    thread_local Failure last;
    last = failure;
    return last.message;
  }
}

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int lesser(int a, int b) { return a < b ? a : b; }

}  // namespace fv

// `function` takes (const Params&, void* workspace, cudaStream_t), and calls fail() if it cannot launch.
// The binding has written each tensor's address into the field of Params that Python named for it.
#define FV_DEFINE_LIBRARY(Params, function)                                                         \
  FV_EXPORT size_t fv_params_bytes() { return sizeof(Params); }                                     \
  FV_EXPORT const char* fv_launch(const void* params, void* workspace, cudaStream_t stream) {       \
    return fv::error_of([&] { function(*static_cast<const Params*>(params), workspace, stream); }); \
  }
