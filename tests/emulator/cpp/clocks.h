// Vector clocks over the warps of a cluster. They show a race in shared memory whether or not the schedule
// lets it do harm.
#pragma once

#include <cstdint>
#include <vector>

// One warp's access to some bytes of a word.
struct Visit {
  uint16_t warp, bytes;  // a bit for each byte
  uint32_t time;
  int pc;
};

// For each warp, the time before which all that it did is known to be done.
struct Clock {
  std::vector<uint32_t> times;

  void learn(const Clock& other) {
    if (times.size() < other.times.size()) times.resize(other.times.size());
    for (size_t i = 0; i < other.times.size(); ++i)
      if (times[i] < other.times[i]) times[i] = other.times[i];
  }

  bool follows(const Visit& visit) const { return times[visit.warp] >= visit.time; }
};

// What a barrier hands on: those that have waited for a phase follow all who arrived in it.
struct Handover {
  Clock gathered, published;

  void end_phase() { published = gathered; }
};
