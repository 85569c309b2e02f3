// The errors of scales that clip few weights, in a CPU body. Like loops.h, which it builds on, it has internal linkage.
//
// A weight that no candidate clips needs no clamp, and has the same error under either sign of a scale.
#pragma once

#include "loops.h"
#include "rows_job.h"

namespace ptq {
namespace {

struct EndlessGrid {
  static PTQ_INLINE Floats fold(Floats x) { return x; }

  PTQ_INLINE Floats error(Floats weight, const Candidate<Floats>& candidate) const {
    const Floats shift(kRoundingShift);
    return subtract_product(weight, multiply_add(weight, candidate.reciprocal, shift) - shift, candidate.scale);
  }
};

// Of a power of two.
PTQ_INLINE uint32_t exponent_of(uint32_t bit) {
  return (same_bits<uint32_t>(static_cast<float>(static_cast<int32_t>(bit))) >> kMantissaBits & 0xFF) - kExponentBias;
}

PTQ_INLINE float least_magnitude(const float* scales, size_t count) {
  int32_t least = kExponentMask;
  for (size_t c = 0; c < count; ++c) {
    const int32_t bits = same_bits<int32_t>(scales[c]) & ~kSignMask;
    least = bits < least ? bits : least;
  }
  return same_bits<float>(least);
}

// Scales the weights by `factor`. Those beyond `reach` go to `outer`, and leave zeros in `inner`. Returns their count.
PTQ_INLINE size_t split_at(float reach, float factor, const float* __restrict values, size_t width,
                           float* __restrict inner, float* __restrict outer) {
  constexpr size_t kRun = 32;
  static constexpr struct Bits {
    uint32_t at[kRun] = {};
    constexpr Bits() {
      for (size_t i = 0; i < kRun; ++i) at[i] = uint32_t{1} << i;
    }
  } kBits;
  const int32_t limit = same_bits<int32_t>(reach);
  size_t count = 0;
  for (size_t start = 0; start < width; start += kRun) {
    uint32_t beyond = 0;
    const auto mark = [&](size_t i) {
      const uint32_t is_outer = 0u - ((same_bits<int32_t>(values[start + i]) & ~kSignMask) > limit);
      beyond |= is_outer & kBits.at[i];
      inner[start + i] = same_bits<float>(same_bits<uint32_t>(values[start + i] * factor) & ~is_outer);
    };
    // A loop of fixed length is vectorized far better.
    if (width - start >= kRun) {
      for (size_t i = 0; i < kRun; ++i) mark(i);
    } else {
      for (size_t i = 0; i < width - start; ++i) mark(i);
    }
    for (; beyond; beyond &= beyond - 1) outer[count++] = values[start + exponent_of(beyond & (0u - beyond))] * factor;
  }
  return count;
}

// What `quantize_error` gives for finite weights and integers without zero points. With two `signs`, each block's
// second half of the candidates is the negative of its first.
void errors_by_clipping(const Job& job, size_t signs) {
  const Problem problem = job.problem;
  const IntegerGrid<Floats, false> grid{Floats(problem.element.lowest), Floats(problem.element.highest)};
  const size_t sizes = problem.candidates / signs;
  with_power<Floats>(job, grid, [&](auto, auto power, float sum_factor) {
    using Power = decltype(power);
    const Scorer<EndlessGrid, Power> endless{{}, power, job.input_factor, sum_factor * Power::kFactor};
    const Scorer<IntegerGrid<Floats, false>, Power> clipping{grid, power, job.input_factor, endless.sum_factor};
    alignas(64) float inner[kSegmentWidth], outer[kSegmentWidth], shared[kMostInOneSign], own[2 * kMostInOneSign];
    for (size_t block = 0; block < problem.blocks; ++block) {
      const float* scales = problem.scales + block * problem.candidates;
      float* sums = job.sums + block * problem.candidates;
      const float reach = least_magnitude(scales, sizes) * (problem.element.highest + 0.49f);
      for (size_t start = 0; start < problem.width; start += kSegmentWidth) {
        const size_t width = problem.width - start < kSegmentWidth ? problem.width - start : kSegmentWidth;
        const float* values = problem.values + block * problem.width + start;
        const size_t count = split_at(reach, job.input_factor, values, width, inner, outer);
        endless.candidates_across_lanes({inner, width, scales, nullptr, sizes, shared}, One{});
        clipping.candidates_across_lanes({outer, count, scales, nullptr, problem.candidates, own}, One{});
        for (size_t first = 0; first < problem.candidates; first += sizes) {
          for (size_t c = 0; c < sizes; ++c) sums[first + c] = (start ? sums[first + c] : 0.0f) + shared[c] + own[first + c];
        }
      }
    }
  });
}

}  // namespace
}  // namespace ptq
