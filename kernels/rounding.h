// The rounding rules and the |error|^p rules, written once for any lane type F: a vector or plain float.
// No standard header is included, so that NVRTC can compile this file.
//
// Include a lane header first; lanes/scalar.h lists the operations that it must provide.
#pragma once

#include "inline.h"

namespace ptq {

template <class F>
using Bits = decltype(to_bits(F()));

constexpr int kMantissaBits = 23;
constexpr int kExponentBias = 127;
constexpr int kExponentMask = 0x7F800000;
constexpr int kSignMask = ~0x7FFFFFFF;

// Floats next to this one are whole numbers, so adding it rounds to the nearest integer, ties to even.
constexpr float kRoundingShift = 12582912.0f;  // 1.5 * 2^23

template <class F>
PTQ_INLINE F clamp(F x, F low, F high) {
  return smaller(larger(x, low), high);
}

// One candidate scale in each lane.
template <class F>
struct Candidate {
  F scale, reciprocal, zero_point;

  // The reciprocal stops at 2^127: an infinite one would turn a zero weight into NaN.
  static PTQ_INLINE Candidate from(F scale, F zero_point) {
    return {scale, clamp(F(1.0f) / scale, F(-0x1p127f), F(0x1p127f)), zero_point};
  }
};

// A grid gives `error(weight, candidate)`: the weight minus its quantized value, up to sign. Weights and
// scales go through `fold` first. The error is taken from the weight itself, not from weight / scale: it
// costs no more, a weight on the grid gives exactly 0, a tiny scale cannot overflow, and NaN gets through.
//
// It also gives `level(ratio, zero_point)`: the multiple of the scale that is nearest to weight / scale.

template <class F, bool kHasZeroPoint>
struct IntegerGrid {
  F lowest, highest;

  static PTQ_INLINE F fold(F x) { return x; }

  PTQ_INLINE F error(F weight, const Candidate<F>& candidate) const {
    const F shift(kRoundingShift);
    if constexpr (kHasZeroPoint) {
      const F rounded = multiply_add(weight, candidate.reciprocal, candidate.zero_point) + shift - shift;
      const F level = clamp(rounded, lowest, highest) - candidate.zero_point;
      return subtract_product(weight, level, candidate.scale);
    } else {
      const F rounded = multiply_add(weight, candidate.reciprocal, shift) - shift;
      return subtract_product(weight, clamp(rounded, lowest, highest), candidate.scale);
    }
  }

  PTQ_INLINE F level(F ratio, F zero_point) const {
    const F shift(kRoundingShift);
    return clamp(ratio + zero_point, lowest, highest) + shift - shift - zero_point;
  }
};

template <class F>
struct FloatGrid {
  Bits<F> highest, lowest_binade, binade_to_shift;

  PTQ_INLINE FloatGrid(float highest_, int mantissa_bits, int min_exponent)
      : highest(to_bits(F(highest_))),
        lowest_binade((min_exponent + kExponentBias) << kMantissaBits),
        binade_to_shift((kMantissaBits - mantissa_bits) << kMantissaBits) {}

  // The grid is symmetric, so magnitudes are enough.
  static PTQ_INLINE F fold(F x) { return magnitude(x); }

  PTQ_INLINE F error(F weight, const Candidate<F>& candidate) const {
    return subtract_product(weight, nearest(weight * candidate.reciprocal), candidate.scale);
  }

  PTQ_INLINE F level(F ratio, F) const {
    return from_bits(to_bits(nearest(magnitude(ratio))) + (to_bits(ratio) & Bits<F>(kSignMask)));
  }

  PTQ_INLINE F nearest(F positive) const {
    // Positive floats are ordered like their bits, and integer operations can use more pipes.
    const Bits<F> clamped = smaller(to_bits(positive), highest);
    // The power of two whose neighbours lie as far apart as the grid's values do in this binade.
    const F shift = from_bits(larger(clamped & Bits<F>(kExponentMask), lowest_binade) + binade_to_shift);
    return from_bits(clamped) + shift - shift;
  }
};

// The 16 levels of ggml's IQ4 types. A tie goes up.
template <class F>
struct TableGrid {
  static PTQ_INLINE F fold(F x) { return x; }

  PTQ_INLINE F error(F weight, const Candidate<F>& candidate) const {
    return subtract_product(weight, level(weight * candidate.reciprocal, F(0.0f)), candidate.scale);
  }

  PTQ_INLINE F level(F ratio, F) const {
    constexpr int kHighest = 113;
    const Bits<F> drop = gaps_above<-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, kHighest>(ratio);
    return to_float(Bits<F>(kHighest) - drop);
  }

