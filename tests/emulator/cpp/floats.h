// Floating-point instructions and conversions. All compute in double and round once, so the approximate
// ones are more exact here than on a GPU.
#pragma once

#include "integers.h"

using FloatFunction = double (*)(double a, double b, double c);

inline double lesser(double a, double b) {
  return a != a ? b : b != b || a < b || (a == b && std::signbit(a)) ? a : b;
}
inline double greater(double a, double b) { return -lesser(-a, -b); }

inline double largest_magnitude(double a, double b) {
  return std::copysign(greater(std::fabs(a), std::fabs(b)), std::signbit(a) != std::signbit(b) ? -1 : 1);
}

inline FloatFunction float_function(Opcode& op) {
#define IS(opcode, result) \
  if (op.name == opcode) return [](double a, double b, double c) -> double { return result; }
  IS("add", a + b);
  IS("sub", a - b);
  IS("mul", a * b);
  IS("fma" || op.name == "mad", std::fma(a, b, c));
  IS("div" && op.take("approx"), std::fabs(b) > 0x1p126 ? a * std::copysign(0.0, b) : a / b);
  IS("div", a / b);
  IS("neg", -a);
  IS("abs", std::fabs(a));
  IS("copysign", std::copysign(b, a));
  if (op.name == "max" && op.take("xorsign") && op.take("abs")) {
    IS("max" && op.take("NaN"), a != a || b != b ? NAN : largest_magnitude(a, b));
    IS("max", largest_magnitude(a, b));
  }
  IS("min" && op.take("NaN"), a != a || b != b ? NAN : lesser(a, b));
  IS("max" && op.take("NaN"), a != a || b != b ? NAN : greater(a, b));
  IS("min", lesser(a, b));
  IS("max", greater(a, b));
  IS("rcp", 1 / a);
  IS("sqrt", std::sqrt(a));
  IS("rsqrt", 1 / std::sqrt(a));
  IS("ex2", std::exp2(a));
  IS("lg2", std::log2(a));
  IS("tanh", std::tanh(a));
  IS("sin", std::sin(a));
  IS("cos", std::cos(a));
#undef IS
  return nullptr;
}

// The modifiers that say how a result is finished.
struct Finish {
  Rounding rounding;
  bool flushes, saturates, is_rectified, stays_finite;

  explicit Finish(Opcode& op)
      : rounding(Rounding(greater(0, op.choose({"rn", "rna", "rz", "rm", "rp"})))),
        flushes(op.take("ftz")),
        saturates(op.take("sat")),
        is_rectified(op.take("relu")),
        stays_finite(op.take("satfinite")) {}

  uint64_t operator()(Type type, double value) const {
    if (saturates) value = lesser(greater(value, 0), 1);
    if (is_rectified && value < 0) value = 0;
    return from_double(type.kind, flushed(value, type, flushes), rounding, stays_finite);
  }
};

inline Action decode_float(Opcode& op, const Instruction& in) {
  const FloatFunction function = float_function(op);
  if (!function || in.operands.size() > 4) return {};
  op.choose({"approx", "full"});
  const Finish finish(op);
  const Type type = op.types.at(0);
  const int count = in.operands.size();
  int regs[4] = {};
  for (int i = 0; i < count; ++i) regs[i] = in.reg(i);
  return [=](Warp& w, Mask lanes) {
    for (int i : Lanes{lanes}) {
      uint64_t result = 0;
      for (int shift = 0; shift < type.bits * type.count; shift += type.bits) {
        const auto operand = [&](int n) {
          return n < count ? flushed(to_double(type.kind, w[regs[n]][i] >> shift), type, finish.flushes) : 0;
        };
        result |= finish(type, function(operand(1), operand(2), operand(3))) << shift;
      }
      w[regs[0]][i] = result;
    }
    return kNext;
  };
}

inline uint64_t clamped(Type type, long double value) {
  const uint64_t most = low_bits(type.bits - (type.kind == kSigned));
  const int64_t least = type.kind == kSigned ? ~most : 0;
  if (value != value) return type.bits == 64 ? 1ull << 63 : 0;
  return value >= most ? most : value <= least ? least : value < 0 ? int64_t(value) : uint64_t(value);
}

inline Action decode_conversion(Opcode& op, const Instruction& in) {
  const Type to = op.types.at(0), from = op.types.at(1);
  const int whole = op.choose({"rni", "", "rzi", "rmi", "rpi"});
  const Finish finish(op);
  // Of two sources, the first goes to the upper half.
  const int out = in.reg(0), upper = in.reg(1), lower = in.reg(in.operands.size() - 1);
  const auto convert = [=](uint64_t bits) -> uint64_t {
    if (!from.is_float()) {
      bits = from.extend(bits);
      if (!to.is_float() && !finish.saturates) return to.extend(bits);
      const long double value = from.kind == kSigned ? (long double)int64_t(bits) : (long double)bits;
      return to.is_float() ? finish(to, value) : clamped(to, value);
    }
    double value = flushed(to_double(from.kind, bits), from, finish.flushes && from.kind == kF32);
    if (whole >= 0) value = to_whole(value, Rounding(whole));
    return to.is_float() ? finish(to, value) : clamped(to, value);
  };
  return [=](Warp& w, Mask lanes) {
    for (int i : Lanes{lanes}) {
      const uint64_t high =
          to.count == 2 ? convert(w[upper][i] >> (from.count - 1) * from.bits) << to.bits : 0;
      w[out][i] = high | convert(w[lower][i]);
    }
    return kNext;
  };
}

inline Action decode_class_test(Opcode& op, const Instruction& in) {
  const int test = op.choose({"finite", "infinite", "number", "notanumber"}), out = in.reg(0), a = in.reg(1);
  const Kind kind = op.types.at(0).kind;
  return [=](Warp& w, Mask lanes) {
    for (int i : Lanes{lanes}) {
      const double x = to_double(kind, w[a][i]);
      w[out][i] = test == 0 ? std::isfinite(x) : test == 1 ? std::isinf(x) : (test == 2) == (x == x);
    }
    return kNext;
  };
}
