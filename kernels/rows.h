// From rows as they are stored to their scales, codes and errors, a row at a time, so that it stays in the cache.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "quantize_error.h"
#include "rows_job.h"
#include "threads.h"

namespace ptq {

struct StoredRows {
  const void* values;  // [rows, columns]
  bool is_bfloat16;    // or else float32
  size_t rows, columns;

  // One row in float32, for which `scratch` has room.
  const float* widened(const RowLoops& loops, size_t row, float* scratch) const {
    if (!is_bfloat16) return static_cast<const float*>(values) + row * columns;
    loops.widen(static_cast<const uint16_t*>(values) + row * columns, columns, scratch);
    return scratch;
  }
};

// What every pass over rows takes and fills, whatever its scales.
struct RowArrays : StoredRows {
  const float* importance;  // [columns], or null
  uint8_t* codes;
  double* sums;  // [rows, 3]: the squares of the weights and of their errors, and how many were clipped

  // Has each task's `new_search()` quantize its rows. False as soon as one of them fails to.
  template <class NewSearch>
  bool each_row(const RowLoops& loops, size_t threads, NewSearch new_search) const {
    constexpr size_t kWeightsPerTask = size_t{1} << 18;
    std::atomic<bool> is_done{true};
    share_among_threads(rows, kWeightsPerTask / columns + 1, threads, [&](size_t first, size_t last) {
      auto search = new_search();
      std::vector<float> scratch(columns);
      for (size_t row = first; row < last && is_done; ++row) {
        if (!search.quantize(widened(loops, row, scratch.data()), row)) is_done = false;
      }
    });
    return is_done;
  }

  void encode(const RowLoops& loops, const CodeRules& rules, const float* weights, const float* scales,
              const float* zero_points, size_t row) const {
    const RowSums own = loops.encode(rules, weights, scales, zero_points, columns / rules.width, codes + row * columns);
    sums[3 * row] = own.signal;
    sums[3 * row + 1] = own.noise;
    sums[3 * row + 2] = static_cast<double>(own.clipped);
  }
};

// A power of two near the step of a grid that reaches `peak`.
inline double unit_for(float peak, int steps) { return peak ? std::ldexp(0.5, std::ilogb(peak / steps)) : 1.0; }

struct Rows {
  RowArrays arrays;
  RowRules rules;
  std::vector<std::vector<float>> rounds;  // each has the factors to try on the best scale so far
  double norm;
  float* scales;
};

// 2 if the second half of the factors is the negative of the first, and otherwise 1.
inline size_t signs_of(const std::vector<float>& factors) {
  const auto middle = factors.begin() + factors.size() / 2;
  return 1 + std::equal(factors.begin(), middle, middle, factors.end(), [](float a, float b) { return a == -b; });
}

// One thread's search for symmetric float scales, with its scratch arrays.
class ScaleSearch {
 public:
  ScaleSearch(const Body& body, const Rows& job)
      : body_(body), loops_(*body.row_loops), job_(job), blocks_(job.arrays.columns / job.rules.width),
        lows_(blocks_), highs_(blocks_), picks_(blocks_) {
    size_t most = 0;
    for (const auto& factors : job.rounds) most = std::max(most, blocks_ * factors.size());
    candidates_.resize(most);
    errors_.resize(most);
  }

  // Fills in a row's scales and codes. False if its weights are beyond what the rules allow.
  bool quantize(const float* values, size_t row) {
    float* scales = job_.scales + row * blocks_;
    const float peak = loops_.ranges(values, blocks_, job_.rules.width, lows_.data(), highs_.data());
    if (!std::isfinite(peak) || !loops_.min_max(job_.rules, lows_.data(), highs_.data(), blocks_, scales)) return false;
    for (const auto& factors : job_.rounds) improve(values, unit_for(peak, job_.rules.code_offset), factors, scales);
    job_.arrays.encode(loops_, job_.rules, values, scales, nullptr, row);
    return true;
  }

 private:
  void improve(const float* values, double unit, const std::vector<float>& factors, float* scales) {
    constexpr size_t kFewEvaluations = 1024;  // in a block
    const RowRules& rules = job_.rules;
    float* candidates = candidates_.data();
    size_t count = factors.size();
    loops_.multiples(rules, scales, blocks_, factors.data(), count, candidates);
    const size_t signs = signs_of(factors);
    // A narrow span of bfloat16 scales, as at 8 bits, has many repeats.
    if (blocks_ == 1 && signs == 1) count = std::unique(candidates, candidates + count) - candidates;
    const Problem problem{values, candidates, nullptr, job_.arrays.importance, blocks_, rules.width, count,
                          blocks_, rules.element, job_.norm, unit};
    const bool clips_few = rules.element.highest > 1;  // 2 bits clip most weights
    const bool repays_sorting = signs == 2 || count * rules.width > kFewEvaluations;
    if (clips_few && repays_sorting && !problem.importance && count <= signs * kMostInOneSign) {
      Job scoring = job_for(problem);
      scoring.sums = errors_.data();
      loops_.errors_by_clipping(scoring, signs);
    } else {
      quantize_error(body_, problem, 1, errors_.data());
    }
    loops_.least(errors_.data(), blocks_, count, picks_.data());
    for (size_t block = 0; block < blocks_; ++block) scales[block] = candidates[picks_[block]];
  }

  const Body& body_;
  const RowLoops& loops_;
  const Rows& job_;
  const size_t blocks_;
  std::vector<float> lows_, highs_, candidates_, errors_;
  std::vector<uint32_t> picks_;
};

// False, with the outputs incomplete, if a row is beyond what the rules allow.
inline bool quantize_rows(const Body& body, const Rows& job, size_t threads) {
  return job.arrays.each_row(*body.row_loops, threads, [&] { return ScaleSearch(body, job); });
}

// Adds the rows to their columns' sums of squares and largest squares.
inline void add_column_squares(const Body& body, const StoredRows& stored, float* sums, float* peaks) {
  const RowLoops& loops = *body.row_loops;
  std::vector<float> scratch(stored.columns);
  for (size_t row = 0; row < stored.rows; ++row) {
    loops.add_squares(stored.widened(loops, row, scratch.data()), stored.columns, sums, peaks);
  }
}

}  // namespace ptq
