// Picks the rounding rule and the power rule for a job. Every body goes through this. Include a lane header first.
#pragma once

#include "body.h"
#include "rounding.h"

namespace ptq {
namespace {

template <class F, class Grid, class Run>
PTQ_INLINE void with_power(const Job& job, Grid grid, Run run) {
  const float p = static_cast<float>(job.problem.norm);
  if (p == 0.5f) return run(grid, ExactPower<F, 1>{}, job.sum_factor);
  if (p == 1.0f) return run(grid, ExactPower<F, 2>{}, job.sum_factor);
  if (p == 1.5f) return run(grid, ExactPower<F, 3>{}, job.sum_factor);
  if (p == 2.0f) return run(grid, ExactPower<F, 4>{}, job.sum_factor);
  if (p == 2.4f) return run(grid, TwelveFifthsPower<F>{}, job.sum_factor);
  if (p == 2.5f) return run(grid, ExactPower<F, 5>{}, job.sum_factor);
  if (p == 3.0f) return run(grid, ExactPower<F, 6>{}, job.sum_factor);
  if (p == 3.5f) return run(grid, ExactPower<F, 7>{}, job.sum_factor);
  if (p == 4.0f) return run(grid, ExactPower<F, 8>{}, job.sum_factor);
  // For a very high p the factor is beyond float32, so it goes into the exponent.
  run(grid, AnyPower<F>{F(p), F(job.log2_sum_factor)}, 1.0f);
}

template <class F, class Run>
PTQ_INLINE void with_grid(const Element element, const float* zero_points, Run run) {
  if (element.mantissa_bits > 0) {
    run(FloatGrid<F>(element.highest, element.mantissa_bits, element.min_exponent));
  } else if (element.mantissa_bits == kTableRule) {
    run(TableGrid<F>{});
  } else if (zero_points) {
    run(IntegerGrid<F, true>{F(element.lowest), F(element.highest)});
  } else {
    run(IntegerGrid<F, false>{F(element.lowest), F(element.highest)});
  }
}

// Calls run(grid, power, sum_factor).
template <class F, class Run>
PTQ_INLINE void with_rules(const Job& job, Run run) {
  with_grid<F>(job.problem.element, job.problem.zero_points, [&](auto grid) { with_power<F>(job, grid, run); });
}

}  // namespace
}  // namespace ptq
