// Integer and bit instructions, moves, selections and comparisons.
#pragma once

#include "opcode.h"

// Gets operands that are extended to 64 bits by their types.
using IntegerFunction = uint64_t (*)(Type type, uint64_t a, uint64_t b, uint64_t c, uint64_t d);

inline bool is_less(Type type, uint64_t a, uint64_t b) {
  return type.kind == kSigned ? int64_t(a) < int64_t(b) : a < b;
}
inline uint64_t low_bits(uint64_t count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

inline uint64_t high_product(Type type, uint64_t a, uint64_t b) {
  return (type.kind == kSigned ? __uint128_t(__int128(int64_t(a)) * int64_t(b)) : __uint128_t(a) * b) >>
         type.bits;
}

inline uint64_t quotient(Type type, uint64_t a, uint64_t b) {
  if (b == 0) return ~0ull;
  return type.kind != kSigned ? a / b : int64_t(b) == -1 ? -a : int64_t(a) / int64_t(b);
}

inline uint64_t shifted_right(Type type, uint64_t a, uint64_t count) {
  if (type.kind == kSigned) return int64_t(a) >> (count > 63 ? 63 : count);
  return count > 63 ? 0 : a >> count;
}

inline uint64_t bit_field(Type type, uint64_t a, uint64_t start, uint64_t length) {
  return length == 0 ? 0
                     : Type{type.kind, int(length > 64 ? 64 : length)}.extend(shifted_right(type, a, start));
}

inline int highest_bit(Type type, uint64_t a) {
  if (is_less(type, a, 0)) a = ~a;
  return a == 0 ? -1 : 63 - __builtin_clzll(a);
}

inline uint64_t permuted(uint64_t bytes, uint64_t selectors) {
  uint64_t result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const int8_t byte = bytes >> 8 * (selectors & 7);
    result |= uint64_t(uint8_t(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

inline uint64_t looked_up(uint64_t a, uint64_t b, uint64_t c, uint64_t table) {
  uint64_t result = 0;
  for (int i = 0; i < 8; ++i)
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}

inline uint64_t reversed(uint64_t a, int bits) {
  uint64_t result = 0;
  for (int i = 0; i < bits; ++i) result |= (a >> i & 1) << (bits - 1 - i);
  return result;
}

// By the opcode without its type.
inline IntegerFunction integer_function(const std::string& name) {
#define IS(opcode, result) \
  if (name == opcode)      \
  return [](Type t, uint64_t a, uint64_t b, uint64_t c, uint64_t d) -> uint64_t { return result; }
  IS("add", a + b);
  IS("sub", a - b);
  IS("mul.lo" || name == "mul.wide", a * b);
  IS("mad.lo" || name == "mad.wide", a * b + c);
  IS("mul.hi", high_product(t, a, b));
  IS("mad.hi", high_product(t, a, b) + c);
  IS("div", quotient(t, a, b));
  IS("rem", b == 0 ? ~0ull : a - quotient(t, a, b) * b);
  IS("neg", -a);
  IS("abs", is_less(t, a, 0) ? -a : a);
  IS("min", is_less(t, a, b) ? a : b);
  IS("max", is_less(t, a, b) ? b : a);
  IS("min.relu", is_less(t, a, 0) || is_less(t, b, 0) ? 0 : a < b ? a : b);
  IS("max.relu", is_less(t, a, b) ? (is_less(t, b, 0) ? 0 : b) : is_less(t, a, 0) ? 0 : a);
  IS("and", a & b);
  IS("or", a | b);
  IS("xor", a ^ b);
  IS("not", ~a);
  IS("cnot", a == 0);
  IS("lop3", looked_up(a, b, c, d));
  IS("selp", c & 1 ? a : b);
  IS("shl", b > 63 ? 0 : a << b);
  IS("shr", shifted_right(t, a, b));
  IS("shf.l.wrap", (b << 32 | a) << (c & 31) >> 32);
  IS("shf.r.wrap", (b << 32 | a) >> (c & 31));
  IS("shf.l.clamp", (b << 32 | a) << (c > 32 ? 32 : c) >> 32);
  IS("shf.r.clamp", (b << 32 | a) >> (c > 32 ? 32 : c));
  IS("popc", __builtin_popcountll(a));
  IS("clz", t.bits - 1 - highest_bit(t, a));
  IS("bfind", highest_bit(t, a));
  IS("bfind.shiftamt", highest_bit(t, a) < 0 ? -1 : t.bits - 1 - highest_bit(t, a));
  IS("brev", reversed(a, t.bits));
  IS("bfe", bit_field(t, a, b & 255, c & 255));
  IS("bfi", (c & 255) > 63 ? b : b ^ ((b ^ a << (c & 255)) & low_bits(d & 255) << (c & 255)));
  IS("bmsk.clamp", a > 31 ? 0 : low_bits(b) << a);
  IS("prmt", permuted(b << 32 | a, c));
#undef IS
  return nullptr;
}

inline Action decode_integer(Opcode& op, const Instruction& in) {
  std::string name = op.name;
  for (const std::string& modifier : op.modifiers) name += "." + modifier;
  const IntegerFunction function = integer_function(name);
  if (!function) return {};
  const Type type = op.types.at(0), third = op.take("wide") ? type.widened() : type;
  const Type second = name == "shl" || name == "shr" ? Type{kUnsigned, 32} : type;
  op.modifiers.clear();
  int regs[5] = {}, flips[5] = {};
  for (size_t i = 0; i < in.operands.size() && i < 5; ++i)
    regs[i] = in.reg(i), flips[i] = in.operands[i].is_negated;
  return [=](Warp& w, Mask lanes) {
    Row &out = w[regs[0]], &a = w[regs[1]], &b = w[regs[2]], &c = w[regs[3]], &d = w[regs[4]];
    for (int i : Lanes{lanes})
      out[i] = function(type, type.extend(a[i] ^ flips[1]), second.extend(b[i] ^ flips[2]),
                        third.extend(c[i] ^ flips[3]), d[i]);
    return kNext;
  };
}

inline Action decode_move(Opcode& op, Instruction& in) {
  const Operand &to = in.operands.at(0), &from = in.operands.at(1);
  const int out = in.reg(0), source = in.reg(1), bits = op.types.at(0).bits;
  if (to.registers.size() == 1 && from.registers.size() == 1) {
    in.role = Instruction::kMove;
    const int64_t offset = from.offset;
    return [=](Warp& w, Mask lanes) {
      for (int i : Lanes{lanes}) w[out][i] = w[source][i] + offset;
      return kNext;
    };
  }
  const int step = bits / (to.registers.size() * from.registers.size());
  return [=, &to, &from](Warp& w, Mask lanes) {
    for (int i : Lanes{lanes}) {
      uint64_t whole = from.is_vector ? 0 : w[source][i];
      for (size_t part = 0; from.is_vector && part < from.registers.size(); ++part)
        whole |= (w[from.registers[part]][i] & low_bits(step)) << part * step;
      for (size_t part = 0; part < to.registers.size(); ++part)
        w[to.registers[part]][i] = whole >> part * step;
    }
    return kNext;
  };
}

// setp and set.
inline Action decode_comparison(Opcode& op, const Instruction& in) {
  // The bits of an entry are its answers for less, equal, greater and unordered.
  static const int kAnswers[] = {2, 5, 1, 3, 4, 6, 1, 3, 4, 6, 10, 13, 9, 11, 12, 14, 7, 8};
  const int test = op.choose({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs", "equ", "neu", "ltu",
                              "leu", "gtu", "geu", "num", "nan"});
  if (test < 0 || op.types.empty()) return {};
  const int answers = kAnswers[test], join = op.choose({"and", "or", "xor"});
  const Type type = op.types.back(), result = op.name == "set" ? op.types[0] : Type{kUnsigned, 1};
  const bool flushes = op.take("ftz"), is_flipped = join >= 0 && in.operands.at(3).is_negated;
  const int first = in.reg(0), second = in.operands[0].registers.size() > 1 ? in.reg(0, 1) : 0;
  const int a = in.reg(1), b = in.reg(2), c = join < 0 ? 0 : in.reg(3),
            width = result.bits * result.count / type.count;
  const uint64_t yes = result.is_float() ? from_double(result.kind, 1) : low_bits(width);
  return [=](Warp& w, Mask lanes) {
    for (int i : Lanes{lanes}) {
      const auto holds = [&](int shift) {
        const uint64_t x = type.extend(w[a][i]) >> shift, y = type.extend(w[b][i]) >> shift;
        if (!type.is_float()) return answers >> (is_less(type, x, y) ? 0 : x == y ? 1 : 2) & 1;
        const double u = flushed(to_double(type.kind, x), type, flushes),
                     v = flushed(to_double(type.kind, y), type, flushes);
        return answers >> (u < v ? 0 : u == v ? 1 : u > v ? 2 : 3) & 1;
      };
      const bool other = (w[c][i] & 1) != is_flipped, low = holds(0),
                 high = type.count == 2 ? holds(16) : !low;
      const auto joined = [&](bool x) {
        return join < 0 ? x : join == 0 ? x && other : join == 1 ? x || other : x != other;
      };
      w[second][i] = joined(high);
      w[first][i] = joined(low) * yes | (type.count == 2 && joined(high) ? yes << 16 : 0);
    }
    return kNext;
  };
}
