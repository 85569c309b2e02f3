// A CPU body's loops around the scale search. Like loops.h, which it builds on, it has internal linkage.
// The plain ones are left to the compiler to vectorize.
#pragma once

#include "loops.h"
#include "rows_job.h"
#include "term_loops.h"
#include "unclipped.h"

namespace ptq {
namespace {

PTQ_INLINE float with_bits_dropped(float scale, uint32_t added, uint32_t dropped) {
  return same_bits<float>((same_bits<uint32_t>(scale) + added) & ~dropped);
}

void widen_row(const uint16_t* __restrict bfloat16, size_t count, float* __restrict values) {
  for (size_t i = 0; i < count; ++i) values[i] = same_bits<float>(uint32_t{bfloat16[i]} << 16);
}

float block_ranges(const float* values, size_t blocks, size_t width, float* lows, float* highs) {
  int32_t peak = 0;
  for (size_t block = 0; block < blocks; ++block, values += width) {
    // The bits of floats of one sign order like integers, with NaN beyond infinity.
    int32_t above = 0;
    uint32_t below = 0x80000000u;
    for (size_t i = 0; i < width; ++i) {
      const int32_t bits = same_bits<int32_t>(values[i]);
      above = bits > above ? bits : above;
      below = static_cast<uint32_t>(bits) > below ? static_cast<uint32_t>(bits) : below;
    }
    highs[block] = same_bits<float>(above);
    lows[block] = same_bits<float>(below);
    const int32_t depth = static_cast<int32_t>(below & 0x7FFFFFFFu);
    peak = above > peak ? above : peak;
    peak = depth > peak ? depth : peak;
  }
  return same_bits<float>(peak);
}

bool min_max_scales(const RowRules& rules, const float* lows, const float* highs, size_t blocks, float* scales) {
  const uint32_t dropped = (1u << rules.dropped_bits) - 1;
  const Floats lowest(rules.element.lowest), highest(rules.element.highest);
  for (size_t block = 0; block < blocks; block += kWidth) {
    const size_t left = blocks - block;
    const Floats low = load_up_to(lows + block, left, 0.0f), high = load_up_to(highs + block, left, 0.0f);
    Floats scale = magnitude(larger(high / highest, low / lowest));
    if (rules.is_signed) {
      // A difference's sign bit is the comparison, and also the sign of the smaller scale.
      const Floats mirrored = magnitude(smaller(low / highest, high / lowest));
      scale = from_bits(to_bits(smaller(scale, mirrored)) + (to_bits(mirrored - scale) & Bits<Floats>(kSignMask)));
    }
    store_up_to(scales + block, left, scale);
  }
  for (size_t block = 0; block < blocks; ++block) {
    const float size = same_bits<float>(same_bits<int32_t>(scales[block]) & ~kSignMask);
    if (size > rules.least_start && size < rules.most_start) {
      scales[block] = with_bits_dropped(scales[block], dropped, dropped);
    } else if (highs[block] == lows[block]) {  // a block of zeros
      scales[block] = rules.smallest_scale;
    } else {
      return false;
    }
  }
  return true;
}

void scale_multiples(const RowRules& rules, const float* scales, size_t blocks, const float* __restrict factors,
                     size_t count, float* __restrict candidates) {
  const uint32_t dropped = (1u << rules.dropped_bits) - 1;
  for (size_t block = 0; block < blocks; ++block, candidates += count) {
    const float scale = scales[block];
    if (scale == rules.smallest_scale) {  // a block of zeros
      for (size_t c = 0; c < count; ++c) candidates[c] = scale;
    } else {
      for (size_t c = 0; c < count; ++c) candidates[c] = with_bits_dropped(scale * factors[c], dropped / 2, dropped);
    }
  }
}

void least_errors(const float* errors, size_t blocks, size_t count, uint32_t* places) {
  const uint32_t last = static_cast<uint32_t>(count - 1);
  for (size_t block = 0; block < blocks; ++block, errors += count) {
    // Two loops with no branch. Errors are never negative, so their bits order like them.
    uint32_t least = ~0u, first = last;
    for (uint32_t c = 0; c <= last; ++c) {
      const uint32_t bits = same_bits<uint32_t>(errors[c]);
      least = bits < least ? bits : least;
    }
    for (uint32_t c = 0; c <= last; ++c) {
      const uint32_t place = c | (0u - (same_bits<uint32_t>(errors[c]) != least));
      first = place < first ? place : first;
    }
    places[block] = static_cast<uint32_t>(block * count) + first;
  }
}

// With zero points, a block has to be whole vectors: the lanes past its end would count.
RowSums encode_row(const CodeRules& rules, const float* values, const float* scales, const float* zero_points,
                   size_t blocks, uint8_t* __restrict codes) {
  constexpr size_t kRun = 1024;
  const Floats lowest(rules.element.lowest), highest(rules.element.highest);
  const Floats below(rules.element.lowest - 0.5f), above(rules.element.highest + 0.5f);
  const size_t width = rules.width;
  const int offset = rules.code_offset;
  Floats signal(0.0f), noise(0.0f);
  Bits<Floats> clipped(0);
  // Levels gather across blocks, since only a long loop narrows them to bytes quickly.
  alignas(64) float levels[kRun + kWidth];
  size_t held = 0;
  const auto narrow = [&] {
    for (size_t i = 0; i < held; ++i) codes[i] = static_cast<uint8_t>(static_cast<int>(levels[i]) + offset);
    codes += held;
    held = 0;
  };
  for (size_t block = 0; block < blocks; ++block, values += width) {
    const Floats scale(scales[block]), zero_point(zero_points ? zero_points[block] : 0.0f);
    for (size_t i = 0; i < width; i += kWidth) {
      const Floats value = load_up_to(values + i, width - i, 0.0f), ratio = value / scale + zero_point;
      const Floats level = rounded(clamp(ratio, lowest, highest)), error = subtract_product(value, level - zero_point, scale);
      signal = multiply_add(value, value, signal);
      noise = multiply_add(error, error, noise);
      clipped = clipped - (to_bits(smaller(above - ratio, ratio - below)) >> 31);
      store(levels + held, level);
      if ((held += width - i < kWidth ? width - i : kWidth) >= kRun) narrow();
    }
  }
  narrow();
  return {sum_lanes(signal), sum_lanes(noise), static_cast<int64_t>(sum_lanes(to_float(clipped)))};
}

void add_squares(const float* values, size_t count, float* sums, float* peaks) {
  for (size_t i = 0; i < count; i += kWidth) {
    const size_t left = count - i;
    const Floats value = load_up_to(values + i, left, 0.0f), square = value * value;
    store_up_to(sums + i, left, load_up_to(sums + i, left, 0.0f) + square);
    store_up_to(peaks + i, left, larger(load_up_to(peaks + i, left, 0.0f), square));
  }
}

constexpr RowLoops kRowLoops = {widen_row,    block_ranges, min_max_scales, scale_multiples, errors_by_clipping,
                                least_errors, encode_row,   trial_terms,    term_products,   add_squares};

}  // namespace
}  // namespace ptq
