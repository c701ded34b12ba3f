// Asynchronous copies by threads into shared memory, which can take each row from anywhere. TMA cannot.
#pragma once

#include "native_fused/sm90/threads.cuh"

namespace fv {

constexpr int kPieceBytes = 16;

// Copies 16 bytes, or if they are not `inside`, writes zeros and reads nothing.
__device__ __forceinline__ void copy_piece(uint32_t destination, const void* source, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(inside ? kPieceBytes : 0)
               : "memory");
}

__device__ __forceinline__ void copy_float(uint32_t destination, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(destination), "l"(source) : "memory");
}

// Counts as one arrival, once all that this thread has copied so far is there.
__device__ __forceinline__ void arrive_after_copies(Mbarrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address) : "memory");
}

__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace fv
