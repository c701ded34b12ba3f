// Groups of a thread's asynchronous copies, for a warp that fills its own stages and so needs no barrier.
#pragma once

#include "native_fused/sm90/gather.cuh"

namespace fv {

// Closes a group, which may be empty.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all of this thread's groups are there but the latest kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace fv
