// The arguments of quantizing whole rows in one pass. Like body.h, this header has data only.
#pragma once

#include <stdint.h>

#include "body.h"

namespace ptq {

// Integers, with a scale for each `width` neighbours in a row.
struct CodeRules {
  Element element;
  size_t width;
  int code_offset;
};

// Symmetric, with float scales.
struct RowRules : CodeRules {
  bool is_signed;
  int dropped_bits;  // of a float32's mantissa, which the scales' dtype lacks
  float smallest_scale;
  float least_start, most_start;  // the min-max scales whose candidates can all be stored
};

// A K-quant, in whose blocks each group's scale and any offset is a whole multiple of an fp16 factor.
struct TermRules : CodeRules {
  size_t groups;  // in a block
  bool has_offsets;
  float most_multiplier;
};

// What to try in the groups of one block.
struct BlockTrials {
  const float *scales, *lows;       // each group's min-max scale and lowest weight
  const float* factors;             // of the scales, and of the offsets
  const float *stretches, *shifts;  // one for each candidate
};

// Arrays of [groups, count].
struct Candidates {
  float *scales, *zero_points;
  size_t count;
};

struct Multipliers {
  float *of_scales, *of_offsets;
};

struct RowSums {
  float signal, noise;
  int64_t clipped;
};

constexpr size_t kMostInOneSign = 64;

// A body's loops over the `blocks` runs of weights that each have a scale.
struct RowLoops {
  void (*widen)(const uint16_t* bfloat16, size_t count, float* values);
  // The ranges include zero. Returns the largest magnitude, which is not finite if a weight is not.
  float (*ranges)(const float* values, size_t blocks, size_t width, float* lows, float* highs);
  // False if a scale is out of range.
  bool (*min_max)(const RowRules& rules, const float* lows, const float* highs, size_t blocks, float* scales);
  void (*multiples)(const RowRules& rules, const float* scales, size_t blocks, const float* factors, size_t count,
                    float* candidates);
  void (*errors_by_clipping)(const Job& job, size_t signs);
  // Where each block's least error is among all.
  void (*least)(const float* errors, size_t blocks, size_t count, uint32_t* places);
  RowSums (*encode)(const CodeRules& rules, const float* values, const float* scales, const float* zero_points,
                    size_t blocks, uint8_t* codes);
  // For one block of a K-quant: the storable candidates nearest to the trials.
  void (*trial_terms)(const TermRules& rules, const BlockTrials& block, Multipliers multipliers, Candidates tried);
  // And those that the multipliers in its `terms` give under other `factors`, which are [2, count].
  void (*products)(const TermRules& rules, const float* factors, const float* terms, Candidates tried);
  // Adds one row to its columns' sums of squares and largest squares.
  void (*add_squares)(const float* values, size_t count, float* sums, float* peaks);
};

}  // namespace ptq
