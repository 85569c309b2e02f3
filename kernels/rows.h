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

struct Rows {
  const void* values;  // [rows, columns]
  bool is_bfloat16;    // or else float32
  size_t rows, columns;
  RowRules rules;
  std::vector<std::vector<float>> rounds;  // each has the factors to try on the best scale so far
  double norm;
  float* scales;
  uint8_t* codes;
  double* sums;  // [rows, 3]: the squares of the weights and of their errors, and how many were clipped
};

// Whether the second half of the factors is the negative of the first, and the search is quicker for using that.
inline bool has_both_signs(const std::vector<float>& factors, const Element& element) {
  const size_t half = factors.size() / 2;
  if (factors.size() % 2 || half > kMostInOneSign || element.highest < 3) return false;  // 2 bits clip most weights
  return std::equal(factors.begin(), factors.begin() + half, factors.begin() + half,
                    [](float a, float b) { return a > 0.0f && a == -b; });
}

// Drops repeats among one block's candidates, as a narrow span of bfloat16 scales has many. Returns how many are left.
// They still fill whole vectors of every body, so that each one's error is summed as it would have been.
inline size_t without_repeats(float* candidates, size_t count) {
  constexpr size_t kWidestVector = 16;
  if (count % kWidestVector) return count;
  float* end = std::unique(candidates, candidates + count);
  while ((end - candidates) % kWidestVector) *end++ = candidates[0];
  return static_cast<size_t>(end - candidates);
}

// False, with the outputs incomplete, if a row is beyond what the rules allow.
inline bool quantize_rows(const Body& body, const Rows& job, size_t threads) {
  constexpr size_t kWeightsPerTask = size_t{1} << 18;
  const size_t blocks = job.columns / job.rules.width;
  const RowLoops& loops = *body.row_loops;
  std::atomic<bool> is_done{true};
  share_among_threads(job.rows, kWeightsPerTask / job.columns + 1, threads, [&](size_t first, size_t last) {
    size_t most = 0;
    for (const auto& factors : job.rounds) most = std::max(most, blocks * factors.size());
    std::vector<float> widened(job.is_bfloat16 ? job.columns : 0), candidates(most), errors(most);
    for (size_t row = first; row < last && is_done; ++row) {
      if (job.is_bfloat16) {
        loops.widen(static_cast<const uint16_t*>(job.values) + row * job.columns, job.columns, widened.data());
      }
      const float* values = job.is_bfloat16 ? widened.data() : static_cast<const float*>(job.values) + row * job.columns;
      float* scales = job.scales + row * blocks;
      const float peak = loops.min_max(job.rules, values, blocks, scales);
      if (peak < 0.0f) {
        is_done = false;
        return;
      }
      const double unit = peak ? std::ldexp(0.5, std::ilogb(peak / job.rules.code_offset)) : 1.0;
      for (const auto& factors : job.rounds) {
        loops.multiples(job.rules, scales, blocks, factors.data(), factors.size(), candidates.data());
        const bool is_mirrored = has_both_signs(factors, job.rules.element);
        size_t count = factors.size();
        if (blocks == 1 && !is_mirrored) count = without_repeats(candidates.data(), count);
        const Problem problem{values, candidates.data(), nullptr, nullptr, blocks, job.rules.width, count,
                              0, job.rules.element, job.norm, unit};
        if (is_mirrored) {
          Job scoring = job_for(problem);
          scoring.sums = errors.data();
          const auto least = std::min_element(factors.begin(), factors.begin() + factors.size() / 2);
          loops.errors_in_both_signs(scoring, least - factors.begin());
        } else {
          quantize_error(body, problem, 1, errors.data());
        }
        loops.least(candidates.data(), errors.data(), blocks, count, scales);
      }
      const RowSums sums = loops.encode(job.rules, values, scales, blocks, job.codes + row * job.columns);
      job.sums[3 * row] = sums.signal;
      job.sums[3 * row + 1] = sums.noise;
      job.sums[3 * row + 2] = static_cast<double>(sums.clipped);
    }
  });
  return is_done;
}

}  // namespace ptq
