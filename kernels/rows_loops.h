// A CPU body's loops around the scale search. Like loops.h, which it builds on, it has internal linkage.
// The plain ones are left to the compiler to vectorize.
#pragma once

#include "loops.h"
#include "rows_job.h"
#include "unclipped.h"

namespace ptq {
namespace {

PTQ_INLINE float with_bits_dropped(float scale, uint32_t added, uint32_t dropped) {
  return same_bits<float>((same_bits<uint32_t>(scale) + added) & ~dropped);
}

void widen_row(const uint16_t* __restrict bfloat16, size_t count, float* __restrict values) {
  for (size_t i = 0; i < count; ++i) values[i] = same_bits<float>(uint32_t{bfloat16[i]} << 16);
}

float min_max_scales(const RowRules& rules, const float* values, size_t blocks, float* scales) {
  const uint32_t dropped = (1u << rules.dropped_bits) - 1;
  const float lowest = rules.element.lowest, highest = rules.element.highest;
  float peak = 0.0f;
  for (size_t block = 0; block < blocks; ++block, values += rules.width) {
    // The bits of floats of one sign order like integers, with NaN beyond infinity.
    int32_t above = 0;
    uint32_t below = 0x80000000u;
    for (size_t i = 0; i < rules.width; ++i) {
      const int32_t bits = same_bits<int32_t>(values[i]);
      above = bits > above ? bits : above;
      below = static_cast<uint32_t>(bits) > below ? static_cast<uint32_t>(bits) : below;
    }
    if (above >= kExponentMask || (below & 0x7FFFFFFFu) >= kExponentMask) return -1.0f;
    const float high = same_bits<float>(above), low = same_bits<float>(below);
    const float positive = high / highest > low / lowest ? high / highest : low / lowest;
    const float negative = low / highest < high / lowest ? low / highest : high / lowest;
    const bool is_negative = rules.is_signed && -negative < positive;
    const float size = is_negative ? -negative : positive;
    if (high == 0.0f && low == 0.0f) {
      scales[block] = rules.smallest_scale;
    } else if (size > rules.least_start && size < rules.most_start) {
      scales[block] = with_bits_dropped(is_negative ? negative : positive, dropped, dropped);
    } else {
      return -1.0f;
    }
    peak = high > peak ? high : peak;
    peak = -low > peak ? -low : peak;
  }
  return peak;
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

void least_error_scales(const float* candidates, const float* errors, size_t blocks, size_t count, float* scales) {
  const uint32_t last = static_cast<uint32_t>(count - 1);
  for (size_t block = 0; block < blocks; ++block, candidates += count, errors += count) {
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
    scales[block] = candidates[first];
  }
}

RowSums encode_row(const RowRules& rules, const float* values, const float* scales, size_t blocks,
                   uint8_t* __restrict codes) {
  constexpr size_t kRun = 256;
  const IntegerGrid<Floats, false> grid{Floats(rules.element.lowest), Floats(rules.element.highest)};
  const float below = rules.element.lowest - 0.5f, above = rules.element.highest + 0.5f;
  const int offset = rules.code_offset;
  Floats signal(0.0f), noise(0.0f);
  int32_t clipped = 0;
  alignas(64) float ratios[kRun], levels[kRun];
  for (size_t block = 0; block < blocks; ++block) {
    const Floats scale(scales[block]);
    for (size_t done = 0, count; done < rules.width; done += count, values += count, codes += count) {
      count = rules.width - done < kRun ? rules.width - done : kRun;
      for (size_t i = 0; i < count; i += kWidth) {
        const Floats value = load_up_to(values + i, count - i, 0.0f), ratio = value / scale;
        const Floats level = grid.level(ratio, Floats(0.0f)), error = subtract_product(value, level, scale);
        signal = multiply_add(value, value, signal);
        noise = multiply_add(error, error, noise);
        store(ratios + i, ratio);
        store(levels + i, level);
      }
      for (size_t i = 0; i < count; ++i) codes[i] = static_cast<uint8_t>(static_cast<int>(levels[i]) + offset);
      for (size_t i = 0; i < count; ++i) clipped += (ratios[i] > above) | (ratios[i] < below);
    }
  }
  return {sum_lanes(signal), sum_lanes(noise), clipped};
}

constexpr RowLoops kRowLoops = {widen_row, min_max_scales, scale_multiples, errors_by_clipping,
                                least_error_scales, encode_row};

}  // namespace
}  // namespace ptq
