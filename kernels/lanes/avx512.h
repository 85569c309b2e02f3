// Sixteen lanes of AVX-512 (F and BW).
#pragma once

#include <immintrin.h>

#include "inline.h"

namespace ptq {
namespace {

constexpr int kLanes = 16;

struct Floats {
  __m512 v;
  Floats() = default;
  PTQ_INLINE Floats(__m512 lanes) : v(lanes) {}
  PTQ_INLINE explicit Floats(float x) : v(_mm512_set1_ps(x)) {}
};

struct Ints {
  __m512i v;
  Ints() = default;
  PTQ_INLINE Ints(__m512i lanes) : v(lanes) {}
  PTQ_INLINE explicit Ints(int x) : v(_mm512_set1_epi32(x)) {}
};

PTQ_INLINE Floats load(const float* source) { return _mm512_loadu_ps(source); }
PTQ_INLINE void store(float* target, Floats x) { _mm512_storeu_ps(target, x.v); }

PTQ_INLINE Floats operator+(Floats a, Floats b) { return _mm512_add_ps(a.v, b.v); }
PTQ_INLINE Floats operator-(Floats a, Floats b) { return _mm512_sub_ps(a.v, b.v); }
PTQ_INLINE Floats operator*(Floats a, Floats b) { return _mm512_mul_ps(a.v, b.v); }
PTQ_INLINE Floats operator/(Floats a, Floats b) { return _mm512_div_ps(a.v, b.v); }
PTQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a.v, b.v, c.v); }
PTQ_INLINE Floats subtract_product(Floats c, Floats a, Floats b) { return _mm512_fnmadd_ps(a.v, b.v, c.v); }
PTQ_INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x.v); }
PTQ_INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a.v, b.v); }
PTQ_INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a.v, b.v); }

PTQ_INLINE Ints operator+(Ints a, Ints b) { return _mm512_add_epi32(a.v, b.v); }
PTQ_INLINE Ints operator-(Ints a, Ints b) { return _mm512_sub_epi32(a.v, b.v); }
PTQ_INLINE Ints operator&(Ints a, Ints b) { return _mm512_and_si512(a.v, b.v); }
PTQ_INLINE Ints operator<<(Ints x, int count) { return _mm512_slli_epi32(x.v, count); }
PTQ_INLINE Ints operator>>(Ints x, int count) { return _mm512_srai_epi32(x.v, count); }
PTQ_INLINE Ints smaller(Ints a, Ints b) { return _mm512_min_epi32(a.v, b.v); }
PTQ_INLINE Ints larger(Ints a, Ints b) { return _mm512_max_epi32(a.v, b.v); }

PTQ_INLINE Ints to_bits(Floats x) { return _mm512_castps_si512(x.v); }
PTQ_INLINE Floats from_bits(Ints x) { return _mm512_castsi512_ps(x.v); }
PTQ_INLINE Floats to_float(Ints x) { return _mm512_cvtepi32_ps(x.v); }
PTQ_INLINE Floats magnitude(Floats x) { return from_bits(to_bits(x) & Ints(0x7FFFFFFF)); }

PTQ_INLINE Ints scale_high_half(Ints x, int fraction) {
  return _mm512_mulhi_epu16(x.v, Ints(fraction << 16).v);
}

PTQ_INLINE Floats zero_where_zero(Floats test, Floats x) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(test.v, _mm512_setzero_ps(), _CMP_NEQ_UQ), x.v);
}

PTQ_INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x.v); }

}  // namespace
}  // namespace ptq
