// The search for the terms of GGUF's K-quants, a row at a time. `searched_terms` in ptq_cli/scales/terms.py defines it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <vector>

#include "rows.h"

namespace ptq {

// As in terms.py.
struct Trials {
  std::vector<float> stretches, shifts;
  std::vector<double> factors;
};

struct TermRows {
  RowArrays arrays;
  TermRules rules;
  Trials trials;
  std::vector<float> nudges;  // multiples of the factors
  double norm;
  float least_peak, most_peak;  // of the rows that it takes, beside those of zeros
  float* terms;                 // [rows, blocks, kinds, 1 + groups]
};

// The nearest fp16 to a magnitude within fp16's range, but never zero.
inline float rounded_factor(float factor) {
  constexpr float kSmallest = 0x1p-24f, kSmallestNormal = 0x1p-14f;
  if (factor < kSmallestNormal) return std::max(factor + 0.75f - 0.75f, kSmallest);  // floats near 0.75 are 2^-24 apart
  uint32_t bits;
  std::memcpy(&bits, &factor, sizeof bits);
  bits = (bits + 0xFFF) & ~uint32_t{0x1FFF};
  std::memcpy(&factor, &bits, sizeof bits);
  return factor;
}

// One thread's search, with its scratch arrays.
class TermSearch {
 public:
  TermSearch(const Body& body, const TermRows& job)
      : body_(body), loops_(*body.row_loops), job_(job), rules_(job.rules),
        kinds_(1 + rules_.has_offsets), groups_(job.arrays.columns / rules_.width), blocks_(groups_ / rules_.groups),
        block_terms_(kinds_ * (1 + rules_.groups)), lows_(groups_), highs_(groups_), covering_(groups_),
        found_(blocks_ * block_terms_), totals_(blocks_), picks_(groups_), nudged_(blocks_ * 2 * job.nudges.size()) {
    const size_t most = groups_ * std::max(job.trials.stretches.size(), job.nudges.size());
    for (auto* each : {&scales_, &zero_points_, &errors_, &multipliers_[0], &multipliers_[1]}) each->resize(most);
  }

  // Fills in a row's terms and codes. False if its weights are beyond what the job takes.
  bool quantize(const float* values, size_t row) {
    const float peak = loops_.ranges(values, groups_, rules_.width, lows_.data(), highs_.data());
    if (!(peak < job_.most_peak) || (peak && peak < job_.least_peak)) return false;
    values_ = values;
    unit_ = unit_for(peak, rules_.code_offset);
    terms_ = job_.terms + row * blocks_ * block_terms_;
    for (size_t group = 0; group < groups_; ++group) covering_[group] = covering(lows_[group], highs_[group]);

    std::fill(totals_.begin(), totals_.end(), NAN);
    for (double multiple : job_.trials.factors) {
      search(job_.trials, multiple, [](size_t) { return true; });
    }
    for (size_t block = 0; block < blocks_; ++block) {
      if (!is_peaked(block)) continue;
      search({{1.0f}, {0.0f}, {}}, 1.0, [this](size_t each) { return is_peaked(each); });
      break;
    }
    encode(row);
    return true;
  }

 private:
  float covering(float low, float high) const {
    const float lowest = rules_.element.lowest, highest = rules_.element.highest;
    if (rules_.has_offsets) return high / (highest - lowest) - low / (highest - lowest);
    const float positive = std::max(high / highest, low / lowest), negative = std::min(low / highest, high / lowest);
    return -negative < positive ? negative : positive;
  }

  // The least and the largest magnitude of a block's groups in `array`.
  std::pair<float, float> extremes(const std::vector<float>& array, size_t block) const {
    float least = INFINITY, most = 0.0f;
    for (size_t group = block * rules_.groups; group < (block + 1) * rules_.groups; ++group) {
      least = std::min(least, std::abs(array[group]));
      most = std::max(most, std::abs(array[group]));
    }
    return {least, most};
  }

  bool is_peaked(size_t block) const {
    const auto [least, most] = extremes(covering_, block);
    return 2 * rules_.most_multiplier * least < most;
  }

  // A block's factor of one kind, which its groups' multipliers follow.
  float* terms_of(float* terms, size_t block, size_t kind) const {
    return terms + block * block_terms_ + kind * (1 + rules_.groups);
  }

