// The solver's small float32 products and substitutions, for which a library takes longer to start than to work.
#pragma once

#include "attention_loops.h"

namespace ptq {
namespace {

using products::kFloatColumns;
using products::kFloatRows;
using products::Matrix;

// Some of a matrix's rows from `column` on, as [count, kFloatColumns], with zeros past its last column.
PTQ_INLINE void gather(const Matrix& matrix, size_t row, size_t count, size_t column, float* strip) {
  const size_t width = matrix.columns - column < kFloatColumns ? matrix.columns - column : kFloatColumns;
  if (width < kFloatColumns) memset(strip, 0, count * kFloatColumns * sizeof(float));
  for (size_t at = 0; at < count; ++at, strip += kFloatColumns) {
    const float* values = matrix.values + (row + at) * matrix.row_stride + column * matrix.column_stride;
    if (width == kFloatColumns && matrix.column_stride == 1) {
      memcpy(strip, values, kFloatColumns * sizeof(float));
    } else {
      for (size_t c = 0; c < width; ++c) strip[c] = values[c * matrix.column_stride];
    }
  }
}

// The other way, into a matrix whose rows are contiguous.
PTQ_INLINE void scatter(const float* strip, size_t row, size_t count, size_t column, const Matrix& matrix) {
  const size_t width = matrix.columns - column < kFloatColumns ? matrix.columns - column : kFloatColumns;
  for (size_t at = 0; at < count; ++at, strip += kFloatColumns) {
    float* values = matrix.values + (row + at) * matrix.row_stride + column;
    for (size_t c = 0; c < width; ++c) values[c] = strip[c];
  }
}

PTQ_INLINE Strided part_of(const Matrix& matrix, size_t row, size_t column) {
  return {matrix.values + row * matrix.row_stride + column * matrix.column_stride, matrix.row_stride, matrix.column_stride};
}

void multiply_floats(const Matrix& left, const Matrix& right, const Matrix& out, size_t row, size_t column) {
  constexpr size_t kDepth = 128;
  alignas(64) float strip[kDepth * kFloatColumns], tile[kFloatRows * kFloatColumns];
  const size_t rows = out.rows - row < kFloatRows ? out.rows - row : kFloatRows;
  for (size_t start = 0; start < right.rows; start += kDepth) {
    const size_t count = right.rows - start < kDepth ? right.rows - start : kDepth;
    gather(right, start, count, column, strip);
    multiply(tile, rows, kFloatColumns, part_of(left, row, start), strip, count, start > 0);
  }
  scatter(tile, row, rows, column, out);
}

void substitute(const Matrix& triangle, bool is_upper, const Matrix& values, size_t column, float* solved) {
  constexpr size_t kStep = 6;
  const size_t size = values.rows;
  gather(values, 0, size, column, solved);
  for (size_t done = 0; done < size; done += kStep) {
    const size_t count = size - done < kStep ? size - done : kStep;
    const size_t first = is_upper ? size - done - count : done, earlier = is_upper ? size - done : 0;
    alignas(64) float sums[kStep * kFloatColumns] = {};
    multiply(sums, count, kFloatColumns, part_of(triangle, first, earlier), solved + earlier * kFloatColumns, done, false);
    for (size_t turn = 0; turn < count; ++turn) {
      const size_t own = is_upper ? count - 1 - turn : turn, from = first + (is_upper ? own + 1 : 0);
      float *sum = sums + own * kFloatColumns, *row = solved + (first + own) * kFloatColumns;
      multiply(sum, 1, kFloatColumns, part_of(triangle, first + own, from), solved + from * kFloatColumns, turn, true);
      for (size_t c = 0; c < kFloatColumns; ++c) row[c] -= sum[c];
    }
  }
  scatter(solved, 0, size, column, values);
}

}  // namespace
}  // namespace ptq
