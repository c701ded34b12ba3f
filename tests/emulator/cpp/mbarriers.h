// Barriers in shared memory, which count arrivals and bytes.
#pragma once

#include "opcode.h"

// The state is kept beside the memory, which holds this mark so that a stray write shows.
constexpr uint64_t kMbarrierMark = 0xffffbaa1ffffbaa1;
constexpr int kMostCounted = (1 << 20) - 1;

inline Mbarrier& mbarrier_at(SharedPlace place) {
  const auto found = place.block->mbarriers.find(place.offset);
  const uint32_t offset = place.offset - kReservedShared;
  if (found == place.block->mbarriers.end()) fault("the mbarrier at offset %u is not initialised", offset);
  if (memcmp(place.data(), &kMbarrierMark, 8) != 0)
    fault("the mbarrier at offset %u was overwritten", offset);
  return found->second;
}

inline SharedPlace mbarrier_place(Warp& w, int lane, Space space, const Operand& address) {
  return shared_place(w, space == kGeneric ? kClusterShared : space, address_in(w, lane, address), 8, 8);
}

// Bytes that are expected count upwards, and bytes that have landed downwards.
inline void count_on(Mbarrier& barrier, int arrivals, int bytes) {
  if (arrivals > barrier.pending)
    fault("too many arrivals at an mbarrier: its phase has had all %d, and waits for %d bytes",
          barrier.expected, barrier.bytes);
  barrier.pending -= arrivals;
  barrier.bytes += bytes;
  if (std::abs(barrier.bytes) > kMostCounted) fault("an mbarrier cannot count %d bytes", barrier.bytes);
  if (barrier.pending != 0 || barrier.bytes != 0) return;
  barrier.pending = barrier.expected, ++barrier.phase, barrier.is_awaited = false;
  barrier.handover.end_phase();
}

inline Action decode_mbarrier_wait(Opcode& op, const Instruction& in, Space space) {
  const bool by_parity = op.take("parity");
  return [=, &in, out = in.reg(0), phase = in.reg(2)](Warp& w, Mask lanes) {
    Outcome outcome = kNext;
    for (int i : Lanes{lanes}) {
      const SharedPlace place = mbarrier_place(w, i, space, in.operands[1]);
      Mbarrier& barrier = mbarrier_at(place);
      if (by_parity && uint32_t(w[phase][i]) > 1)
        fault("a parity must be 0 or 1, got %u", uint32_t(w[phase][i]));
      w[out][i] = (barrier.phase ^ w[phase][i]) & 1;
      if (w[out][i]) w.clock.learn(barrier.handover.published);
      if (!w[out][i]) barrier.is_awaited = true, w.awaited_mbarrier = place.offset, outcome = kPolled;
    }
    return outcome;
  };
}

inline Action decode_mbarrier(Opcode& op, const Instruction& in) {
  const Space space = op.take_space();
  op.take_ordering();
  if (op.choose({"try_wait", "test_wait"}) >= 0) return decode_mbarrier_wait(op, in, space);
  enum { kInit, kInvalidate, kArrive, kDrop, kExpect, kComplete };
  const int what = op.choose({"init", "inval", "arrive", "arrive_drop", "expect_tx", "complete_tx"});
  if (what < 0) return {};
  const bool arrives = what == kArrive || what == kDrop, expects = what == kExpect || op.take("expect_tx");
  const int amount = int(in.operands.size()) > 1 + arrives ? in.reg(1 + arrives) : -1;
  return [=, &in](Warp& w, Mask lanes) {
    for (int i : Lanes{lanes}) {
      const SharedPlace place = mbarrier_place(w, i, space, in.operands[arrives]);
      const int count = amount < 0 ? 1 : w[amount][i];
      if (count < (what == kInit) || count > kMostCounted) fault("an mbarrier cannot count %d", count);
      if (what == kInit) {
        place.block->mbarriers[place.offset] = {count, count};
        memcpy(place.data(), &kMbarrierMark, 8);
        continue;
      }
      Mbarrier& barrier = mbarrier_at(place);
      const int arrivals = !arrives ? 0 : expects ? 1 : count;
      if (arrives) w[in.reg(0)][i] = barrier.phase, w.arrive_at(barrier.handover);
      if (what == kDrop) barrier.expected -= arrivals;
      if (what == kInvalidate) memset(place.data(), kPoison, 8);
      count_on(barrier, arrivals, expects ? count : what == kComplete ? -count : 0);
    }
    ++w.grid->changes;
    return arrives ? kYield : kNext;
  };
}
