// What every kernel library exports. binding.cpp calls it, so kernels never include torch.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#define FV_EXPORT extern "C" __attribute__((visibility("default")))

namespace fv {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Exceptions must not cross the C boundary. Returns null, or a message that lasts until the next failure.
template <class Body>
const char* error_of(Body&& body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string message;
    message = error.what();
    return message.c_str();
  }
}

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace fv

// `function` takes (const Params&, void* const* pointers, void* workspace, cudaStream_t) and throws to fail.
#define FV_DEFINE_LIBRARY(Params, function)                                                   \
  FV_EXPORT size_t fv_params_bytes() { return sizeof(Params); }                               \
  FV_EXPORT const char* fv_launch(const void* params, void* const* pointers, void* workspace, \
                                  cudaStream_t stream) {                                      \
    return fv::error_of(                                                                      \
        [&] { function(*static_cast<const Params*>(params), pointers, workspace, stream); }); \
  }
