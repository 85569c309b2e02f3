// A CPU body's loops for the terms of one block. Like loops.h, which it builds on, it has internal linkage.
#pragma once

#include "loops.h"
#include "rows_job.h"

namespace ptq {
namespace {

template <class F>
PTQ_INLINE F rounded(F x) {
  return x + F(kRoundingShift) - F(kRoundingShift);
}

void trial_terms(const TermRules& rules, const BlockTrials& block, Multipliers multipliers, Candidates tried) {
  const Floats most(rules.most_multiplier), scale_factor(block.factors[0]), offset_factor(block.factors[1]);
  const float middle = (rules.element.highest - rules.element.lowest) / 2;
  for (size_t group = 0; group < rules.groups; ++group) {
    const float scale = block.scales[group];
    // Beside a far larger group, even the least multiplier is too coarse, and only the first codes are of use.
    const Floats below(2 * scale < block.factors[0] ? rounded(scale * middle / block.factors[0]) : middle);
    const Floats centre(-block.lows[group] - scale * middle);
    for (size_t c = 0; c < tried.count; c += kWidth) {
      const size_t at = group * tried.count + c, left = tried.count - c;
      const Floats ratio = Floats(scale) * load_up_to(block.stretches + c, left, 1.0f) / scale_factor;
      const Floats size = clamp(rounded(magnitude(ratio)), Floats(1.0f), most);
      const Floats multiplier = from_bits(to_bits(size) + (to_bits(ratio) & Bits<Floats>(kSignMask)));
      const Floats step = multiplier * scale_factor;
      store_up_to(multipliers.of_scales + at, left, multiplier);
      store_up_to(tried.scales + at, left, step);
      if (!rules.has_offsets) continue;
      const Floats offset = step * (load_up_to(block.shifts + c, left, 0.0f) + below) + centre;
      const Floats steps_down = rounded(clamp(offset / offset_factor, Floats(0.0f), most));
      store_up_to(multipliers.of_offsets + at, left, steps_down);
      store_up_to(tried.zero_points + at, left, steps_down * offset_factor / step + Floats(rules.element.lowest));
    }
  }
}

void term_products(const TermRules& rules, const float* factors, const float* terms, Candidates tried) {
  for (size_t group = 0; group < rules.groups; ++group) {
    for (size_t c = 0; c < tried.count; c += kWidth) {
      const size_t at = group * tried.count + c, left = tried.count - c;
      const Floats step = load_up_to(factors + c, left, 1.0f) * Floats(terms[1 + group]);
      store_up_to(tried.scales + at, left, step);
      if (!rules.has_offsets) continue;
      const Floats offset = load_up_to(factors + tried.count + c, left, 0.0f) * Floats(terms[2 + rules.groups + group]);
      store_up_to(tried.zero_points + at, left, offset / step + Floats(rules.element.lowest));
    }
  }
}

}  // namespace
}  // namespace ptq
