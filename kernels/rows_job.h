// The arguments of quantizing whole rows in one pass. Like body.h, this header has data only.
#pragma once

#include <stdint.h>

#include "body.h"

namespace ptq {

// Symmetric integers, with a float scale for each block of `width` neighbours in a row.
struct RowRules {
  Element element;
  size_t width;
  bool is_signed;
  int dropped_bits;  // of a float32's mantissa, which the scales' dtype lacks
  float smallest_scale;
  float least_start, most_start;  // the min-max scales whose candidates can all be stored
  int code_offset;
};

struct RowSums {
  float signal, noise;
  int64_t clipped;
};

constexpr size_t kMostInOneSign = 64;

// A body's loops over `blocks` blocks.
struct RowLoops {
  void (*widen)(const uint16_t* bfloat16, size_t count, float* values);
  // Returns the largest magnitude, or -1 if a block is not finite or its scale is out of range.
  float (*min_max)(const RowRules& rules, const float* values, size_t blocks, float* scales);
  void (*multiples)(const RowRules& rules, const float* scales, size_t blocks, const float* factors, size_t count,
                    float* candidates);
  void (*errors_by_clipping)(const Job& job, size_t signs);
  void (*least)(const float* candidates, const float* errors, size_t blocks, size_t count, float* scales);
  RowSums (*encode)(const RowRules& rules, const float* values, const float* scales, size_t blocks, uint8_t* codes);
};

}  // namespace ptq
