// Matrix products in 16-bit integers, which x86 multiplies twice as fast as float32. Like body.h, this has data only.
//
// A line is a row of the left matrix, or a column of the right one. Each is scaled to the same Euclidean norm, so by
// Cauchy and Schwarz no dot product overflows 32 bits. Sums are then exact, whatever the body and the threads.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace ptq::products {

constexpr size_t kPanel = 16;     // lines
constexpr double kNorm = 32000;   // under the largest code, which a line with one large value reaches
constexpr size_t kTileRows = 96;  // of the output that one task fills
constexpr size_t kTileColumns = 128;

// Float32 lines, with strides in elements. One of the two strides is 1.
struct Source {
  const float* values;
  size_t lines, depth, line_stride, depth_stride;
  const float* factors;  // for each place along the depth, or null
};

// Codes go in pairs along the depth. In panels they are [lines / kPanel, pairs, kPanel, 2], else [lines, pairs, 2].
struct Packed {
  void* codes;
  float* scales;
  size_t pairs;
  bool in_panels, is_int8;
};

// out = left right', for a window of the lines of each. A float64 `out` is added to.
struct Product {
  Packed left, right;
  size_t first_row, rows, first_column, columns;
  void* out;
  bool is_float64;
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

struct Body {
  void (*pack)(const Source& source, const Packed& packed, size_t first, size_t last);
  void (*multiply_tile)(const Product& job, size_t row, size_t column);
  // The scratch has room for (width + 2 keys) kQueries floats.
  void (*attend)(const Attention& job, size_t head, float* scratch);
  void (*attend_back)(const Attention& job, const AttentionGradients& of, size_t head, float* scratch);
};

extern const Body kAvx2Body, kVnniBody, kPortableBody;

}  // namespace ptq::products
