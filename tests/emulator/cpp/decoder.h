// Gives each instruction its action, once. A new instruction gets a line here.
#pragma once

#include <stdexcept>

#include "barriers.h"
#include "copies.h"
#include "lanes.h"
#include "wgmma.h"

// Empty if the instruction is unknown.
inline Action action_of(Opcode& op, Instruction& in) {
  const auto is = [&](std::initializer_list<const char*> names) {
    for (const char* name : names)
      if (op.name == name) return true;
    return false;
  };
  if (is({"bra", "brx"}) && !in.targets.empty())
    return op.take("idx"), op.take("uni"), in.role = Instruction::kBranch, do_nothing;
  if (is({"ret", "exit"})) return op.take("uni"), in.role = Instruction::kExit, do_nothing;
  if (is({"trap"})) return [](Warp&, Mask) -> Outcome { fault("the kernel trapped"); };
  if (is({"nanosleep"})) return [](Warp& w, Mask) { return after_poll(w); };
  if (is({"prefetch", "prefetchu", "createpolicy"})) return op.modifiers.clear(), do_nothing;
  if (is({"mov"})) return decode_move(op, in);
  if (is({"setp", "set"})) return decode_comparison(op, in);
  if (is({"cvt"})) return decode_conversion(op, in);
  if (is({"testp"})) return decode_class_test(op, in);
  if (is({"st"}) && op.take("async")) return decode_async_store(op, in);
  if (is({"ld", "ldu", "st"})) return decode_load_or_store(op, in);
  if (is({"atom", "red"})) return decode_atomic(op, in);
  if (is({"cvta", "isspacep", "mapa"})) return decode_address(op, in);
  if (is({"shfl", "vote", "match", "redux", "elect"})) return decode_across_lanes(op, in);
  if (is({"activemask"})) return decode_active_mask(op, in);
  if (is({"bar", "barrier"})) return decode_barrier(op, in);
  if (is({"fence", "membar"})) return decode_fence(op, in);
  if (is({"setmaxnreg"})) return decode_register_count(op, in);
  if (is({"griddepcontrol"})) return decode_dependency(op, in);
  if (is({"mbarrier"})) return decode_mbarrier(op, in);
  if (is({"cp"})) return decode_copy(op, in);
  if (is({"ldmatrix", "stmatrix", "movmatrix"})) return decode_matrix_move(op, in);
  if (is({"mma"})) return decode_warp_product(op, in);
  if (is({"wgmma"})) return decode_wgmma(op, in);
  if (op.types.size() != 1) return {};
  return op.types[0].is_float() && !is({"selp"}) ? decode_float(op, in) : decode_integer(op, in);
}

// An unknown instruction fails when it is reached, so a kernel may hold one on a path that is never taken.
inline void decode(Kernel& kernel) {
  if (kernel.is_decoded) return;
  for (Instruction& in : kernel.code) {
    Opcode op(in.opcode);
    try {
      in.action = action_of(op, in);
    } catch (const std::out_of_range&) {  // it lacks an operand or a type that the known forms have
    }
    if (in.action && op.modifiers.empty()) continue;
    in.role = Instruction::kPlain;
    in.action = [&in](Warp&, Mask) -> Outcome {
      fault("the emulator does not know the instruction %s", in.opcode.c_str());
    };
  }
  kernel.is_decoded = true;
}
