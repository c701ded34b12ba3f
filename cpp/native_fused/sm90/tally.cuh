// Counts the blocks that have finished a piece of work, in global memory that nobody has cleared.
//
// A word is a count only while its upper 54 bits hold a tag. Whoever finds anything else there starts it at
// zero, and the last block to arrive wipes the tag, so no launch leaves one behind. Other data would have to
// match all 54 bits. They spell NaNs, in 16, 32 and 64 bits, that no arithmetic gives.
#pragma once

namespace fv {

struct Tally {
  using Word = unsigned long long;
  static constexpr Word kTag = 0xfff5'7fa9'ffb3'7c00;
  static constexpr int kMostBlocks = 1023;

  Word* word;

  // One thread of each block calls this, and later `arrive`. Neither waits for another block.
  __device__ void join() const {
    const Word found = atomicCAS(word, 0, kTag);
    // If this second exchange fails, another block has made it.
    if (found != 0 && found - kTag > kMostBlocks) atomicCAS(word, found, kTag);
  }

  // True for the last of the blocks, which then sees all that the others wrote before they arrived.
  __device__ bool arrive(int blocks) const {
    Word before;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(word) : "memory");
    if (before - kTag != blocks - 1) return false;
    *word = 0;
    return true;
  }
};

}  // namespace fv
