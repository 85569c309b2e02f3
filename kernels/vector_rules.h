// Rounding a group of weights to a codebook's vectors, written once for the CPU's lanes and for CUDA.
#pragma once

#include "vector_job.h"

namespace ptq {
namespace {

// One vector's problem with its signs taken out: find the entry g with the least (aims - g)' metric (aims - g).
template <class Lanes, int kLength>
struct Aim {
  Lanes aims[kLength];
  Lanes metric[kLength][kLength];  // the lower triangle, doubled below the diagonal

  // What the errors of the columns from kFirst to kLast cost among themselves.
  template <int kFirst, int kLast>
  PTQ_INLINE Lanes cost(const Lanes* errors) const {
    Lanes total(0.0f);
    for (int j = kFirst; j < kLast; ++j) {
      Lanes row = metric[j][j] * errors[j];
      for (int i = kFirst; i < j; ++i) row = multiply_add(metric[j][i], errors[i], row);
      total = multiply_add(row, errors[j], total);
    }
    return total;
  }
};

template <class Lanes>
PTQ_INLINE auto numbered(Lanes cost, int number, int mask) {
  using Bits = decltype(to_bits(cost));
  return (to_bits(cost) & Bits(~mask)) + Bits(number);
}

// The signs of `count` values, as 1 or -1. Where those and the `negatives` before them are odd in number, the one that
// costs least is turned over.
template <class Lanes, class Bits>
PTQ_INLINE void choose_signs(const Lanes* values, const float* diagonal, size_t stride, int count, bool is_even,
                             Bits negatives, Lanes* signs) {
  Bits keys[kSignRun], least(0x7FFFFFFF);
  for (int j = 0; j < count; ++j) {
    negatives = negatives + (to_bits(values[j]) >> 31);
    keys[j] = numbered(magnitude(values[j] * Lanes(diagonal[j * stride])), j, kSignRun - 1);
    least = smaller(least, keys[j]);
  }
  for (int j = 0; j < count; ++j) {
    const Bits turn = negatives & Bits(is_even) & (((least - keys[j]) >> 31) + Bits(1));
    signs[j] = Lanes(1.0f) - Lanes(2.0f) * to_float(((to_bits(values[j]) >> 31) + turn) & Bits(1));
  }
}

// Fills in the `levels` of `values`, which are in units of the scale, and returns their cost.
// nearest(aim, entry) gives the vector of one book that serves an Aim best.
template <int kLength, class Lanes, class Nearest>
PTQ_INLINE Lanes round_group(const Lanes* values, const float* couplings, int width, int sign_rule, Lanes* levels,
                             Nearest nearest) {
  using Bits = decltype(to_bits(values[0]));
  Lanes total(0.0f);
  for (int start = 0; start < width; start += kLength) {
    const float* own = couplings + start * width + start;
    const int left = kSignRun - start % kSignRun;
    Lanes reached[kSignRun], signs[kSignRun], entry[kLength];
    for (int j = 0; j < left; ++j) reached[j] = values[start + j], signs[j] = Lanes(1.0f);
    for (int i = 0; i < start; ++i) {
      const Lanes error = values[i] - levels[i];
      for (int j = 0; j < kLength; ++j) reached[j] = multiply_add(Lanes(own[j * width + i - start]), error, reached[j]);
    }
    if (sign_rule != kInVectors) {
      Bits negatives(0);
      for (int i = start - start % kSignRun; i < start; ++i) negatives = negatives + (to_bits(levels[i]) >> 31);
      choose_signs(reached, own, width + 1, left, sign_rule == kEvenSigns, negatives, signs);
    }
    Aim<Lanes, kLength> aim;
    for (int j = 0; j < kLength; ++j) {
      aim.aims[j] = reached[j] * signs[j];
      aim.metric[j][j] = Lanes(own[j * width + j]);
      for (int i = 0; i < j; ++i) aim.metric[j][i] = Lanes(2 * own[j * width + i]) * signs[i] * signs[j];
    }
    nearest(aim, entry);
    for (int j = 0; j < kLength; ++j) levels[start + j] = entry[j] * signs[j], entry[j] = aim.aims[j] - entry[j];
    total = total + aim.template cost<0, kLength>(entry);
  }
  return total;
}

// Tries each scale with each book. `rows` reads and writes this call's rows, and finds their nearest vectors.
template <int kLength, class Lanes, class Rows>
PTQ_INLINE void search_group(const VectorSearch& job, size_t matrix, size_t group, const Rows& rows) {
  const int width = static_cast<int>(job.width);
  const float* couplings = job.couplings + (matrix * job.groups + group) * job.width * job.width;
  Lanes ratios[kWidestGroup], levels[kWidestGroup], best[kWidestGroup], chosen(0.0f), least(0.0f);
  for (int j = 0; j < width; ++j) best[j] = Lanes(0.0f);
  for (size_t candidate = 0; candidate < job.candidates; ++candidate) {
    const Lanes scale = rows.read(job.scales + (group * job.candidates + candidate) * job.rows);
    for (int j = 0; j < width; ++j) ratios[j] = rows.read(job.values + (group * job.width + j) * job.rows) / scale;
    for (int book = 0; book < job.codebook.books; ++book) {
      const auto nearest = [&](const Aim<Lanes, kLength>& aim, Lanes* entry) { rows.nearest(aim, book, entry); };
      const Lanes cost =
          magnitude(round_group<kLength>(ratios, couplings, width, job.codebook.signs, levels, nearest) * scale * scale);
      using Bits = decltype(to_bits(cost));
      const Bits wins = candidate || book ? (to_bits(cost) - to_bits(least)) >> 31 : Bits(-1);
      const auto keep = [&](Lanes& kept, Lanes found) {
        kept = from_bits((to_bits(found) & wins) + (to_bits(kept) & (Bits(-1) - wins)));
      };
      keep(least, cost), keep(chosen, scale);
      for (int j = 0; j < width; ++j) keep(best[j], levels[j]);
    }
  }
  for (int j = 0; j < width; ++j) rows.write(job.levels + (group * job.width + j) * job.rows, best[j]);
  rows.write(job.chosen + group * job.rows, chosen);
  rows.write(job.costs + group * job.rows, least);
}

}  // namespace
}  // namespace ptq
