// The column sweep's loops in a CPU body. Like loops.h, which it builds on, it has internal linkage.
#pragma once

#include "loops.h"
#include "sweep_job.h"

namespace ptq {
namespace {

// Each sum waits for its last multiply-add, so several vectors of rows go side by side.
constexpr size_t kStripVectors = 8;

template <class Grid>
void sweep_strip(const Sweep& job, size_t first, size_t count, Grid grid) {
  Floats errors[kMostSweepColumns][kStripVectors];
  const size_t vectors = vectors_for(count), matrix = first / (job.rows / job.matrices);
  for (size_t column = 0; column < job.columns; ++column) {
    const float* feedback = job.feedback + (matrix * job.columns + column) * job.columns;
    Floats carried[kStripVectors];
    for (size_t v = 0; v < kStripVectors; ++v) carried[v] = errors[column][v] = Floats(0.0f);
    for (size_t earlier = 0; earlier < column; ++earlier) {
      const Floats share(feedback[earlier]);
      for (size_t v = 0; v < kStripVectors; ++v) carried[v] = multiply_add(share, errors[earlier][v], carried[v]);
    }
    // A copy, so that the sums above can stay in registers although the loop below has no fixed length.
    for (size_t v = 0; v < kStripVectors; ++v) errors[column][v] = carried[v];
    for (size_t v = 0; v < vectors; ++v) {
      const size_t at = column * job.rows + first + v * kWidth, left = count - v * kWidth;
      const Floats scale = load_up_to(job.scales + at, left, 1.0f);
      const Floats zero_point = job.zero_points ? load_up_to(job.zero_points + at, left, 0.0f) : Floats(0.0f);
      const Floats value = load_up_to(job.values + at, left, 0.0f) + errors[column][v];
      const Floats level = grid.level(value / scale, zero_point);
      errors[column][v] = subtract_product(load_up_to(job.anchors + at, left, 0.0f), level, scale);
      store_up_to(job.levels + at, left, level);
      store_up_to(job.errors + at, left, errors[column][v]);
      store_up_to(job.misses + at, left, subtract_product(value, level, scale));
    }
  }
}

void sweep_rows(const Sweep& job, size_t first, size_t last) {
  with_grid<Floats>(job.element, job.zero_points, [&](auto grid) {
    constexpr size_t kStrip = kStripVectors * kWidth;
    const size_t height = job.rows / job.matrices;
    for (size_t row = first, count; row < last; row += count) {
      count = height - row % height < last - row ? height - row % height : last - row;
      count = count < kStrip ? count : kStrip;
      sweep_strip(job, row, count, grid);
    }
  });
}

}  // namespace
}  // namespace ptq
