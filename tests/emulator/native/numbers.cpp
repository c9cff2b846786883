// Byte permutes, and the small floating-point formats.
#include <cmath>

#include "interface.h"

namespace emu {
namespace {

struct Layout {
  int fraction_bits, bias;
  u32 sign, largest;  // `largest` is the greatest finite code
};
constexpr Layout LAYOUTS[] = {{}, {3, 7, 0x80, 0x7E}, {10, 15, 0x8000, 0x7BFF}, {7, 127, 0x8000, 0x7F7F}};

double power_of_two(int exponent) { return __builtin_bit_cast(double, u64(exponent + 1023) << 52); }

}  // namespace

u32 prmt(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    u32 byte = (u64(b) << 32 | a) >> 8 * (selector & 7) & 0xFF;
    result |= (selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}

float decode(Type type, u32 bits) {
  if (type == I8) return static_cast<signed char>(bits);
  const Layout& f = LAYOUTS[type];
  u32 code = bits & (f.sign - 1);
  int exponent = code >> f.fraction_bits ? code >> f.fraction_bits : 1;
  float magnitude = (code - ((exponent - 1) << f.fraction_bits)) * power_of_two(exponent - f.bias - f.fraction_bits);
  if (code > f.largest) magnitude = code == f.largest + 1 && type != E4M3 ? INFINITY : NAN;
  return bits & f.sign ? -magnitude : magnitude;
}

// To nearest even. e4m3 saturates, and the others overflow to infinity.
u32 encode(Type type, double x) {
  const Layout& f = LAYOUTS[type];
  if (x != x) return f.sign - 1;
  int exponent = int(__builtin_bit_cast(u64, x) >> 52 & 0x7FF) - 1023;
  exponent = exponent < 1 - f.bias ? 1 - f.bias : exponent > 200 ? 200 : exponent;
  // A significand that rounds up to the next power of two carries into the exponent by itself.
  double code = std::rint(std::fabs(x) * power_of_two(f.fraction_bits - exponent)) +
                ((exponent + f.bias - 1) << f.fraction_bits);
  return (code > f.largest ? f.largest + (type != E4M3) : u32(code)) | (std::signbit(x) ? f.sign : 0);
}

u32 fused_multiply_add(Type type, u32 a, u32 b, u32 c) {
  double product = double(decode(type, a)) * decode(type, b), addend = decode(type, c), sum = product + addend;
  // An addend too small to show in a double still breaks a tie.
  if (sum == product && addend != 0 && std::isfinite(sum)) sum = std::nextafter(sum, addend * INFINITY);
  return encode(type, sum);
}

int round_to_int(float x) { return x != x ? 0 : x >= 0x1p31f ? 0x7FFFFFFF : int(std::rint(std::fmax(x, -0x1p31f))); }

}  // namespace emu
