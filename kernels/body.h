// What a body, one instruction set's build of the loops, is given and offers. Bodies are compiled with
// different flags, so this header has data only: the linker could pick any body's copy of an inline function.
#pragma once

#ifndef __CUDACC_RTC__  // which has size_t and no headers
#include <stddef.h>
#endif

#if defined(__x86_64__) || defined(_M_X64)
#define PTQ_X86_64 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define PTQ_ARM64 1
#endif

namespace ptq {

constexpr int kTableRule = -1;

struct Element {
  float lowest, highest;
  int mantissa_bits;  // 0 for integers, or kTableRule
  int min_exponent;
};

// Every array is dense and row-major.
struct Problem {
  const float* values;       // [blocks, width]
  const float* scales;       // [blocks, candidates]
  const float* zero_points;  // [blocks, candidates], or null
  const float* importance;   // [importance_rows, width], or null
  size_t blocks, width, candidates, importance_rows;
  Element element;
  double norm, unit;
};

// Blocks are cut into segments of this many weights: few enough to stay in the L1 cache and to sum in
// float32. The cut does not depend on the thread count, so neither does the result.
constexpr size_t kSegmentWidth = 2048;

// Dividing errors by the unit is split in two. Weights and scales are multiplied by a power of two, which
// is exact, and each sum by what remains.
struct Job {
  Problem problem;
  size_t segments_per_block;
  float input_factor, sum_factor, log2_sum_factor;
  float* sums;  // [blocks, segments_per_block, candidates]
};

enum class Probe { kMultiplyAdd, kMixed, kSquareRoot };

struct Sweep;
struct VectorSearch;
struct RowLoops;

struct Body {
  const char* name;
  void (*sum_segments)(const Job& job, size_t first, size_t last);
  void (*sweep_rows)(const Sweep& job, size_t first, size_t last);
  void (*search_vectors)(const VectorSearch& job, size_t first, size_t last);
  // Runs independent vector operations and returns how many, times the lanes of each.
  double (*probe)(Probe kind, size_t rounds);
  const RowLoops* row_loops;
};

#ifndef __CUDACC_RTC__
extern const Body kAvx512Body, kAvx2Body, kNeonBody, kPortableBody;
#endif

}  // namespace ptq
