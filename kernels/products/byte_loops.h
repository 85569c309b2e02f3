// Rounding lines to bytes, which VNNI multiplies twice as fast as 16-bit codes.
//
// Eight bits are too few for a line with outliers. So each run along the depth is first mixed by a Hadamard matrix with
// random signs, as in QuIP# (Tseng et al., 2024). That spreads an outlier over its run, and changes no dot product.
#pragma once

#include "bf16.h"
#include "pack_loops.h"

namespace ptq::products {
namespace {

constexpr size_t kWordsInRun = kMixed / 4;
constexpr size_t kByteStrip = 4 * kPanel;
constexpr size_t kMostKept = 8192;  // mixed values that wait for their line's scale. Later ones are mixed again.

// With the factor that makes the matrix orthogonal.
struct Signs {
  float values[kMixed] = {};
  constexpr Signs() {
    for (size_t at = 0; at < kMixed; ++at) values[at] = 0x243F6A8885A308D3 >> at & 1 ? 0.125f : -0.125f;
  }
};
constexpr Signs kSigns;

// A long line has smaller codes, so that no dot product overflows 32 bits.
PTQ_INLINE float set_byte_scale(float* scale, uint32_t peak_bits, size_t depth) {
  float peak;
  memcpy(&peak, &peak_bits, sizeof peak);
  const double highest = floor(sqrt(2147483647.0 / static_cast<double>(depth + kMixed)));
  return set_scale(scale, peak / (highest < 127 ? highest : 127));
}

PTQ_INLINE void butterflies(const float* from, float* to) {
  for (size_t at = 0; at < kMixed / 2; ++at) {
    to[at] = from[2 * at] + from[2 * at + 1];
    to[at + kMixed / 2] = from[2 * at] - from[2 * at + 1];
  }
}

template <class Value>
PTQ_INLINE void mix_along(const Value* values, size_t count, float* mixed) {
  alignas(64) float even[kMixed], odd[kMixed];
  if (count >= kMixed) {
    for (size_t at = 0; at < kMixed; ++at) even[at] = widened(values[at]) * kSigns.values[at];
  } else {
    for (size_t at = 0; at < kMixed; ++at) even[at] = at < count ? widened(values[at]) * kSigns.values[at] : 0.0f;
  }
  butterflies(even, odd);
  butterflies(odd, even);
  butterflies(even, odd);
  butterflies(odd, even);
  butterflies(even, odd);
  butterflies(odd, mixed);
}

// Each line is contiguous. In panels, those past the last are zeros.
template <class Value>
void pack_bytes_along(const Source& source, const Packed& packed, size_t first, size_t last) {
  const size_t runs = packed.words / kWordsInRun, step = packed.in_panels ? kPanel : 1;
  alignas(64) float kept[kMostKept + kMixed];
  alignas(64) int8_t codes[kMixed];
  for (size_t line = first; line < last; ++line) {
    const size_t depth = line < source.lines ? source.depth : 0;
    const Value* values = static_cast<const Value*>(source.values) + (depth ? line * source.line_stride : 0);
    const auto mixed = [&](size_t start, bool is_again) {
      float* run = kept + (start < kMostKept ? start : kMostKept);
      if (!is_again || start >= kMostKept) mix_along(values + (depth ? start : 0), depth ? depth - start : 0, run);
      return run;
    };
    uint32_t peaks[kMixed] = {}, peak = 0;
    for (size_t run = 0; run < runs; ++run) {
      const float* own = mixed(run * kMixed, false);
      for (size_t at = 0; at < kMixed; ++at) peaks[at] = larger_bits(peaks[at], own[at]);
    }
    for (const uint32_t each : peaks) peak = each > peak ? each : peak;
    const float factor = set_byte_scale(packed.scales + line, peak, source.depth);
    uint32_t* place = static_cast<uint32_t*>(packed.codes) + start_of(packed, line);
    uint32_t sums[kMixed] = {}, sum = 0;
    for (size_t run = 0; run < runs; ++run, place += kWordsInRun * step) {
      const float* own = mixed(run * kMixed, true);
      for (size_t at = 0; at < kMixed; ++at) {
        const uint32_t bits = code_bits(own[at] * factor);
        codes[at] = static_cast<int8_t>(bits);
        sums[at] += bits - code_bits(0);
      }
      if (step == 1) memcpy(place, codes, kMixed);
      for (size_t word = 0; step > 1 && word < kWordsInRun; ++word) memcpy(place + word * step, codes + 4 * word, 4);
    }
    for (const uint32_t each : sums) sum += each;
    *place = sum;
  }
}

// Mixes four rows of a strip, which are `kApart` rows from each other.
template <size_t kApart>
PTQ_INLINE void mix_fours(float (*rows)[kByteStrip]) {
  for (size_t four = 0; four < kMixed / 4; ++four) {
    float(*own)[kByteStrip] = rows + four / kApart * 4 * kApart + four % kApart;
    for (size_t line = 0; line < kByteStrip; ++line) {
      const float a = own[0][line], b = own[kApart][line], c = own[2 * kApart][line], d = own[3 * kApart][line];
      own[0][line] = (a + b) + (c + d);
      own[kApart][line] = (a - b) + (c - d);
      own[2 * kApart][line] = (a + b) - (c + d);
      own[3 * kApart][line] = (a - b) - (c - d);
    }
  }
}

template <class Value>
void mix_across(const Source& source, size_t start, size_t first, size_t count, float (*rows)[kByteStrip]) {
  if (count < kByteStrip || start + kMixed > source.depth) memset(rows, 0, kMixed * sizeof *rows);
  for (size_t at = start; at < start + kMixed && at < source.depth; ++at) {
    const Value* row = static_cast<const Value*>(source.values) + at * source.depth_stride + first;
    const float weight = kSigns.values[at - start] * (source.factors ? source.factors[at] : 1.0f);
    float* own = rows[at - start];
    if (count == kByteStrip) {
      for (size_t line = 0; line < kByteStrip; ++line) own[line] = widened(row[line]) * weight;
    } else {
      for (size_t line = 0; line < count; ++line) own[line] = widened(row[line]) * weight;
    }
  }
  mix_fours<1>(rows);
  mix_fours<4>(rows);
  mix_fours<16>(rows);
}

// Lines are neighbours in memory, and go to panels.
template <class Value>
void pack_bytes_across(const Source& source, const Packed& packed, size_t first, size_t last) {
  const size_t count = (last < source.lines ? last : source.lines) - first, runs = packed.words / kWordsInRun;
  alignas(64) float rows[kMixed][kByteStrip], factors[kByteStrip] = {};
  alignas(64) uint32_t peaks[kByteStrip] = {}, sums[kByteStrip] = {}, words[kByteStrip];
  const auto put = [&](size_t word, const uint32_t* of_lines) {
    for (size_t line = 0; line < last - first; line += kPanel) {
      uint32_t* place = static_cast<uint32_t*>(packed.codes) + (first + line) * packed.words + word * kPanel;
      memcpy(place, of_lines + line, kPanel * sizeof *place);
    }
  };
  for (size_t run = 0; run < runs; ++run) {
    mix_across<Value>(source, run * kMixed, first, count, rows);
    for (const auto& row : rows) {
      for (size_t line = 0; line < kByteStrip; ++line) peaks[line] = larger_bits(peaks[line], row[line]);
    }
  }
  for (size_t line = 0; line < last - first; ++line) {
    factors[line] = set_byte_scale(packed.scales + first + line, peaks[line], source.depth);
  }
  for (size_t run = 0; run < runs; ++run) {
    mix_across<Value>(source, run * kMixed, first, count, rows);
    for (size_t word = 0; word < kWordsInRun; ++word) {
      for (size_t line = 0; line < kByteStrip; ++line) {
        const auto bits = [&](size_t at) { return code_bits(rows[4 * word + at][line] * factors[line]); };
        const uint32_t a = bits(0), b = bits(1), c = bits(2), d = bits(3);
        words[line] = (a & 0xFF) | (b & 0xFF) << 8 | (c & 0xFF) << 16 | d << 24;
        sums[line] += a + b + c + d - 4 * code_bits(0);
      }
      put(run * kWordsInRun + word, words);
    }
  }
  put(runs * kWordsInRun, sums);
}

template <class Value>
void pack_bytes_of(const Source& source, const Packed& packed, size_t first, size_t last) {
  if (source.depth_stride == 1 && !source.factors) return pack_bytes_along<Value>(source, packed, first, last);
  for (; first < last; first += kByteStrip) {
    pack_bytes_across<Value>(source, packed, first, last - first < kByteStrip ? last : first + kByteStrip);
  }
}

void pack_any(const Source& source, const Packed& packed, size_t first, size_t last) {
  (!packed.is_mixed ? pack : source.is_bf16 ? pack_bytes_of<uint16_t> : pack_bytes_of<float>)(source, packed, first, last);
}

}  // namespace
}  // namespace ptq::products
