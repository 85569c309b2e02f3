// The loops of a CPU body. Include a lane header first.
//
// Everything here has internal linkage and calls no library template, so code built for one instruction
// set cannot end up in another body.
#pragma once

#include <string.h>

#include "rules.h"

namespace ptq {
namespace {

constexpr size_t kWidth = kLanes;
static_assert(kSegmentWidth % kWidth == 0, "a staged segment is a whole number of vectors");

template <class To, class From>
PTQ_INLINE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

PTQ_INLINE size_t vectors_for(size_t count) { return (count + kWidth - 1) / kWidth; }

// Loads min(count, kWidth) floats and fills the other lanes with `padding`.
PTQ_INLINE Floats load_up_to(const float* source, size_t count, float padding) {
  if (count >= kWidth) return load(source);
  float lanes[kWidth];
  for (size_t i = 0; i < kWidth; ++i) lanes[i] = i < count ? source[i] : padding;
  return load(lanes);
}

PTQ_INLINE void store_up_to(float* target, size_t count, Floats x) {
  if (count >= kWidth) return store(target, x);
  float lanes[kWidth];
  store(lanes, x);
  for (size_t i = 0; i < count; ++i) target[i] = lanes[i];
}

// The two ways to fill a vector from an array. A candidate's terms take turns among kSums sums, because
// each addition has to wait for the one before it.
struct Broadcast {
  static constexpr size_t kSums = 2;
  static PTQ_INLINE Floats at(const float* array, size_t step) { return Floats(array[step]); }
  static PTQ_INLINE One at(One, size_t) { return {}; }
};

struct Consecutive {
  static constexpr size_t kSums = 4;
  static PTQ_INLINE Floats at(const float* array, size_t step) { return load(array + step * kWidth); }
  static PTQ_INLINE One at(One, size_t) { return {}; }
};

struct Segment {
  const float* weights;  // staged
  size_t width;
  const float* scales;
  const float* zero_points;
  size_t candidates;
  float* sums;
};

template <class Grid, class Power>
struct Scorer {
  Grid grid;
  Power power;
  float input_factor, sum_factor;

  // Does once per weight what all candidates share. Infinity becomes NaN, which every power passes on.
  PTQ_INLINE void stage(const float* values, size_t width, float* weights) const {
    for (size_t i = 0; i < width; i += kWidth) {
      const Floats x = load_up_to(values + i, width - i, values[i]) * Floats(input_factor);
      store(weights + i, Grid::fold(multiply_add(x, Floats(0.0f), x)));
    }
  }

  PTQ_INLINE Candidate<Floats> candidate(Floats scale, Floats zero_point) const {
    return Candidate<Floats>::from(Grid::fold(scale * Floats(input_factor)), zero_point);
  }

  // Sums `steps` vectors of terms for kCount vectors of candidates, which share each load of a weight.
  template <class Fill, size_t kCount, class Importance>
  PTQ_INLINE void sum(const float* weights, Importance importance, size_t steps,
                      const Candidate<Floats> (&candidates)[kCount], Floats (&totals)[kCount]) const {
    Floats sums[Fill::kSums][kCount];
    for (size_t j = 0; j < Fill::kSums; ++j) {
      for (size_t k = 0; k < kCount; ++k) sums[j][k] = Floats(0.0f);
    }

    size_t step = 0;
    if constexpr (Power::kIsLong) {
      // Two short loops overlap better in the processor's out-of-order window than one long one.
      constexpr size_t kBatch = 16;
      for (; step + kBatch <= steps; step += kBatch) {
        Floats errors[kBatch][kCount];
        for (size_t i = 0; i < kBatch; ++i) {
          const Floats weight = Fill::at(weights, step + i);
          for (size_t k = 0; k < kCount; ++k) errors[i][k] = grid.error(weight, candidates[k]);
        }
        for (size_t i = 0; i < kBatch; i += Fill::kSums) {
          for (size_t j = 0; j < Fill::kSums; ++j) {
            for (size_t k = 0; k < kCount; ++k) {
              sums[j][k] = power.add(sums[j][k], Fill::at(importance, step + i + j), errors[i + j][k]);
            }
          }
        }
      }
    } else {
      for (; step + Fill::kSums <= steps; step += Fill::kSums) {
        for (size_t j = 0; j < Fill::kSums; ++j) {
          add_step<Fill>(weights, importance, step + j, candidates, sums[j]);
        }
      }
    }
    for (; step < steps; ++step) add_step<Fill>(weights, importance, step, candidates, sums[0]);

    for (size_t k = 0; k < kCount; ++k) {
      totals[k] = sums[0][k];
      for (size_t j = 1; j < Fill::kSums; ++j) totals[k] = totals[k] + sums[j][k];
    }
  }

