// Plain float as a lane type. It defines the operations that every other lane header provides, beside
// + - * / on floats, + - & << >> on their bits, and construction from one number.
#pragma once

#include <cmath>
#include <cstring>

#include "inline.h"

namespace ptq {
namespace {

using Floats = float;
constexpr int kLanes = 1;

PTQ_INLINE float load(const float* source) { return *source; }
PTQ_INLINE void store(float* target, float x) { *target = x; }
PTQ_INLINE float sum_lanes(float x) { return x; }

// Fused wherever the instruction set has it.
PTQ_INLINE float multiply_add(float a, float b, float c) { return a * b + c; }
PTQ_INLINE float subtract_product(float c, float a, float b) { return c - a * b; }

PTQ_INLINE float magnitude(float x) { return std::fabs(x); }
PTQ_INLINE float square_root(float x) { return std::sqrt(x); }
PTQ_INLINE float zero_where_zero(float test, float x) { return test == 0.0f ? 0.0f : x; }

// Given a NaN, these may return either argument.
PTQ_INLINE float smaller(float a, float b) { return a < b ? a : b; }
PTQ_INLINE float larger(float a, float b) { return a > b ? a : b; }

PTQ_INLINE int smaller(int a, int b) { return a < b ? a : b; }
PTQ_INLINE int larger(int a, int b) { return a > b ? a : b; }
PTQ_INLINE float to_float(int x) { return static_cast<float>(x); }

// About x * fraction / 65536, for x >= 0 and fraction < 32768, from and to the high 16 bits only.
PTQ_INLINE int scale_high_half(int x, int fraction) { return ((x >> 16) * fraction) & ~0xFFFF; }

PTQ_INLINE int to_bits(float x) {
  int bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}

PTQ_INLINE float from_bits(int bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

}  // namespace
}  // namespace ptq
