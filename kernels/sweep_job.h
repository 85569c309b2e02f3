// The column sweep's arguments. Like body.h, this header has data only.
#pragma once

#include "body.h"

namespace ptq {

// The widest panel whose errors, for one strip of rows, stay in the L1 cache.
constexpr size_t kMostSweepColumns = 128;

// A panel of a weight matrix, transposed so that neighbouring lanes hold neighbouring rows. Every array
// is dense and [columns, rows], except `feedback`.
struct Sweep {
  const float* values;
  const float* anchors;
  const float* scales;
  const float* zero_points;  // or null
  const float* feedback;     // [columns, columns]; only the part below the diagonal is read
  float* levels;
  float* errors;
  size_t columns, rows;
  Element element;
};

}  // namespace ptq
