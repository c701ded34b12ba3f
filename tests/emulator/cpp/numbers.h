// PTX's types, and their conversion from and to double.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>

enum Kind { kUnsigned, kSigned, kF64, kF32, kTf32, kF16, kBf16, kE4m3, kE5m2 };
enum Rounding { kNearest, kNearestAway, kToZero, kDown, kUp };

struct Type {
  Kind kind = kUnsigned;
  int bits = 0;   // of one element
  int count = 1;  // 2 for a packed pair

  bool is_float() const { return kind >= kF64; }
  int bytes() const { return bits * count / 8; }
  Type widened() const { return {kind, 2 * bits}; }

  // A register's upper bits mean nothing, so each reader extends the bits of its own type.
  uint64_t extend(uint64_t value) const {
    const int shift = 64 - bits * count;
    return kind == kSigned ? int64_t(value << shift) >> shift : value << shift >> shift;
  }
};

// It has no bits if the name is not a type's.
inline Type type_named(const std::string& name) {
  static const struct {
    const char* name;
    Type type;
  } kTypes[] = {{"pred", {kUnsigned, 1}},  {"b8", {kUnsigned, 8}},     {"b16", {kUnsigned, 16}},
                {"b32", {kUnsigned, 32}},  {"b64", {kUnsigned, 64}},   {"u8", {kUnsigned, 8}},
                {"u16", {kUnsigned, 16}},  {"u32", {kUnsigned, 32}},   {"u64", {kUnsigned, 64}},
                {"s8", {kSigned, 8}},      {"s16", {kSigned, 16}},     {"s32", {kSigned, 32}},
                {"s64", {kSigned, 64}},    {"f64", {kF64, 64}},        {"f32", {kF32, 32}},
                {"tf32", {kTf32, 32}},     {"f16", {kF16, 16}},        {"f16x2", {kF16, 16, 2}},
                {"bf16", {kBf16, 16}},     {"bf16x2", {kBf16, 16, 2}}, {"e4m3", {kE4m3, 8}},
                {"e4m3x2", {kE4m3, 8, 2}}, {"e5m2", {kE5m2, 8}},       {"e5m2x2", {kE5m2, 8, 2}}};
  for (const auto& each : kTypes)
    if (name == each.name) return each.type;
  return {};
}

template <class To, class From>
inline To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

inline double power_of_two(int exponent) { return bits_as<double>(uint64_t(exponent + 1023) << 52); }

inline float from_half(uint16_t bits) {
  const uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = uint32_t(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return bits_as<float>(sign | rest | 0x7f800000);
  if ((bits & 0x7c00) == 0) return (sign ? -0x1p-24f : 0x1p-24f) * (bits & 0x3ff);
  return bits_as<float>(sign | (rest + (112 << 23)));
}

// For types of up to 32 bits.
inline float to_float(Kind kind, uint32_t bits) {
  if (kind == kBf16) return bits_as<float>(bits << 16);
  if (kind == kF16) return from_half(bits);
  if (kind == kE5m2) return from_half(bits << 8);
  if (kind == kE4m3)
    return (bits & 0x7f) == 0x7f ? NAN : from_half((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
  return bits_as<float>(kind == kTf32 ? bits & ~0x1fffu : bits);
}

inline double to_double(Kind kind, uint64_t bits) {
  return kind == kF64 ? bits_as<double>(bits) : to_float(kind, bits);
}

inline double to_whole(double value, Rounding rounding) {
  if (rounding == kNearest) return std::rint(value);
  if (rounding == kNearestAway) return std::round(value);
  return rounding == kToZero ? std::trunc(value) : rounding == kDown ? std::floor(value) : std::ceil(value);
}

inline uint64_t from_double(Kind kind, double value, Rounding rounding = kNearest,
                            bool stays_finite = false) {
  if (kind == kF64) return bits_as<uint64_t>(value);
  if (kind == kF32 && rounding == kNearest)
    return value != value ? 0x7fffffff : bits_as<uint32_t>(float(value));
  static const struct {
    int exponent, fraction;
    uint64_t largest;
  } kFormats[] = {{8, 23, 0x7f7fffff}, {8, 10, 0x3fbff}, {5, 10, 0x7bff},
                  {8, 7, 0x7f7f},      {4, 3, 0x7e},     {5, 2, 0x7b}};
  const auto& format = kFormats[kind - kF32];
  const int padding = kind == kTf32 ? 13 : 0, least = 2 - (1 << (format.exponent - 1));
  const uint64_t sign = uint64_t{1} << (format.exponent + format.fraction);
  if (value != value) return (sign - 1) << padding;
  const bool is_negative = std::signbit(value);
  uint64_t bits = format.largest + !stays_finite;
  if (!std::isinf(value)) {
    const int found = int(bits_as<uint64_t>(value) >> 52 & 0x7ff) - 1023,
              exponent = found < least ? least : found;
    const uint64_t steps = std::fabs(to_whole(value * power_of_two(format.fraction - exponent), rounding));
    const uint64_t rounded = (uint64_t(exponent - least) << format.fraction) + steps;
    const bool shrinks = rounding == kToZero || rounding == (is_negative ? kUp : kDown);
    bits = rounded <= format.largest ? rounded : shrinks ? format.largest : bits;
  }
  return (bits | (is_negative ? sign : 0)) << padding;
}

// What .ftz does to a subnormal value.
inline double flushed(double value, Type type, bool flushes) {
  return flushes && std::fabs(value) < (type.kind == kF16 ? 0x1p-14 : 0x1p-126) ? std::copysign(0.0, value)
                                                                                : value;
}