  // Searches under `multiple` times the factors that just reach. The blocks that `may_change` keep what is better.
  template <class MayChange>
  void search(const Trials& trials, double multiple, MayChange may_change) {
    choose_multipliers(trials, static_cast<float>(multiple / rules_.most_multiplier));
    score_nudges();
    const size_t count = job_.nudges.size();
    for (size_t block = 0; block < blocks_; ++block) {
      float* totals = &errors_[block * rules_.groups * count];
      for (size_t group = 1; group < rules_.groups; ++group) {
        for (size_t c = 0; c < count; ++c) totals[c] += totals[group * count + c];
      }
      const size_t best = std::min_element(totals, totals + count) - totals;
      if (totals[best] >= totals_[block] || !may_change(block)) continue;
      totals_[block] = totals[best];
      std::copy_n(terms_of(found_.data(), block, 0), block_terms_, terms_of(terms_, block, 0));
      for (size_t kind = 0; kind < kinds_; ++kind) {
        *terms_of(terms_, block, kind) = nudged_[(2 * block + kind) * count + best];
      }
    }
  }

  void choose_multipliers(const Trials& trials, float share) {
    const size_t count = trials.stretches.size();
    for (size_t block = 0; block < blocks_; ++block) {
      const size_t first = block * rules_.groups, at = first * count;
      const float factors[2] = {rounded_factor(extremes(covering_, block).second * share),
                                rounded_factor(extremes(lows_, block).second * share)};
      for (size_t kind = 0; kind < kinds_; ++kind) *terms_of(found_.data(), block, kind) = factors[kind];
      loops_.trial_terms(rules_, {&covering_[first], &lows_[first], factors, trials.stretches.data(), trials.shifts.data()},
                         {&multipliers_[0][at], &multipliers_[1][at]}, {&scales_[at], &zero_points_[at], count});
    }
    score(count);
    loops_.least(errors_.data(), groups_, count, picks_.data());
    for (size_t block = 0; block < blocks_; ++block) {
      for (size_t kind = 0; kind < kinds_; ++kind) {
        float* chosen = terms_of(found_.data(), block, kind) + 1;
        for (size_t i = 0; i < rules_.groups; ++i) chosen[i] = multipliers_[kind][picks_[block * rules_.groups + i]];
      }
    }
  }

  void score_nudges() {
    const size_t count = job_.nudges.size();
    for (size_t block = 0; block < blocks_; ++block) {
      float* factors = &nudged_[2 * block * count];
      for (size_t kind = 0; kind < kinds_; ++kind) {
        const float factor = *terms_of(found_.data(), block, kind);
        for (size_t c = 0; c < count; ++c) factors[kind * count + c] = rounded_factor(factor * job_.nudges[c]);
      }
      const size_t at = block * rules_.groups * count;
      loops_.products(rules_, factors, terms_of(found_.data(), block, 0), {&scales_[at], &zero_points_[at], count});
    }
    score(count);
  }

  void score(size_t count) {
    const Problem problem{values_, scales_.data(), zero_points(), job_.arrays.importance, groups_, rules_.width, count,
                          groups_, rules_.element, job_.norm, unit_};
    quantize_error(body_, problem, 1, errors_.data());
  }

  void encode(size_t row) {
    for (size_t block = 0, group = 0; block < blocks_; ++block) {
      const float *scale = terms_of(terms_, block, 0), *offset = terms_of(terms_, block, kinds_ - 1);
      for (size_t i = 1; i <= rules_.groups; ++i, ++group) {
        scales_[group] = scale[0] * scale[i];
        zero_points_[group] = offset[0] * offset[i] / scales_[group] + rules_.element.lowest;
      }
    }
    job_.arrays.encode(loops_, rules_, values_, scales_.data(), zero_points(), row);
  }

  const float* zero_points() const { return rules_.has_offsets ? zero_points_.data() : nullptr; }

  const Body& body_;
  const RowLoops& loops_;
  const TermRows& job_;
  const TermRules& rules_;
  const size_t kinds_, groups_, blocks_, block_terms_;
  std::vector<float> lows_, highs_, covering_;  // for each group
  std::vector<float> found_, totals_;           // this search's terms, and each block's least error so far
  std::vector<uint32_t> picks_;
  std::vector<float> nudged_;                                         // [blocks, 2, nudges]
  std::vector<float> scales_, zero_points_, errors_, multipliers_[2];  // [groups, candidates]
  const float* values_ = nullptr;
  float* terms_ = nullptr;
  double unit_ = 1.0;
};

// False, with the outputs incomplete, if a row is beyond what the job takes.
inline bool quantize_term_rows(const Body& body, const TermRows& job, size_t threads) {
  return job.arrays.each_row(*body.row_loops, threads, [&] { return TermSearch(body, job); });
}

}  // namespace ptq
