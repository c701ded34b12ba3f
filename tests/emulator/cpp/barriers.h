// Named barriers, the cluster's barrier, and the other instructions at which a warp waits.
#pragma once

#include "opcode.h"

inline void open_if_full(const Block& block, NamedBarrier& barrier) {
  if (barrier.arrived == 0 || barrier.arrived < (barrier.expected ? barrier.expected : 32 * block.live_warps))
    return;
  barrier = {0, 0, barrier.phase + 1, 0, 0, barrier.votes, barrier.voters, barrier.handover};
  barrier.handover.end_phase();
}

inline void open_if_full(Cluster& cluster) {
  if (cluster.arrived > 0 && cluster.arrived == cluster.live_threads)
    cluster.arrived = 0, ++cluster.phase, cluster.handover.end_phase();
}

inline Action decode_cluster_barrier(Opcode& op, Instruction& in) {
  const bool waits = op.choose({"arrive", "wait"}) == 1;
  op.take_ordering();
  in.needs_whole_warp = op.take("aligned");
  return [=](Warp& w, Mask lanes) {
    Cluster& cluster = *w.block->cluster;
    for (int i : Lanes{lanes}) {
      const Thread& thread = w.threads[w.lane = i];
      if (thread.has_arrived_in_cluster != waits)
        fault("arrivals and waits at the cluster's barrier must alternate");
      if (waits && thread.cluster_phase == cluster.phase) return kBlocked;
    }
    for (int i : Lanes{lanes})
      w.threads[i].has_arrived_in_cluster = !waits, w.threads[i].cluster_phase = cluster.phase;
    waits ? w.clock.learn(cluster.handover.published) : w.arrive_at(cluster.handover);
    if (!waits) cluster.arrived += __builtin_popcount(lanes);
    open_if_full(cluster);
    ++w.grid->changes;
    return waits ? kNext : kYield;
  };
}

inline Action decode_barrier(Opcode& op, Instruction& in) {
  if (op.take("cluster")) return decode_cluster_barrier(op, in);
  if (op.take("warp") && op.take("sync")) {
    in.role = Instruction::kWarpSync;
    in.members = in.reg(0);
    return do_nothing;
  }
  op.take("cta"), op.take("aligned");
  in.needs_whole_warp = true;
  const int mode = op.choose({"arrive", "sync", "red"}), reduction = op.choose({"popc", "and", "or"});
  const bool waits = mode > 0, reduces = mode == 2;
  const int id = in.reg(reduces),
            count = int(in.operands.size()) > 1 + 2 * reduces ? in.reg(1 + reduces) : -1;
  return [=, &in](Warp& w, Mask lanes) {
    const uint32_t number = uniform(w, lanes, id), expected = count < 0 ? 0 : uniform(w, lanes, count);
    if (number >= 16 || expected % 32 != 0) fault("there is no barrier %u for %u threads", number, expected);
    NamedBarrier& barrier = w.block->barriers[number];
    if (w.barrier_phase < 0) {
      const auto threads = [&](int given) { return given ? given : 32 * int(w.block->warps.size()); };
      if (barrier.arrived > 0 && threads(barrier.expected) != threads(expected))
        fault("barrier %u is used for %d and for %d threads at once", number, threads(barrier.expected),
              threads(expected));
      if (waits) w.barrier_phase = barrier.phase;
      barrier.expected = expected;
      barrier.arrived += 32;
      w.arrive_at(barrier.handover);
      for (int i : Lanes{reduces ? lanes : 0})
        ++barrier.voters,
            barrier.votes += (w[in.operands.back().registers[0]][i] & 1) != in.operands.back().is_negated;
      open_if_full(*w.block, barrier);
      ++w.grid->changes;
      if (!waits) return kYield;
    }
    if (w.barrier_phase == barrier.phase) return kBlocked;
    w.barrier_phase = -1;
    w.clock.learn(barrier.handover.published);
    const int votes = barrier.last_votes;
    for (int i : Lanes{reduces ? lanes : 0})
      w[in.reg(0)][i] = reduction == 0 ? votes : reduction == 1 ? votes == barrier.last_voters : votes > 0;
    ++w.grid->changes;
    return kNext;
  };
}

// A warp that asks for more registers waits until others of its block have given them up.
inline Action decode_register_count(Opcode& op, Instruction& in) {
  const bool grows = op.choose({"dec", "inc"}) == 1;
  in.needs_whole_warp = op.take("sync") && op.take("aligned");
  return [=, reg = in.reg(0)](Warp& w, Mask lanes) {
    const int count = uniform(w, lanes, reg), more = count - w.register_count;
    if (count % 8 != 0 || count < 24 || count > 256 || (grows ? more < 0 : more > 0))
      fault("a thread cannot %s from %d registers to %d", grows ? "grow" : "shrink", w.register_count, count);
    if (more > w.block->free_registers) return kBlocked;
    w.block->free_registers -= more;
    w.register_count = count;
    ++w.grid->changes;
    return kNext;
  };
}

// Unless the schedule is early, the previous kernel ends only when no warp can go on without that.
inline Action decode_dependency(Opcode& op, Instruction&) {
  if (op.choose({"launch_dependents", "wait"}) == 0)
    return [](Warp& w, Mask) { return let_next_kernel_start(*w.grid, *w.block), kNext; };
  return [](Warp& w, Mask) {
    Cluster& cluster = *w.block->cluster;
    cluster.awaits_previous_kernel = true;
    cluster.has_previous_kernel_ended |= w.grid->schedule == kEarly;
    return cluster.has_previous_kernel_ended ? (++w.grid->changes, kNext) : kBlocked;
  };
}

inline Action decode_fence(Opcode& op, Instruction&) {
  const bool covers_shared = op.take("proxy") && op.take("async") && !op.take("global");
  op.modifiers.clear();
  if (!covers_shared) return do_nothing;
  return [](Warp& w, Mask) { return ++w.block->fences, kNext; };
}
