// Loads, stores, atomics and the arithmetic of address spaces.
#pragma once

#include "floats.h"

inline Action decode_load_or_store(Opcode& op, Instruction& in) {
  const Access access = op.name == "st" ? kWrite : kRead;
  const Space space = op.take_space();
  const bool is_volatile = op.take("volatile");
  in.is_racing = op.take_ordering();
  const bool may_poll = (is_volatile || in.is_racing) && access == kRead;
  op.choose({"v2", "v4"});
  const Type type = op.types.at(0);
  const Operand &address = in.operands.at(access == kRead), &values = in.operands.at(access == kWrite);
  const int bytes = type.bytes(), total = bytes * values.registers.size();
  return [=, &address, &values](Warp& w, Mask lanes) {
    for (int i : Lanes{lanes}) {
      uint8_t* data = memory_at(w, i, space, address_in(w, i, address), total, access);
      for (int reg : values.registers) {
        uint64_t value = 0;
        access == kWrite ? memcpy(data, &w[reg][i], bytes) : memcpy(&value, data, bytes);
        if (access == kRead) w[reg][i] = type.extend(value);
        data += bytes;
      }
    }
    w.grid->changes += access == kWrite && space != kLocal;
    return may_poll ? after_poll(w) : kNext;
  };
}

// What an atomic or a reduction makes of the old value.
struct Combiner {
  Type type;
  int operation;

  explicit Combiner(Opcode& op)
      : type(op.types.at(0)),
        operation(op.choose({"add", "min", "max", "and", "or", "xor", "exch", "inc", "dec", "cas"})) {}

  bool compares() const { return operation == 9; }

  uint64_t operator()(uint64_t old, uint64_t b, uint64_t c = 0) const {
    old = type.extend(old), b = type.extend(b);
    if (type.is_float() && operation < 3) {
      uint64_t result = 0;
      for (int shift = 0; shift < type.bits * type.count; shift += type.bits) {
        const double x = to_double(type.kind, old >> shift), y = to_double(type.kind, b >> shift);
        result |= from_double(type.kind, operation == 0   ? x + y
                                         : operation == 1 ? lesser(x, y)
                                                          : greater(x, y))
                  << shift;
      }
      return result;
    }
    const bool is_below = is_less(type, old, b);
    const uint64_t results[] = {old + b,
                                is_below ? old : b,
                                is_below ? b : old,
                                old & b,
                                old | b,
                                old ^ b,
                                b,
                                old >= b ? 0 : old + 1,
                                old == 0 || old > b ? b : old - 1,
                                old == b ? c : old};
    return results[operation];
  }
};

inline Action decode_atomic(Opcode& op, Instruction& in) {
  in.is_racing = true;
  const Space space = op.take_space();
  op.take_ordering(), op.take("noftz"), op.choose({"v2", "v4"});
  const Combiner combine(op);
  if (combine.operation < 0) return {};
  const bool returns = op.name == "atom";
  const int bytes = combine.type.bytes(), other = combine.compares() ? in.reg(3) : 0;
  return [=, &in](Warp& w, Mask lanes) {
    const std::vector<int>& values = in.operands[returns + 1].registers;
    for (int i : Lanes{lanes}) {
      uint8_t* data =
          memory_at(w, i, space, address_in(w, i, in.operands[returns]), bytes * values.size(), kWrite);
      for (size_t n = 0; n < values.size(); ++n, data += bytes) {
        uint64_t old = 0;
        memcpy(&old, data, bytes);
        const uint64_t result = combine(old, w[values[n]][i], w[other][i]);
        w.grid->changes += memcmp(data, &result, bytes) != 0;
        memcpy(data, &result, bytes);
        if (returns) w[in.reg(0, n)][i] = old;
      }
    }
    return after_poll(w) == kPolled ? kPolled : kYield;
  };
}

// cvta, isspacep and mapa.
inline Action decode_address(Opcode& op, const Instruction& in) {
  const bool leaves_generic = op.take("to"), tests = op.name == "isspacep", maps = op.name == "mapa";
  const Space space = op.take_space();
  const int out = in.reg(0), rank = maps ? in.reg(2) : 0;
  const uint64_t window = window_of(space),
                 bits = space == kShared || space == kClusterShared ? 0xffffffff : ~0ull;
  return [=, &in](Warp& w, Mask lanes) {
    for (int i : Lanes{lanes}) {
      const uint64_t address = address_in(w, i, in.operands[1]);
      if (maps) {
        w[out][i] = (address & ~(0xffull << kRankShift)) | (w[rank][i] & 0xff) << kRankShift;
      } else if (tests) {
        w[out][i] = window_of(space_of(address)) == window;
      } else {
        w[out][i] = leaves_generic ? address - window : (address & bits) + window;
      }
    }
    return kNext;
  };
}
