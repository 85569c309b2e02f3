// Four lanes of the generic vectors of GCC and Clang, which compile to whatever the target has.
#pragma once

#include "inline.h"

namespace ptq {
namespace {

constexpr int kLanes = 4;

typedef float FloatVector __attribute__((vector_size(16)));
typedef int IntVector __attribute__((vector_size(16)));

struct Floats {
  FloatVector v;
  Floats() = default;
  PTQ_INLINE Floats(FloatVector lanes) : v(lanes) {}
  PTQ_INLINE explicit Floats(float x) : v{x, x, x, x} {}
};

struct Ints {
  IntVector v;
  Ints() = default;
  PTQ_INLINE Ints(IntVector lanes) : v(lanes) {}
  PTQ_INLINE explicit Ints(int x) : v{x, x, x, x} {}
};

PTQ_INLINE Floats load(const float* source) {
  Floats x;
  __builtin_memcpy(&x.v, source, sizeof x.v);
  return x;
}

PTQ_INLINE void store(float* target, Floats x) { __builtin_memcpy(target, &x.v, sizeof x.v); }
PTQ_INLINE float sum_lanes(Floats x) { return (x.v[0] + x.v[2]) + (x.v[1] + x.v[3]); }

PTQ_INLINE Floats operator+(Floats a, Floats b) { return a.v + b.v; }
PTQ_INLINE Floats operator-(Floats a, Floats b) { return a.v - b.v; }
PTQ_INLINE Floats operator*(Floats a, Floats b) { return a.v * b.v; }
PTQ_INLINE Floats operator/(Floats a, Floats b) { return a.v / b.v; }
PTQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
PTQ_INLINE Floats subtract_product(Floats c, Floats a, Floats b) { return c - a * b; }
PTQ_INLINE Floats smaller(Floats a, Floats b) { return a.v < b.v ? a.v : b.v; }
PTQ_INLINE Floats larger(Floats a, Floats b) { return a.v > b.v ? a.v : b.v; }

PTQ_INLINE Floats square_root(Floats x) {
  return FloatVector{__builtin_sqrtf(x.v[0]), __builtin_sqrtf(x.v[1]), __builtin_sqrtf(x.v[2]),
                     __builtin_sqrtf(x.v[3])};
}

PTQ_INLINE Ints operator+(Ints a, Ints b) { return a.v + b.v; }
PTQ_INLINE Ints operator-(Ints a, Ints b) { return a.v - b.v; }
PTQ_INLINE Ints operator&(Ints a, Ints b) { return a.v & b.v; }
PTQ_INLINE Ints operator<<(Ints x, int count) { return x.v << count; }
PTQ_INLINE Ints operator>>(Ints x, int count) { return x.v >> count; }
PTQ_INLINE Ints smaller(Ints a, Ints b) { return a.v < b.v ? a.v : b.v; }
PTQ_INLINE Ints larger(Ints a, Ints b) { return a.v > b.v ? a.v : b.v; }
PTQ_INLINE Ints scale_high_half(Ints x, int fraction) { return ((x.v >> 16) * fraction) & ~0xFFFF; }

PTQ_INLINE Ints to_bits(Floats x) { return (IntVector)x.v; }
PTQ_INLINE Floats from_bits(Ints x) { return (FloatVector)x.v; }
PTQ_INLINE Floats to_float(Ints x) { return __builtin_convertvector(x.v, FloatVector); }
PTQ_INLINE Floats magnitude(Floats x) { return from_bits(to_bits(x) & Ints(0x7FFFFFFF)); }

PTQ_INLINE Floats zero_where_zero(Floats test, Floats x) {
  return from_bits(to_bits(x).v & (test.v != 0.0f));
}

}  // namespace
}  // namespace ptq
