// Eight lanes of AVX2 with FMA.
#pragma once

#include <immintrin.h>

#include "inline.h"

namespace ptq {
namespace {

constexpr int kLanes = 8;

struct Floats {
  __m256 v;
  Floats() = default;
  PTQ_INLINE Floats(__m256 lanes) : v(lanes) {}
  PTQ_INLINE explicit Floats(float x) : v(_mm256_set1_ps(x)) {}
};

struct Ints {
  __m256i v;
  Ints() = default;
  PTQ_INLINE Ints(__m256i lanes) : v(lanes) {}
  PTQ_INLINE explicit Ints(int x) : v(_mm256_set1_epi32(x)) {}
};

PTQ_INLINE Floats load(const float* source) { return _mm256_loadu_ps(source); }
PTQ_INLINE void store(float* target, Floats x) { _mm256_storeu_ps(target, x.v); }

PTQ_INLINE Floats operator+(Floats a, Floats b) { return _mm256_add_ps(a.v, b.v); }
PTQ_INLINE Floats operator-(Floats a, Floats b) { return _mm256_sub_ps(a.v, b.v); }
PTQ_INLINE Floats operator*(Floats a, Floats b) { return _mm256_mul_ps(a.v, b.v); }
PTQ_INLINE Floats operator/(Floats a, Floats b) { return _mm256_div_ps(a.v, b.v); }
PTQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a.v, b.v, c.v); }
PTQ_INLINE Floats subtract_product(Floats c, Floats a, Floats b) { return _mm256_fnmadd_ps(a.v, b.v, c.v); }
PTQ_INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x.v); }
PTQ_INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a.v, b.v); }
PTQ_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a.v, b.v); }

PTQ_INLINE Ints operator+(Ints a, Ints b) { return _mm256_add_epi32(a.v, b.v); }
PTQ_INLINE Ints operator-(Ints a, Ints b) { return _mm256_sub_epi32(a.v, b.v); }
PTQ_INLINE Ints operator&(Ints a, Ints b) { return _mm256_and_si256(a.v, b.v); }
PTQ_INLINE Ints operator<<(Ints x, int count) { return _mm256_slli_epi32(x.v, count); }
PTQ_INLINE Ints operator>>(Ints x, int count) { return _mm256_srai_epi32(x.v, count); }
PTQ_INLINE Ints smaller(Ints a, Ints b) { return _mm256_min_epi32(a.v, b.v); }
PTQ_INLINE Ints larger(Ints a, Ints b) { return _mm256_max_epi32(a.v, b.v); }

PTQ_INLINE Ints to_bits(Floats x) { return _mm256_castps_si256(x.v); }
PTQ_INLINE Floats from_bits(Ints x) { return _mm256_castsi256_ps(x.v); }
PTQ_INLINE Floats to_float(Ints x) { return _mm256_cvtepi32_ps(x.v); }
PTQ_INLINE Floats magnitude(Floats x) { return from_bits(to_bits(x) & Ints(0x7FFFFFFF)); }

PTQ_INLINE Ints scale_high_half(Ints x, int fraction) {
  return _mm256_mulhi_epu16(x.v, Ints(fraction << 16).v);
}

PTQ_INLINE Floats zero_where_zero(Floats test, Floats x) {
  return _mm256_andnot_ps(_mm256_cmp_ps(test.v, _mm256_setzero_ps(), _CMP_EQ_OQ), x.v);
}

PTQ_INLINE float sum_lanes(Floats x) {
  const __m128 four = _mm_add_ps(_mm256_castps256_ps128(x.v), _mm256_extractf128_ps(x.v, 1));
  const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

}  // namespace
}  // namespace ptq
