// One CUDA thread as a lane: what rounding.h needs from lanes/scalar.h's list, on the device's intrinsics.
#pragma once

#include "inline.h"

namespace ptq {

PTQ_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
PTQ_INLINE float subtract_product(float c, float a, float b) { return fmaf(-a, b, c); }
PTQ_INLINE float magnitude(float x) { return fabsf(x); }
// One instruction, where sqrtf takes five in order to keep subnormals.
PTQ_INLINE float square_root(float x) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return x < 0x1p-126f ? 0.0f : sqrtf(x);
#endif
}
PTQ_INLINE float zero_where_zero(float test, float x) { return test == 0.0f ? 0.0f : x; }
PTQ_INLINE float smaller(float a, float b) { return fminf(a, b); }
PTQ_INLINE float larger(float a, float b) { return fmaxf(a, b); }

PTQ_INLINE int smaller(int a, int b) { return a < b ? a : b; }
PTQ_INLINE int larger(int a, int b) { return a > b ? a : b; }
PTQ_INLINE float to_float(int x) { return static_cast<float>(x); }
PTQ_INLINE int scale_high_half(int x, int fraction) { return ((x >> 16) * fraction) & ~0xFFFF; }

PTQ_INLINE int to_bits(float x) { return __float_as_int(x); }
PTQ_INLINE float from_bits(int bits) { return __int_as_float(bits); }

}  // namespace ptq
