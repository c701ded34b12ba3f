// Runs one warp for a turn. Of lanes that have diverged, those at the earliest instruction go first, which
// brings them together again.
#pragma once

#include "decoder.h"

constexpr uint64_t kMostSteps = 10'000'000;

inline std::string name_of(const Warp& w) {
  return text("block (%u, %u, %u), warp %d", w.block->id[0], w.block->id[1], w.block->id[2], w.index);
}

inline void add_strand(Warp& w, Strand strand) {
  if (strand.lanes == 0) return;
  auto at = w.strands.begin();
  while (at != w.strands.end() && at->pc < strand.pc) ++at;
  if (at != w.strands.end() && at->pc == strand.pc) {
    *at = {strand.pc, at->lanes | strand.lanes, at->is_parked && strand.is_parked};
  } else {
    w.strands.insert(at, strand);
  }
}

inline void end_block(Block& block) {
  for (Warp& w : block.warps) {
    for (BulkStore& store : w.stores) {
      if (store.data.size() < store.pieces.size())
        fault("the block exits while a bulk store still reads its shared memory");
      write_target(store);
    }
  }
}

inline void exit_lanes(Warp& w, Mask lanes) {
  Block& block = *w.block;
  Cluster& cluster = *block.cluster;
  for (int i : Lanes{lanes}) {
    --cluster.live_threads;
    cluster.arrived -= w.threads[i].has_arrived_in_cluster && w.threads[i].cluster_phase == cluster.phase;
  }
  open_if_full(cluster);
  ++w.grid->changes;
  for (Strand& strand : w.strands) strand.is_parked = false;
  if ((w.alive &= ~lanes) != 0) return;
  block.free_registers += w.register_count;
  if (--block.live_warps == 0) let_next_kernel_start(*w.grid, block), end_block(block);
  for (NamedBarrier& barrier : block.barriers) open_if_full(block, barrier);
}

// The lanes that must join these before the instruction can run.
inline Mask missing_lanes(Warp& w, const Instruction& in, Mask present, Mask active) {
  Mask needed = in.needs_whole_warp ? kAllLanes : 0;
  for (int i : Lanes{in.members < 0 ? 0 : active}) needed |= w[in.members][i];
  return needed & w.alive & ~present;
}

// Lanes may meet at different copies of __syncwarp.
inline bool pass_warp_sync(Warp& w, Mask missing) {
  std::vector<Strand> strands = w.strands;
  for (Strand& strand : strands) {
    if (!(strand.lanes & missing) || w.grid->kernel->code[strand.pc].role != Instruction::kWarpSync) continue;
    missing &= ~strand.lanes;
    strand = {strand.pc + 1, strand.lanes};
  }
  if (missing) return false;
  w.strands.clear();
  for (const Strand& strand : strands) add_strand(w, strand);
  return true;
}

// Runs the strand's instruction, and puts its lanes back where they go next.
inline Outcome step(Warp& w, Strand strand) {
  const Instruction& in = w.grid->kernel->code[w.pc = strand.pc];
  w.lane = -1, w.is_racing = in.is_racing;
  Mask active = strand.lanes;
  for (int i : Lanes{in.guard < 0 ? 0 : active})
    active ^= Mask((w[in.guard][i] & 1) == in.is_guard_negated) << i;
  Outcome outcome = kNext;
  if (active == 0) {
  } else if (in.role == Instruction::kBranch) {
    if (in.operands.size() == 1) add_strand(w, {in.targets[0], active});
    for (int i : Lanes{in.operands.size() == 1 ? 0 : active}) {
      if (uint32_t(w[in.reg(0)][i]) >= in.targets.size()) fault("a branch's index is outside its table");
      add_strand(w, {in.targets[uint32_t(w[in.reg(0)][i])], 1u << i});
    }
    strand.lanes &= ~active;
  } else if (in.role == Instruction::kExit) {
    exit_lanes(w, active);
    strand.lanes &= ~active;
  } else if (const Mask missing = strand.lanes == w.alive ? 0 : missing_lanes(w, in, strand.lanes, active)) {
    if (in.role != Instruction::kWarpSync || !pass_warp_sync(w, missing)) outcome = kBlocked;
  } else {
    if (w.latest_group > w.ended_groups && in.role != Instruction::kProduct) check_claims(w, in, active);
    outcome = in.action(w, active);
  }
  if (outcome == kPolled) w.polled_pc = strand.pc;
  add_strand(w, {strand.pc + (outcome != kBlocked), strand.lanes, outcome == kBlocked || outcome == kPolled});
  return outcome;
}

inline void run_turn(Warp& w, int steps) {
  for (Strand& strand : w.strands) strand.is_parked = false;
  try {
    for (int done = 0; done < steps; ++done) {
      auto next = w.strands.begin();
      while (next != w.strands.end() && next->is_parked) ++next;
      if (next == w.strands.end()) {
        w.steps += done > 8 ? done : 0;  // waiting is free
        return;
      }
      const Strand strand = *next;
      w.strands.erase(next);
      if (step(w, strand) == kYield) steps = done + 1;
    }
    ++w.grid->changes;
    if ((w.steps += steps) > kMostSteps) fault("endless loop: the warp has run %lu instructions", kMostSteps);
  } catch (Fault& failure) {
    failure.message += "\n  in " + w.grid->place_of(w.pc) + "\n  by " + name_of(w);
    if (w.lane >= 0) failure.message += text(", lane %d", w.lane);
    throw;
  }
}
