// Four lanes of NEON on 64-bit Arm.
#pragma once

#include <arm_neon.h>

#include "inline.h"

namespace ptq {
namespace {

constexpr int kLanes = 4;

struct Floats {
  float32x4_t v;
  Floats() = default;
  PTQ_INLINE Floats(float32x4_t lanes) : v(lanes) {}
  PTQ_INLINE explicit Floats(float x) : v(vdupq_n_f32(x)) {}
};

struct Ints {
  int32x4_t v;
  Ints() = default;
  PTQ_INLINE Ints(int32x4_t lanes) : v(lanes) {}
  PTQ_INLINE explicit Ints(int x) : v(vdupq_n_s32(x)) {}
};

PTQ_INLINE Floats load(const float* source) { return vld1q_f32(source); }
PTQ_INLINE void store(float* target, Floats x) { vst1q_f32(target, x.v); }
PTQ_INLINE float sum_lanes(Floats x) { return vaddvq_f32(x.v); }

PTQ_INLINE Floats operator+(Floats a, Floats b) { return vaddq_f32(a.v, b.v); }
PTQ_INLINE Floats operator-(Floats a, Floats b) { return vsubq_f32(a.v, b.v); }
PTQ_INLINE Floats operator*(Floats a, Floats b) { return vmulq_f32(a.v, b.v); }
PTQ_INLINE Floats operator/(Floats a, Floats b) { return vdivq_f32(a.v, b.v); }
PTQ_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c.v, a.v, b.v); }
PTQ_INLINE Floats subtract_product(Floats c, Floats a, Floats b) { return vfmsq_f32(c.v, a.v, b.v); }
PTQ_INLINE Floats magnitude(Floats x) { return vabsq_f32(x.v); }
PTQ_INLINE Floats square_root(Floats x) { return vsqrtq_f32(x.v); }
PTQ_INLINE Floats smaller(Floats a, Floats b) { return vminq_f32(a.v, b.v); }
PTQ_INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a.v, b.v); }

PTQ_INLINE Floats zero_where_zero(Floats test, Floats x) {
  return vbslq_f32(vceqzq_f32(test.v), test.v, x.v);
}

PTQ_INLINE Ints operator+(Ints a, Ints b) { return vaddq_s32(a.v, b.v); }
PTQ_INLINE Ints operator-(Ints a, Ints b) { return vsubq_s32(a.v, b.v); }
PTQ_INLINE Ints operator&(Ints a, Ints b) { return vandq_s32(a.v, b.v); }
PTQ_INLINE Ints operator<<(Ints x, int count) { return vshlq_s32(x.v, vdupq_n_s32(count)); }
PTQ_INLINE Ints operator>>(Ints x, int count) { return vshlq_s32(x.v, vdupq_n_s32(-count)); }
PTQ_INLINE Ints smaller(Ints a, Ints b) { return vminq_s32(a.v, b.v); }
PTQ_INLINE Ints larger(Ints a, Ints b) { return vmaxq_s32(a.v, b.v); }

PTQ_INLINE Ints to_bits(Floats x) { return vreinterpretq_s32_f32(x.v); }
PTQ_INLINE Floats from_bits(Ints x) { return vreinterpretq_f32_s32(x.v); }
PTQ_INLINE Floats to_float(Ints x) { return vcvtq_f32_s32(x.v); }

PTQ_INLINE Ints scale_high_half(Ints x, int fraction) {
  return Ints(vmulq_n_s32((x >> 16).v, fraction)) & Ints(~0xFFFF);
}

}  // namespace
}  // namespace ptq
