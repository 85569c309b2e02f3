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

// 2 if the second half of the factors is the negative of the first, and otherwise 1.
inline size_t signs_of(const std::vector<float>& factors) {
  const auto middle = factors.begin() + factors.size() / 2;
  return 1 + std::equal(factors.begin(), middle, middle, factors.end(), [](float a, float b) { return a == -b; });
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
        size_t count = factors.size();
        const size_t signs = signs_of(factors);
        // A narrow span of bfloat16 scales, as at 8 bits, has many repeats.
        if (blocks == 1 && signs == 1) count = std::unique(&candidates[0], &candidates[0] + count) - &candidates[0];
        const Problem problem{values, candidates.data(), nullptr, nullptr, blocks, job.rules.width, count,
                              0, job.rules.element, job.norm, unit};
        if (job.rules.element.highest > 1 && count <= signs * kMostInOneSign) {  // 2 bits clip most weights
          Job scoring = job_for(problem);
          scoring.sums = errors.data();
          loops.errors_by_clipping(scoring, signs);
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
