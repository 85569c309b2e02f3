// The vector search in a CPU body, with a row in each lane. Like loops.h, which it builds on, it has internal linkage.
#pragma once

#include "loops.h"
#include "vector_rules.h"

namespace ptq {
namespace {

struct RowsInLanes {
  const Codebook& codebook;
  size_t first, count;

  PTQ_INLINE Floats read(const float* row) const { return load_up_to(row + first, count, 1.0f); }
  PTQ_INLINE void write(float* row, Floats x) const { store_up_to(row + first, count, x); }

  // Entries share few heads and tails, so all that is left for each one is the term that joins its two halves.
  template <int kLength>
  void nearest(const Aim<Floats, kLength>& aim, int book, Floats* entry) const {
    constexpr int kHalf = kLength / 2;
    Floats errors[kLength], tail_costs[kMostTails];
    for (int tail = 0; tail < codebook.tail_count; ++tail) {
      for (int j = 0; j < kHalf; ++j) errors[kHalf + j] = aim.aims[kHalf + j] - Floats(codebook.tails[tail * kHalf + j]);
      tail_costs[tail] = aim.template cost<kHalf, kLength>(errors);
    }
    auto least = to_bits(Floats(0x1p127f));
    for (int number = book * codebook.entries, last = number + codebook.entries; number < last;) {
      for (int j = 0; j < kHalf; ++j) errors[j] = aim.aims[j] - Floats(codebook.vectors[number * kLength + j]);
      Floats head_cost = aim.template cost<0, kHalf>(errors), slopes[kHalf];
      for (int j = 0; j < kHalf; ++j) {
        slopes[j] = aim.metric[kHalf + j][0] * errors[0];
        for (int i = 1; i < kHalf; ++i) slopes[j] = multiply_add(aim.metric[kHalf + j][i], errors[i], slopes[j]);
        head_cost = multiply_add(slopes[j], aim.aims[kHalf + j], head_cost);
      }
      for (const int end = codebook.links[2 * number + 1]; number < end; ++number) {
        const float* tail = codebook.vectors + number * kLength + kHalf;
        Floats cost = head_cost + tail_costs[codebook.links[2 * number]];
        for (int j = 0; j < kHalf; ++j) cost = subtract_product(cost, slopes[j], Floats(tail[j]));
        least = smaller(least, numbered(cost, number, kEntryMask));
      }
    }
    float numbers[kWidth], lanes[kLength][kWidth];
    store(numbers, to_float(least & decltype(least)(kEntryMask)));
    for (size_t lane = 0; lane < kWidth; ++lane) {
      for (int j = 0; j < kLength; ++j) lanes[j][lane] = codebook.vectors[static_cast<int>(numbers[lane]) * kLength + j];
    }
    for (int j = 0; j < kLength; ++j) entry[j] = load(lanes[j]);
  }
};

// Items are the rows of each group in turn.
void search_vectors(const VectorSearch& job, size_t first, size_t last) {
  const size_t height = job.rows / job.matrices;
  for (size_t item = first, count; item < last; item += count) {
    const size_t row = item % job.rows;
    count = height - row % height < last - item ? height - row % height : last - item;
    count = count < kWidth ? count : kWidth;
    const RowsInLanes rows{job.codebook, row, count};
    job.codebook.length == 8 ? search_group<8, Floats>(job, row / height, item / job.rows, rows)
                             : search_group<4, Floats>(job, row / height, item / job.rows, rows);
  }
}

}  // namespace
}  // namespace ptq
