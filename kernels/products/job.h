// Matrix products in integers, which x86 multiplies two or four times as fast as float32. Like body.h, it has data only.
//
// A line is a row of the left matrix, or a column of the right one. In 16 bits, each is scaled to the same Euclidean
// norm, so by Cauchy and Schwarz no dot product overflows 32 bits. Sums are exact, whatever the body and the threads.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace ptq::products {

constexpr size_t kPanel = 16;     // lines
constexpr double kNorm = 32000;   // under the largest code, which a line with one large value reaches
constexpr size_t kTileRows = 96;  // of the output that one task fills
constexpr size_t kTileColumns = 128;
constexpr size_t kMixed = 64;  // the places along the depth that are mixed, for bytes

// Float32 or bf16 lines, with strides in elements. One of the two strides is 1.
struct Source {
  const void* values;
  bool is_bf16;
  size_t lines, depth, line_stride, depth_stride;
  const float* factors;  // for each place along the depth, or null
};

// A word is two codes along the depth, or four mixed bytes. A mixed line ends in a word with the sum of its codes.
// In panels they are [lines / kPanel, words, kPanel], else [lines, words].
struct Packed {
  void* codes;
  float* scales;
  size_t words;
  bool in_panels, is_int8, is_mixed;
};

// Half a word of mixed bytes.
struct TwoBytes {
  int8_t codes[2];
};

// out = left right', for a window of the lines of each. It is bf16 or float32, or float64, which is added to.
struct Product {
  Packed left, right;
  size_t first_row, rows, first_column, columns;
  void* out;
  size_t out_itemsize;
  bool is_lower;  // only the part on and below the diagonal is needed
};

constexpr size_t kQueries = 32;  // in a block of attention. A head's width is a multiple of it.

// Every array is dense, and [heads, positions, width]. Each `group` of query heads shares keys and values.
struct Attention {
  const float *query_values, *key_values, *values;
  float* outputs;
  float* softmax;  // for each query, its largest score and the inverse of its weights' sum
  size_t group, queries, keys, width;
  float scale;
  bool is_causal;
};

// Those of keys and values start as zeros, and are apart for each query head.
struct AttentionGradients {
  const float* outputs;
  float *queries, *keys, *values;
};

// Queries and outputs are [key heads, group, width]. A head's keys and its values are each dense, as [keys, width].
struct Decoding {
  const float* queries;
  const void *key_values, *values;
  float* outputs;
  size_t group, keys, width, head_stride;
  float scale;
  bool is_bf16;
};

constexpr size_t kFloatRows = 144, kFloatColumns = 32;  // of a float32 output, that one task fills

// With strides in elements.
struct Matrix {
  float* values;
  size_t rows, columns, row_stride, column_stride;
};

struct Body {
  void (*pack)(const Source& source, const Packed& packed, size_t first, size_t last);
  void (*multiply_tile)(const Product& job, size_t row, size_t column);
  // The scratch has room for (width + 2 keys) kQueries floats.
  void (*attend)(const Attention& job, size_t head, float* scratch);
  void (*attend_back)(const Attention& job, const AttentionGradients& of, size_t head, float* scratch);
  // The scratch has room for width kQueries + group (keys + kQueries) floats.
  void (*decode)(const Decoding& job, size_t key_head, float* scratch);
  void (*multiply_floats)(const Matrix& left, const Matrix& right, const Matrix& out, size_t row, size_t column);
  // Solves with a unit triangle, in place. The scratch has room for those columns.
  void (*substitute)(const Matrix& triangle, bool is_upper, const Matrix& values, size_t column, float* scratch);
};

extern const Body kAvx2Body, kVnniBody, kPortableBody;

}  // namespace ptq::products
