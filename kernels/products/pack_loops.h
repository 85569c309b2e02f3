// Scaling lines and rounding them to codes. The loops are plain enough for a compiler to vectorize.
#pragma once

#include <math.h>
#include <string.h>

#include "bf16.h"
#include "inline.h"
#include "job.h"

namespace ptq::products {
namespace {

constexpr size_t kStrip = 16 * kPanel;  // the lines that are read side by side, where they are neighbours in memory

// Where a line's first word lies, in words.
PTQ_INLINE size_t start_of(const Packed& packed, size_t line) {
  return packed.in_panels ? line / kPanel * kPanel * packed.words + line % kPanel : line * packed.words;
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
PTQ_INLINE uint32_t code_bits(float scaled) {
  const float shifted = scaled + 12582912.0f;
  uint32_t bits;
  memcpy(&bits, &shifted, sizeof bits);
  return bits;
}

// Stores a line's scale, and returns its inverse. A scale that is not finite makes the line's products so too.
PTQ_INLINE float set_scale(float* scale, double size) {
  *scale = static_cast<float>(size);
  return size > 1e-37 ? static_cast<float>(1 / size) : 0.0f;
}

// In float64, where no float32's square overflows or vanishes.
template <class Value>
double norm_of(const Value* values, size_t count) {
  double sums[16] = {}, total = 0;
  size_t at = 0;
  for (; at + 16 <= count; at += 16) {
    for (size_t lane = 0; lane < 16; ++lane) sums[lane] += double{widened(values[at + lane])} * widened(values[at + lane]);
  }
  for (; at < count; ++at) total += double{widened(values[at])} * widened(values[at]);
  for (const double sum : sums) total += sum;
  return sqrt(total);
}

// As integers, magnitudes keep their order, and NaN is the largest.
PTQ_INLINE uint32_t larger_bits(uint32_t peak, float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (bits & 0x7FFFFFFF) > peak ? bits & 0x7FFFFFFF : peak;
}

template <class Value>
double peak_of(const Value* values, size_t count) {
  uint32_t peak = 0;
  for (size_t at = 0; at < count; ++at) peak = larger_bits(peak, widened(values[at]));
  float value;
  memcpy(&value, &peak, sizeof value);
  return value;
}

// Each line is contiguous. In panels, those past the last are zeros.
template <class Value, class Code>
void pack_along(const Source& source, const Packed& packed, size_t first, size_t last) {
  constexpr size_t kRun = 512;
  Code run[kRun];
  for (size_t line = first; line < last; ++line) {
    const size_t depth = line < source.lines ? source.depth : 0;
    const Value* values = static_cast<const Value*>(source.values) + (depth ? line * source.line_stride : 0);
    const double size = sizeof(Code) == 1 ? peak_of(values, depth) / 127 : norm_of(values, depth) / kNorm;
    const float factor = set_scale(packed.scales + line, size);
    for (size_t start = 0; start < 2 * packed.words; start += kRun) {
      const size_t count = 2 * packed.words - start < kRun ? 2 * packed.words - start : kRun;
      const size_t given = depth <= start ? 0 : depth - start < count ? depth - start : count;
      Code* codes = packed.in_panels ? run : static_cast<Code*>(packed.codes) + 2 * line * packed.words + start;
      for (size_t at = 0; at < given; ++at) codes[at] = static_cast<Code>(code_bits(widened(values[start + at]) * factor));
      for (size_t at = given; at < count; ++at) codes[at] = 0;
      if (!packed.in_panels) continue;
      Code* place = static_cast<Code*>(packed.codes) + 2 * start_of(packed, line);
      for (size_t at = 0; at < count; at += 2) memcpy(place + (start + at) * kPanel, run + at, 2 * sizeof(Code));
    }
  }
}

// Lines are neighbours in memory, and go to panels of 16-bit codes.
template <class Value>
void pack_across(const Source& source, const Packed& packed, size_t first, size_t last) {
  const size_t count = (last < source.lines ? last : source.lines) - first;
  const Value* values = static_cast<const Value*>(source.values) + first;
  const auto row_at = [&](size_t at) { return values + at * source.depth_stride; };
  const auto factor_at = [&](size_t at) { return source.factors ? source.factors[at] : 1.0f; };
  double sums[kStrip] = {};
  float factors[kStrip];
  uint32_t pairs[kStrip] = {};
  for (size_t at = 0; at < source.depth; ++at) {
    const Value* row = row_at(at);
    const float weight = factor_at(at);
    for (size_t line = 0; line < count; ++line) {
      const double value = widened(row[line]) * weight;
      sums[line] += value * value;
    }
  }
  for (size_t line = 0; line < last - first; ++line) {
    factors[line] = set_scale(packed.scales + first + line, sqrt(sums[line]) / kNorm);
  }
  for (size_t pair = 0; pair < packed.words; ++pair) {
    const size_t even = 2 * pair < source.depth ? 2 * pair : 0, odd = 2 * pair + 1 < source.depth ? 2 * pair + 1 : 0;
    const Value *low = row_at(even), *high = row_at(odd);
    const float low_weight = 2 * pair < source.depth ? factor_at(even) : 0.0f, high_weight = odd ? factor_at(odd) : 0.0f;
    for (size_t line = 0; line < count; ++line) {
      pairs[line] = (code_bits(widened(low[line]) * low_weight * factors[line]) & 0xFFFF) |
                    code_bits(widened(high[line]) * high_weight * factors[line]) << 16;
    }
    for (size_t line = 0; line < last - first; line += kPanel) {
      uint32_t* place = static_cast<uint32_t*>(packed.codes) + (first + line) * packed.words + pair * kPanel;
      memcpy(place, pairs + line, kPanel * sizeof *place);
    }
  }
}

template <class Value>
void pack_of(const Source& source, const Packed& packed, size_t first, size_t last) {
  if (packed.is_int8) return pack_along<Value, int8_t>(source, packed, first, last);
  if (source.depth_stride == 1 && !source.factors) return pack_along<Value, int16_t>(source, packed, first, last);
  for (; first < last; first += kStrip) {
    pack_across<Value>(source, packed, first, last - first < kStrip ? last : first + kStrip);
  }
}

void pack(const Source& source, const Packed& packed, size_t first, size_t last) {
  (source.is_bf16 ? pack_of<uint16_t> : pack_of<float>)(source, packed, first, last);
}

}  // namespace
}  // namespace ptq::products
