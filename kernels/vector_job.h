// The vector search's arguments. Like body.h, this header has data only.
#pragma once

#include "body.h"

namespace ptq {

constexpr int kWidestGroup = 32, kMostTails = 256;
constexpr int kSignRun = 8;  // the weights that share a parity
// An entry's number takes the place of the low bits of its cost, so that one minimum finds both.
constexpr int kEntryMask = 0xFFF;

enum Signs { kInVectors, kFreeSigns, kEvenSigns };

// `Codebook` in ptq_cli/formats/elements/codebook.py, which says what each array holds.
struct Codebook {
  const float* vectors;  // [books * entries, length]
  const float* tails;    // [tail_count, length / 2]
  const int* links;      // [books * entries, 2]
  int books, entries, length, tail_count, signs;
};

// Groups of columns of matrices that lie side by side. Every array is dense.
struct VectorSearch {
  const float* values;     // [groups, width, rows]
  const float* scales;     // [groups, candidates, rows]
  const float* couplings;  // [matrices, groups, width, width]
  float* levels;           // [groups, width, rows]
  float* chosen;           // [groups, rows]
  float* costs;            // [groups, rows]
  size_t groups, width, candidates, rows, matrices;
  Codebook codebook;
};

}  // namespace ptq
