// The column sweep's arguments. Like body.h, this header has data only.
#pragma once

#include "body.h"

namespace ptq {

// On a CPU, the widest panel whose errors, for one strip of rows, stay in the L1 cache.
constexpr size_t kMostSweepColumns = 128;

// Weight matrices of one shape, side by side, and transposed so that neighbouring lanes hold neighbouring rows.
// Every array is dense and [columns, rows], except `feedback`.
struct Sweep {
  const float* values;
  const float* anchors;
  const float* scales;
  const float* zero_points;  // or null
  const float* feedback;     // [matrices, columns, columns]; only the part below each diagonal is read
  float* levels;
  float* errors;
  float* misses;
  size_t columns, rows, matrices;
  Element element;
};

}  // namespace ptq