  template <class Fill, size_t kCount, class Importance>
  PTQ_INLINE void add_step(const float* weights, Importance importance, size_t step,
                           const Candidate<Floats> (&candidates)[kCount], Floats (&sums)[kCount]) const {
    const Floats weight = Fill::at(weights, step);
    for (size_t k = 0; k < kCount; ++k) {
      sums[k] = power.add(sums[k], Fill::at(importance, step), grid.error(weight, candidates[k]));
    }
  }

  template <size_t kCount, class Importance>
  PTQ_INLINE void score_candidate_vectors(const Segment& segment, Importance importance, size_t first) const {
    Candidate<Floats> candidates[kCount];
    for (size_t k = 0, c = first; k < kCount; ++k, c += kWidth) {
      const size_t left = segment.candidates - c;
      candidates[k] =
          candidate(load_up_to(segment.scales + c, left, 1.0f),
                    segment.zero_points ? load_up_to(segment.zero_points + c, left, 0.0f) : Floats(0.0f));
    }
    Floats totals[kCount];
    sum<Broadcast>(segment.weights, importance, segment.width, candidates, totals);
    for (size_t k = 0, c = first; k < kCount; ++k, c += kWidth) {
      store_up_to(segment.sums + c, segment.candidates - c, totals[k] * Floats(sum_factor));
    }
  }

  template <class Importance>
  PTQ_INLINE void candidates_across_lanes(const Segment& segment, Importance importance) const {
    size_t c = 0;
    for (; c + kWidth < segment.candidates; c += 2 * kWidth) {
      score_candidate_vectors<2>(segment, importance, c);
    }
    if (c < segment.candidates) score_candidate_vectors<1>(segment, importance, c);
  }

  template <class Importance>
  PTQ_INLINE void weights_across_lanes(const Segment& segment, Importance importance) const {
    const size_t steps = segment.width / kWidth, whole = steps * kWidth;
    // The lanes past the end get no importance.
    float tail_importance[kWidth] = {};
    for (size_t i = whole; i < segment.width; ++i) tail_importance[i - whole] = importance_at(importance, i);

    for (size_t c = 0; c < segment.candidates; ++c) {
      const float zero_point = segment.zero_points ? segment.zero_points[c] : 0.0f;
      const Candidate<Floats> candidates[1] = {candidate(Floats(segment.scales[c]), Floats(zero_point))};
      Floats totals[1];
      sum<Consecutive>(segment.weights, importance, steps, candidates, totals);
      if (whole < segment.width) {
        add_step<Consecutive>(segment.weights + whole, tail_importance, 0, candidates, totals);
      }
      segment.sums[c] = sum_lanes(totals[0]) * sum_factor;
    }
  }

  static PTQ_INLINE float importance_at(const float* importance, size_t i) { return importance[i]; }
  static PTQ_INLINE float importance_at(One, size_t) { return 1.0f; }
};

// Picks the layout that takes fewer vector steps. Adding up a vector's lanes costs about three.
PTQ_INLINE bool prefers_weights_across_lanes(size_t width, size_t candidates) {
  return candidates * (vectors_for(width) + 3) < vectors_for(candidates) * width;
}

template <class Grid, class Power>
void sum_with_power(const Job& job, size_t first, size_t last, Grid grid, Power power, float sum_factor) {
  const Problem problem = job.problem;
  const Scorer<Grid, Power> scorer{grid, power, job.input_factor, sum_factor * Power::kFactor};
  alignas(64) float weights[kSegmentWidth];

  size_t block = first / job.segments_per_block, start = first % job.segments_per_block * kSegmentWidth;
  for (size_t index = first; index < last; ++index) {
    const size_t width = problem.width - start < kSegmentWidth ? problem.width - start : kSegmentWidth;
    const size_t row = block * problem.candidates;
    const Segment segment{weights,
                          width,
                          problem.scales + row,
                          problem.zero_points ? problem.zero_points + row : nullptr,
                          problem.candidates,
                          job.sums + index * problem.candidates};
    scorer.stage(problem.values + block * problem.width + start, width, weights);

    const bool by_weights = prefers_weights_across_lanes(width, problem.candidates);
    if (problem.importance) {
      const float* importance = problem.importance + block % problem.importance_rows * problem.width + start;
      by_weights ? scorer.weights_across_lanes(segment, importance)
                 : scorer.candidates_across_lanes(segment, importance);
    } else {
      by_weights ? scorer.weights_across_lanes(segment, One{})
                 : scorer.candidates_across_lanes(segment, One{});
    }

    start += width;
    if (start == problem.width) {
      start = 0;
      ++block;
    }
  }
}

void sum_segments(const Job& job, size_t first, size_t last) {
  with_rules<Floats>(job, [&](auto grid, auto power, float sum_factor) {
    sum_with_power(job, first, last, grid, power, sum_factor);
  });
}

}  // namespace
}  // namespace ptq
