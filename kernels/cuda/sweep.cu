// The CUDA body of the column sweep, for a span of columns in one launch. ptq_cli/kernel/cuda.py compiles and launches it.
//
// A block takes a few rows through all columns, a panel at a time. All its threads first sum what the earlier panels
// pass on, which is nearly all of the work, and then each thread rounds one weight of the panel.
#include "lanes/cuda.h"

#include "rules.h"
#include "sweep_job.h"

namespace ptq {

constexpr unsigned kSweepThreads = PTQ_SWEEP_THREADS, kSweepRows = PTQ_SWEEP_ROWS;
constexpr unsigned kPanel = kSweepThreads / kSweepRows, kWarp = 32, kColumnsPerWarp = kWarp / kSweepRows;
constexpr unsigned kStaged = 256;  // earlier columns whose errors are in shared memory at once

// Rows are padded so that a warp's accesses fall in different banks.
struct SweepMemory {
  float staged[kSweepRows][kStaged + kColumnsPerWarp];
  float partial_sums[kWarp][kSweepThreads + 1];
  float feedback[kPanel][kPanel + 1];
  float errors[kPanel][kSweepRows];
};

// The share of the errors in columns before `start` that goes to this thread's weight. A warp's lanes take
// neighbouring earlier columns, so that they read the feedback in whole lines.
PTQ_INLINE float carried_to_panel(const Sweep& job, const float* feedback, size_t start, size_t row, bool has_row,
                                  SweepMemory& memory) {
  const unsigned lane = threadIdx.x % kWarp, first = threadIdx.x / kWarp * kColumnsPerWarp;
  const float* shares[kColumnsPerWarp];
  for (unsigned c = 0; c < kColumnsPerWarp; ++c) {
    const size_t column = start + first + c;
    shares[c] = feedback + (column < job.columns ? column : start) * job.columns + lane;
  }
  float sums[kColumnsPerWarp][kSweepRows] = {};
  for (size_t base = 0; base < start; base += kStaged) {
    const unsigned count = start - base < kStaged ? start - base : kStaged;
    for (unsigned i = threadIdx.x / kSweepRows; i < count; i += kPanel) {
      memory.staged[threadIdx.x % kSweepRows][i] = has_row ? job.errors[(base + i) * job.rows + row] : 0.0f;
    }
    __syncthreads();
#pragma unroll 4
    for (unsigned i = 0; i < count; i += kWarp) {
      float share[kColumnsPerWarp];
      for (unsigned c = 0; c < kColumnsPerWarp; ++c) share[c] = shares[c][base + i];
      for (unsigned r = 0; r < kSweepRows; ++r) {
        const float error = memory.staged[r][i + lane];
        for (unsigned c = 0; c < kColumnsPerWarp; ++c) sums[c][r] = multiply_add(share[c], error, sums[c][r]);
      }
    }
    __syncthreads();
  }
  for (unsigned c = 0; c < kColumnsPerWarp; ++c) {
    for (unsigned r = 0; r < kSweepRows; ++r) memory.partial_sums[lane][(first + c) * kSweepRows + r] = sums[c][r];
  }
  __syncthreads();
  float carried = 0.0f;
  for (unsigned part = 0; part < kWarp; ++part) carried += memory.partial_sums[part][threadIdx.x];
  return carried;
}

}  // namespace ptq

extern "C" __global__ void __launch_bounds__(PTQ_SWEEP_THREADS) sweep(const ptq::Sweep job) {
  using namespace ptq;
  static_assert(kPanel % kWarp == 0 && kStaged % kPanel == 0, "A warp reads whole runs of earlier columns.");
  __shared__ SweepMemory memory;
  const size_t height = job.rows / job.matrices, blocks = (height + kSweepRows - 1) / kSweepRows;
  const unsigned own_column = threadIdx.x / kSweepRows, own_row = threadIdx.x % kSweepRows;
  const size_t matrix = blockIdx.x / blocks, row_in_matrix = blockIdx.x % blocks * kSweepRows + own_row;
  const size_t row = matrix * height + row_in_matrix;
  const float* feedback = job.feedback + matrix * job.columns * job.columns;
  with_grid<float>(job.element, job.zero_points, [&](auto grid) {
    for (size_t start = 0; start < job.columns; start += kPanel) {
      const unsigned width = job.columns - start < kPanel ? job.columns - start : kPanel;
      for (unsigned entry = threadIdx.x; entry < width * kPanel; entry += kSweepThreads) {
        const unsigned j = entry / kPanel, i = entry % kPanel;
        if (i < j) memory.feedback[j][i] = feedback[(start + j) * job.columns + start + i];
      }
      const bool has_weight = row_in_matrix < height && own_column < width;
      const size_t at = has_weight ? (start + own_column) * job.rows + row : 0;
      const float scale = job.scales[at], anchor = job.anchors[at];
      const float zero_point = job.zero_points ? job.zero_points[at] : 0.0f;
      float value = job.values[at] + carried_to_panel(job, feedback, start, row, row_in_matrix < height, memory);
      for (unsigned turn = 0; turn < width; ++turn) {
        if (has_weight && turn == own_column) {
          const float level = grid.level(value / scale, zero_point);
          job.levels[at] = level;
          job.misses[at] = subtract_product(value, level, scale);
          job.errors[at] = memory.errors[turn][own_row] = subtract_product(anchor, level, scale);
        }
        __syncthreads();
        if (has_weight && turn < own_column) {
          value = multiply_add(memory.feedback[own_column][turn], memory.errors[turn][own_row], value);
        }
      }
    }
  });
}
