// What lasts for one call of a library, which may launch several kernels.
#pragma once

#include "program.h"

enum Schedule { kLate, kEarly, kRandom };

constexpr uint64_t kLargestFollowed = 1 << 28;  // in bytes: a larger tensor's writers are not noted

struct Tensor : Range {
  // For each byte, the number of the launch that last wrote it. Empty if none has written any.
  std::vector<uint8_t> writers;
  bool is_settled = false;  // the kernel before the call does not write it
};

// Launches count from 1. Number 0 stands for the kernel before the call, which may have written anything.
struct Call {
  int sm_count = 132;
  Schedule schedule = kLate;
  uint64_t seed = 0;
  std::vector<Tensor> tensors;  // all that it may touch
  int launch = 0;
  int first_unfinished = 0;  // when the current launch starts
};
