#include "quantize_error.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "threads.h"

namespace ptq {
namespace {

// A task is about this many weight-candidate pairs: a little more work than starting a thread.
constexpr size_t kEvaluationsPerTask = size_t{1} << 20;

void sum_on_threads(const Body& body, const Job& job, size_t threads) {
  const size_t segments = job.problem.blocks * job.segments_per_block;
  const size_t evaluations = std::min(job.problem.width, kSegmentWidth) * job.problem.candidates;
  const size_t per_task = std::max<size_t>(1, kEvaluationsPerTask / evaluations);
  share_among_threads(segments, per_task, threads,
                      [&](size_t first, size_t last) { body.sum_segments(job, first, last); });
}

void add_up_segments(const Job& job, float* errors) {
  const size_t candidates = job.problem.candidates;
  std::vector<double> totals;
  const float* sums = job.sums;
  for (size_t block = 0; block < job.problem.blocks; ++block) {
    totals.assign(candidates, 0.0);
    for (size_t segment = 0; segment < job.segments_per_block; ++segment) {
      for (double& total : totals) total += *sums++;
    }
    for (double total : totals) *errors++ = static_cast<float>(total);
  }
}

}  // namespace

Job job_for(const Problem& problem) {
  const int exponent = std::clamp(std::ilogb(problem.unit), -126, 126);
  const double log2_sum_factor = problem.norm * (exponent - std::log2(problem.unit));
  Job job{};
  job.problem = problem;
  job.segments_per_block = (problem.width + kSegmentWidth - 1) / kSegmentWidth;
  job.input_factor = std::ldexp(1.0f, -exponent);
  job.sum_factor = static_cast<float>(std::exp2(log2_sum_factor));
  job.log2_sum_factor = static_cast<float>(log2_sum_factor);
  return job;
}

void quantize_error(const Body& body, const Problem& problem, size_t threads, float* errors) {
  if (problem.blocks == 0 || problem.candidates == 0 || problem.width == 0) {
    std::fill_n(errors, problem.blocks * problem.candidates, 0.0f);
    return;
  }
  Job job = job_for(problem);
  const bool is_split = job.segments_per_block > 1;
  std::vector<float> segment_sums;
  if (is_split) segment_sums.resize(problem.blocks * job.segments_per_block * problem.candidates);
  job.sums = is_split ? segment_sums.data() : errors;
  sum_on_threads(body, job, threads);
  if (is_split) add_up_segments(job, errors);
}

}  // namespace ptq
