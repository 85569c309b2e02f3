// One tile of a product. A body first defines `Sums`, kLanes of 32 bits, with its operations, and the kRows x kVectors
// of them that fit in its registers.
#pragma once

#include <string.h>

#include "job.h"
#include "unrolled.h"

namespace ptq::products {
namespace {

constexpr size_t kColumns = kVectors * kLanes;
constexpr size_t kPairsAtOnce = 256;  // so that the right side's stay in the L1 cache
static_assert(kTileRows % kRows == 0 && kTileColumns % kColumns == 0 && kPanel % kLanes == 0);

// Where a line's first pair lies, in pairs.
PTQ_INLINE size_t start_of(const Packed& packed, size_t line) {
  return packed.in_panels ? line / kPanel * kPanel * packed.pairs + line % kPanel : line * packed.pairs;
}

template <size_t kLeftStep, class Code>
PTQ_INLINE void add_products(const int32_t* const* left, const Code* const* right, size_t first, size_t last,
                             int32_t* tile) {
  Sums sums[kRows][kVectors];
  PTQ_UNROLLED for (size_t r = 0; r < kRows; ++r) {
    PTQ_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
      sums[r][v] = first ? load_sums(tile + r * kTileColumns + v * kLanes) : broadcast(0);
    }
  }
  for (size_t pair = first; pair < last; ++pair) {
    Sums columns[kVectors];
    PTQ_UNROLLED for (size_t v = 0; v < kVectors; ++v) columns[v] = load_pairs(right[v] + 2 * kPanel * pair);
    PTQ_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      const Sums row = broadcast(left[r][kLeftStep * pair]);
      PTQ_UNROLLED for (size_t v = 0; v < kVectors; ++v) sums[r][v] = add_pair_products(sums[r][v], row, columns[v]);
    }
  }
  PTQ_UNROLLED for (size_t r = 0; r < kRows; ++r) {
    PTQ_UNROLLED for (size_t v = 0; v < kVectors; ++v) store_sums(tile + r * kTileColumns + v * kLanes, sums[r][v]);
  }
}

template <size_t kLeftStep, class Code>
void fill_tile(const Product& job, size_t row, size_t column, size_t rows, size_t columns, int32_t* tile) {
  // Places past the edge repeat the first line, and their sums are not used.
  const int32_t* left[kTileRows];
  const Code* right[kTileColumns / kLanes];
  for (size_t r = 0; r < kTileRows; ++r) {
    left[r] = static_cast<const int32_t*>(job.left.codes) + start_of(job.left, job.first_row + row + (r < rows ? r : 0));
  }
  for (size_t c = 0; c < kTileColumns; c += kLanes) {
    const size_t line = job.first_column + column + (c < columns ? c : 0);
    right[c / kLanes] = static_cast<const Code*>(job.right.codes) + 2 * start_of(job.right, line);
  }
  const size_t pairs = job.left.pairs < job.right.pairs ? job.left.pairs : job.right.pairs;
  for (size_t first = 0; first < pairs; first += kPairsAtOnce) {
    const size_t last = pairs - first < kPairsAtOnce + kPairsAtOnce / 4 ? pairs : first + kPairsAtOnce;
    for (size_t c = 0; c < columns; c += kColumns) {
      for (size_t r = 0; r < rows; r += kRows) {
        if (job.is_lower && column + c >= row + r + kRows) continue;
        add_products<kLeftStep>(left + r, right + c / kLanes, first, last, tile + r * kTileColumns + c);
      }
    }
    if (last == pairs) break;
  }
}

void multiply_tile(const Product& job, size_t row, size_t column) {
  const size_t rows = job.rows - row < kTileRows ? job.rows - row : kTileRows;
  const size_t columns = job.columns - column < kTileColumns ? job.columns - column : kTileColumns;
  alignas(64) int32_t tile[kTileRows * kTileColumns];
  if (job.left.in_panels) {
    fill_tile<kPanel, int16_t>(job, row, column, rows, columns, tile);
  } else if (job.right.is_int8) {
    fill_tile<1, int8_t>(job, row, column, rows, columns, tile);
  } else {
    fill_tile<1, int16_t>(job, row, column, rows, columns, tile);
  }
  const float* column_scales = job.right.scales + job.first_column + column;
  for (size_t r = 0; r < rows; ++r) {
    const size_t at = (row + r) * job.columns + column, lower = row + r < column ? 0 : row + r - column + 1;
    const size_t count = job.is_lower && lower < columns ? lower : columns;
    const float scale = job.left.scales[job.first_row + row + r];
    const int32_t* sums = tile + r * kTileColumns;
    if (job.is_float64) {
      double* out = static_cast<double*>(job.out) + at;
      for (size_t c = 0; c < count; ++c) out[c] += static_cast<float>(sums[c]) * scale * column_scales[c];
    } else {
      float* out = static_cast<float*>(job.out) + at;
      for (size_t c = 0; c < count; ++c) out[c] = static_cast<float>(sums[c]) * scale * column_scales[c];
    }
  }
}

}  // namespace
}  // namespace ptq::products
