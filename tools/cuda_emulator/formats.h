// The narrow floating-point formats.
#pragma once
#include <cmath>

#include "threads.h"

enum Format { F16, BF16, TF32, F32, F64 };
enum Rounding { NEAREST_EVEN, NEAREST_AWAY, TOWARD_ZERO };

template <class To, class From> To bit_cast(From from) { return __builtin_bit_cast(To, from); }

inline double decode(u64 bits, int format) {
  if (format == F64) return bit_cast<double>(bits);
  if (format == F32) return bit_cast<float>(u32(bits));
  if (format == TF32) return bit_cast<float>(u32(bits) & ~0x1fffu);
  if (format == BF16) return bit_cast<float>(u32(bits) << 16);
  u32 exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                : exponent ? double(u64(fraction + 1024) << exponent) * 0x1p-25
                : fraction * 0x1p-24;
  return bits & 0x8000 ? -size : size;
}

inline u64 encode(double value, int format, int rounding) {
  if (format == F64) return bit_cast<u64>(value);
  int exponent_bits = format == F16 ? 5 : 8;
  int fraction_bits = format == F32 ? 23 : format == BF16 ? 7 : 10;
  int padding = format == TF32 ? 13 : 0, lowest = 2 - (1 << (exponent_bits - 1));
  u64 sign = u64(1) << (exponent_bits + fraction_bits);
  u64 infinity = sign - (u64(1) << fraction_bits), bits = infinity;
  if (std::isnan(value)) return (sign - 1) << padding;
  if (std::isfinite(value)) {
    int exponent = value ? std::max(std::ilogb(value), lowest) : lowest;
    double steps = std::ldexp(std::fabs(value), fraction_bits - exponent);
    steps = rounding == NEAREST_EVEN ? std::nearbyint(steps)
            : rounding == NEAREST_AWAY ? std::round(steps) : std::trunc(steps);
    bits = (u64(exponent - lowest) << fraction_bits) + u64(steps);
    bits = std::min(bits, infinity - (rounding == TOWARD_ZERO));
  }
  return (bits | (std::signbit(value) ? sign : 0)) << padding;
}

API double emu_decode(u64 bits, int format) { return decode(bits, format); }
API u64 emu_encode(double value, int format, int rounding) {
  return encode(value, format, rounding);
}
