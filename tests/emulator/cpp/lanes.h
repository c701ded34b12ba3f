// Instructions that pass values among the lanes of a warp.
#pragma once

#include "loads.h"

// What a lane gets from one that takes no part: a NaN in 32 and in 16 bits.
constexpr uint64_t kUndefined = ~0ull;

inline Mask members_of(Warp& w, int lane, const Instruction& in, Mask lanes) {
  const Mask members = w[in.members][lane];
  if (!(members >> lane & 1)) fault("lane %d is not in its own member mask, %#x", lane, members);
  return members & lanes;
}

// `result` gets a lane and the lanes that it acts with, and may set that lane's predicate.
template <class Result>
Action across_lanes(Instruction& in, Result result) {
  in.members = in.reg(in.operands.size() - 1);
  const int out = in.reg(0), flag = in.operands[0].registers.size() > 1 ? in.reg(0, 1) : 0;
  return [=, &in](Warp& w, Mask lanes) {
    Row results;
    for (int i : Lanes{lanes}) results[i] = result(w, i, members_of(w, i, in, lanes), w[flag][i]);
    for (int i : Lanes{lanes}) w[out][i] = results[i];
    return kNext;
  };
}

inline Action decode_across_lanes(Opcode& op, Instruction& in) {
  if (!op.take("sync")) return {};
  const int a = in.reg(1);
  if (op.name == "elect") {
    return across_lanes(in, [](Warp&, int lane, Mask members, uint64_t& flag) {
      flag = lane == *Lanes{members};
      return *Lanes{members};
    });
  }
  if (op.name == "shfl") {
    const int mode = op.choose({"up", "down", "bfly", "idx"}), b = in.reg(2), c = in.reg(3);
    return across_lanes(in, [=](Warp& w, int lane, Mask members, uint64_t& flag) {
      const int step = w[b][lane] & 31, segment = w[c][lane] >> 8 & 31, first = lane & segment;
      const int limit = first | (w[c][lane] & 31 & ~segment);
      const int from = mode == 0   ? lane - step
                       : mode == 1 ? lane + step
                       : mode == 2 ? lane ^ step
                                   : first | (step & ~segment);
      flag = mode == 0 ? from >= limit : from <= limit;
      return !flag ? w[a][lane] : members >> from & 1 ? w[a][from] : kUndefined;
    });
  }
  if (op.name == "vote") {
    const int mode = op.choose({"all", "any", "uni", "ballot"});
    const bool is_negated = in.operands[1].is_negated;
    return across_lanes(in, [=](Warp& w, int, Mask members, uint64_t&) -> uint64_t {
      Mask votes = 0;
      for (int i : Lanes{members}) votes |= Mask((w[a][i] & 1) != is_negated) << i;
      return mode == 0   ? votes == members
             : mode == 1 ? votes != 0
             : mode == 2 ? votes == 0 || votes == members
                         : votes;
    });
  }
  if (op.name == "match") {
    const bool needs_all = op.choose({"any", "all"}) == 1;
    const Type type = op.types.at(0);
    return across_lanes(in, [=](Warp& w, int lane, Mask members, uint64_t& flag) {
      Mask same = 0;
      for (int i : Lanes{members}) same |= Mask(type.extend(w[a][i] ^ w[a][lane]) == 0) << i;
      flag = same == members;
      return needs_all && !flag ? 0 : same;
    });
  }
  const Combiner combine(op);
  if (combine.operation < 0) return {};
  return across_lanes(in, [=](Warp& w, int, Mask members, uint64_t&) {
    uint64_t result = w[a][*Lanes{members}];
    for (int i : Lanes{members & (members - 1)}) result = combine(result, w[a][i]);
    return result;
  });
}

inline Action decode_active_mask(Opcode&, const Instruction& in) {
  return [out = in.reg(0)](Warp& w, Mask lanes) {
    for (int i : Lanes{lanes}) w[out][i] = lanes;
    return kNext;
  };
}