  // The sum of the gaps whose middle lies above x. A difference's sign bit is the comparison, so no lane branches.
  template <int kLow, int kHigh, int... kOthers>
  static PTQ_INLINE Bits<F> gaps_above(F x) {
    const Bits<F> gap = (to_bits(x - F(0.5f * (kLow + kHigh))) >> 31) & Bits<F>(kHigh - kLow);
    if constexpr (sizeof...(kOthers) > 0) {
      return gap + gaps_above<kHigh, kOthers...>(x);
    } else {
      return gap;
    }
  }
};

// Stands for a factor of 1, such as a missing importance, and costs no instruction.
struct One {};

template <class F>
PTQ_INLINE F operator*(One, F x) {
  return x;
}

template <class F>
PTQ_INLINE F multiply_add(One, F x, F sum) {
  return x + sum;
}

// A power gives `add(sum, importance, error)`: sum + importance * |error|^p / kFactor. The caller multiplies
// the finished sum by kFactor. kIsLong says that it is a long chain of operations, each waiting for the last.

// p = kHalves / 2, from products and at most one square root.
template <class F, int kHalves>
struct ExactPower {
  static constexpr float kFactor = 1.0f;
  static constexpr bool kIsLong = false;

  template <class Importance>
  PTQ_INLINE F add(F sum, Importance importance, F error) const {
    static_assert(1 <= kHalves && kHalves <= 8, "longer products are left to AnyPower");
    const F x = magnitude(error), square = error * error;
    if constexpr (kHalves == 1) return multiply_add(importance, square_root(x), sum);
    if constexpr (kHalves == 2) return multiply_add(importance, x, sum);
    if constexpr (kHalves == 3) return multiply_add(importance * x, square_root(x), sum);
    if constexpr (kHalves == 4) return multiply_add(importance * error, error, sum);
    if constexpr (kHalves == 5) return multiply_add(importance * square, square_root(x), sum);
    if constexpr (kHalves == 6) return multiply_add(importance * square, x, sum);
    if constexpr (kHalves == 7) return multiply_add(importance * (square * x), square_root(x), sum);
    if constexpr (kHalves == 8) return multiply_add(importance * square, square, sum);
  }
};

// p = 2.4, to a relative error of 4e-5, in half the operations of AnyPower.
//
// A float's bits are nearly its logarithm, so integer arithmetic gives y, within 4% of x^-0.2. Then
// r = x y^5 lies in [0.84, 1.19], and x^2.4 = (x y)^3 r^-0.6 exactly. The minimax cubic for r^-0.6 is
// written as kFactor * (c - h (h^2 + b)) with h = r + a, where computing r and adding a is one instruction.
template <class F>
struct TwelveFifthsPower {
  static constexpr float kFactor = 0.40751430f;
  static constexpr bool kIsLong = true;

  template <class Importance>
  PTQ_INLINE F add(F sum, Importance importance, F error) const {
    const F a(-1.40115406f), b(0.99008743f), c(1.99207856f);
    const F x = magnitude(error);
    const F y = from_bits(Bits<F>(0x4C2B0000) - scale_high_half(to_bits(x), 65536 / 5));
    const F xy = x * y, y_squared = y * y;
    const F h = multiply_add(xy, y_squared * y_squared, a);
    const F correction = subtract_product(c, h, multiply_add(h, h, b));
    return multiply_add(importance * (xy * xy * xy), correction, sum);
  }
};

// 2^(p log2|error| + log2_factor) for any p > 0, from two minimax polynomials.
template <class F>
struct AnyPower {
  static constexpr float kFactor = 1.0f;
  static constexpr bool kIsLong = true;
  F p, log2_factor;

  // For x >= 0, to an absolute error of 3e-6. Zero gives -127.
  static PTQ_INLINE F log2(F x) {
    const Bits<F> exponent = (to_bits(x) - Bits<F>(0x3F3504F3)) >> kMantissaBits;  // the bits of sqrt(1/2)
    const F m = from_bits(to_bits(x) - (exponent << kMantissaBits)) - F(1.0f);
    F series = multiply_add(m, F(-0.20659266f), F(0.32215640f));
    series = multiply_add(m, series, F(-0.36749022f));
    series = multiply_add(m, series, F(0.47934788f));
    series = multiply_add(m, series, F(-0.72113184f));
    series = multiply_add(m, series, F(1.44271348f));
    return multiply_add(m, series, to_float(exponent));
  }

  template <class Importance>
  PTQ_INLINE F add(F sum, Importance importance, F error) const {
    const F x = magnitude(error);
    const F y = clamp(multiply_add(log2(x), p, log2_factor), F(-127.0f), F(128.0f));
    // The low bits of `shifted` are the exponent field of 2^round(y): 0 for -127, and infinity's for 128.
    const F shift(kRoundingShift + kExponentBias);
    const F shifted = y + shift;
    const F whole = zero_where_zero(x, from_bits(to_bits(shifted) << kMantissaBits));
    const F f = y - (shifted - shift);
    F series = multiply_add(f, F(0.00957011f), F(0.05591789f));
    series = multiply_add(f, series, F(0.24024745f));
    series = multiply_add(f, series, F(0.69312181f));
    // The logarithm has lost a NaN; x - x brings it back.
    series = multiply_add(f, series, x - x + F(0.99999926f));
    return multiply_add(importance * whole, series, sum);
  }
};

}  // namespace ptq
