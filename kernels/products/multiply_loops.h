// One tile of a product. A body first defines `Sums`, kLanes of 32 bits, with its operations, and the kRows x kVectors
// of them that fit in its registers. One that multiplies mixed bytes has the same operations for `TwoBytes`.
#pragma once

#include <string.h>

#include "bf16.h"
#include "pack_loops.h"
#include "unrolled.h"

namespace ptq::products {
namespace {

constexpr size_t kColumns = kVectors * kLanes;
constexpr size_t kWordsAtOnce = 256;  // so that the right side's stay in the L1 cache
static_assert(kTileRows % kRows == 0 && kTileColumns % kColumns == 0 && kPanel % kLanes == 0);

template <size_t kLeftStep, class Code>
PTQ_INLINE void add_products(const int32_t* const* left, const Code* const* right, size_t first, size_t last,
                             int32_t* tile) {
  Sums sums[kRows][kVectors];
  PTQ_UNROLLED for (size_t r = 0; r < kRows; ++r) {
    PTQ_UNROLLED for (size_t v = 0; v < kVectors; ++v) {
      sums[r][v] = first ? load_sums(tile + r * kTileColumns + v * kLanes) : broadcast(0);
    }
  }
  for (size_t word = first; word < last; ++word) {
    Sums columns[kVectors];
    PTQ_UNROLLED for (size_t v = 0; v < kVectors; ++v) columns[v] = load_words(right[v] + 2 * kPanel * word);
    PTQ_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      const Sums row = broadcast(left[r][kLeftStep * word]);
      PTQ_UNROLLED for (size_t v = 0; v < kVectors; ++v) sums[r][v] = add_words(sums[r][v], row, columns[v], Code{});
    }
  }
  PTQ_UNROLLED for (size_t r = 0; r < kRows; ++r) {
    PTQ_UNROLLED for (size_t v = 0; v < kVectors; ++v) store_sums(tile + r * kTileColumns + v * kLanes, sums[r][v]);
  }
}

// A part of the output comes from memory while its sums are worked out.
PTQ_INLINE void fetch_output([[maybe_unused]] const Product& job, [[maybe_unused]] size_t row, [[maybe_unused]] size_t column) {
#if defined(__GNUC__)
  for (size_t r = row; r < row + kRows && r < job.rows; ++r) {
    const char* out = static_cast<const char*>(job.out) + (r * job.columns + column) * job.out_itemsize;
    for (size_t at = 0; at < kColumns * job.out_itemsize; at += 64) __builtin_prefetch(out + at, 1, 2);
  }
#endif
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
  const size_t words = job.left.words - job.left.is_mixed;
  for (size_t first = 0; first < words; first += kWordsAtOnce) {
    const size_t last = words - first < kWordsAtOnce + kWordsAtOnce / 4 ? words : first + kWordsAtOnce;
    for (size_t c = 0; c < columns; c += kColumns) {
      for (size_t r = 0; r < rows; r += kRows) {
        if (job.is_lower && column + c >= row + r + kRows) continue;
        if (last == words) fetch_output(job, row + r, column + c);
        add_products<kLeftStep>(left + r, right + c / kLanes, first, last, tile + r * kTileColumns + c);
      }
    }
    if (last == words) break;
  }
}

// VNNI takes one side's bytes without a sign, so the right one's have 128 added. This is what a row's sums gain by that.
PTQ_INLINE uint32_t excess_of(const Packed& left, size_t line) {
  const size_t last = start_of(left, line) + (left.words - 1) * (left.in_panels ? kPanel : 1);
  return left.is_mixed ? 128 * static_cast<const uint32_t*>(left.codes)[last] : 0;
}

template <bool kHasBytes>
void multiply_tile(const Product& job, size_t row, size_t column) {
  const size_t rows = job.rows - row < kTileRows ? job.rows - row : kTileRows;
  const size_t columns = job.columns - column < kTileColumns ? job.columns - column : kTileColumns;
  alignas(64) int32_t tile[kTileRows * kTileColumns];
  if (job.left.is_mixed) {
    if constexpr (kHasBytes) {
      (job.left.in_panels ? fill_tile<kPanel, TwoBytes> : fill_tile<1, TwoBytes>)(job, row, column, rows, columns, tile);
    }
  } else if (job.left.in_panels) {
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
    const uint32_t* sums = reinterpret_cast<const uint32_t*>(tile) + r * kTileColumns;
    const uint32_t excess = excess_of(job.left, job.first_row + row + r);
    const auto value = [&](size_t c) {
      return static_cast<float>(static_cast<int32_t>(sums[c] - excess)) * scale * column_scales[c];
    };
    if (job.out_itemsize == sizeof(double)) {
      double* out = static_cast<double*>(job.out) + at;
      for (size_t c = 0; c < count; ++c) out[c] += value(c);
    } else if (job.out_itemsize == sizeof(float)) {
      float* out = static_cast<float*>(job.out) + at;
      for (size_t c = 0; c < count; ++c) out[c] = value(c);
    } else {
      uint16_t* out = static_cast<uint16_t*>(job.out) + at;
      for (size_t c = 0; c < count; ++c) out[c] = narrowed(value(c));
    }
  }
}

}  // namespace
}  // namespace ptq::products
