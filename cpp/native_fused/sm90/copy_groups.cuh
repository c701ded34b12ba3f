// Groups of a thread's asynchronous copies, for a warp that fills its own stages and so needs no barrier.
#pragma once

#include "native_fused/sm90/gather.cuh"
#include "native_fused/sm90/tma.cuh"

namespace fv {

// As copy_piece, for data that L2 may drop first.
__device__ __forceinline__ void copy_piece_once(uint32_t destination, const void* source, bool inside) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(destination),
               "l"(source), "r"(inside ? kPieceBytes : 0), "l"(static_cast<uint64_t>(Eviction::kFirst))
               : "memory");
}

// Closes a group, which may be empty.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all of this thread's groups are there but the latest kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace fv
