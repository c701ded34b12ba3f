// The skeleton of a kernel whose warps have roles.
//
// Shared memory holds a ring of stages. Producers wait until a stage is empty and fill it. Consumers wait
// until it is full, use it and release it. In a cluster, a stage may be filled by several blocks, and is then
// released to each of them.
#pragma once

#include "native_fused/sm90/threads.cuh"

namespace fv {

struct Ring {
  uint32_t first_stage;
  int stage_bytes, stages;
  Mbarrier full, empty;  // one of each for every stage

  __device__ uint32_t address(RingPosition at) const { return first_stage + at.stage * stage_bytes; }

  // For one thread, which must then publish the inits. The counts are of arrivals.
  __device__ __forceinline__ void init(int fillers, int releasers) const {
    for (int i = 0; i < stages; ++i) {
      full[i].init(fillers);
      empty[i].init(releasers);
    }
  }

  __device__ __forceinline__ void wait_until_empty(RingPosition at) const {
    empty[at.stage].wait(at.parity ^ 1);
  }
  __device__ __forceinline__ void wait_until_full(RingPosition at) const { full[at.stage].wait(at.parity); }

  // A producer ends with this, since its block must outlive its neighbours' last arrivals on its barriers.
  __device__ __forceinline__ void drain(RingPosition at, bool has_neighbours) const {
#pragma unroll 1
    for (int i = 0; i < stages && has_neighbours; ++i, at.advance(stages)) wait_until_empty(at);
  }
};

// A block's first warpgroup produces, and hands all but kKept of each thread's registers to the consumers.
// Each role must be one branch of a single if and else.
template <int kConsumerGroups, int kKept>
struct Roles {
  static constexpr int kProducerWarps = 4;
  static constexpr int kThreads = 128 * (1 + kConsumerGroups);
  // Registers come in steps of 8.
  static constexpr int kConsumerRegisters =
      (65536 / kThreads / 8 * 8 * (1 + kConsumerGroups) - kKept) / kConsumerGroups / 8 * 8;

  // A lone consumer has registers enough.
  static __device__ __forceinline__ void become_producer() {
    if constexpr (kConsumerGroups > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kKept));
  }

  static __device__ __forceinline__ void become_consumer() {
    if constexpr (kConsumerGroups > 1)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
  }
};

}  // namespace fv
