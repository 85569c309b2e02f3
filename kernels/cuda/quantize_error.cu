// The CUDA body of the quantize-error kernel. ptq_cli/kernel/cuda.py compiles and launches it.
//
// A thread block reads one tile into shared memory, once: several whole rows of `values`, or one segment of a
// wide row. Its threads then take tasks in turn. A task is one row, kBundle candidates and one strand of the
// row's weights, summed in registers. Strands are added by a fixed tree, so equal inputs give equal bits.
#include "lanes/cuda.h"

#include "rules.h"

namespace ptq {

// PTQ_THREADS, PTQ_SEGMENT and PTQ_BUNDLE come from the launch code, which sizes the grid by them.
constexpr unsigned kThreads = PTQ_THREADS, kSegment = PTQ_SEGMENT, kBundle = PTQ_BUNDLE;

struct Launch {
  Job job;
  unsigned rows_per_tile;  // 1 where a row has several segments
  unsigned strands;        // a power of two, at most kThreads
};

struct Tile {
  size_t first_block, first_segment, start;
  unsigned rows, width;
  unsigned stride;  // odd, so that threads on different rows read different banks
};

struct Shared {
  float weights[kSegment + 1], importance[kSegment + 1], sums[kBundle][kThreads];
};

PTQ_INLINE Tile this_tile(const Launch& launch) {
  const Problem& problem = launch.job.problem;
  Tile tile;
  tile.first_segment = static_cast<size_t>(blockIdx.x) * launch.rows_per_tile;
  tile.first_block = tile.first_segment / launch.job.segments_per_block;
  tile.start = tile.first_segment % launch.job.segments_per_block * kSegment;
  const size_t rows_left = problem.blocks - tile.first_block, width_left = problem.width - tile.start;
  tile.rows = rows_left < launch.rows_per_tile ? static_cast<unsigned>(rows_left) : launch.rows_per_tile;
  tile.width = width_left < kSegment ? static_cast<unsigned>(width_left) : kSegment;
  tile.stride = tile.width | 1;
  return tile;
}

// Neighbouring threads read neighbouring floats, which coalesces at any width and alignment.
PTQ_INLINE void stage(const Job& job, const Tile& tile, Shared& shared) {
  const Problem& problem = job.problem;
  const float* values = problem.values + tile.first_block * problem.width + tile.start;
  for (unsigned i = threadIdx.x; i < tile.rows * tile.width; i += kThreads) {
    const unsigned row = i / tile.width, column = i % tile.width;
    const float x = values[i] * job.input_factor;
    // Infinity becomes NaN, which every power passes on.
    shared.weights[row * tile.stride + column] = multiply_add(x, 0.0f, x);
    if (problem.importance) {
      const size_t source = (tile.first_block + row) % problem.importance_rows * problem.width + tile.start;
      shared.importance[row * tile.stride + column] = problem.importance[source + column];
    }
  }
}

// Leaves the total of each run of `strands` threads with the first of them. Every thread must call it.
PTQ_INLINE void add_strands(float (&sums)[kBundle], unsigned strands, Shared& shared) {
  const unsigned thread = threadIdx.x, strand = thread & (strands - 1);
  for (unsigned reach = strands / 2; reach > 0; reach /= 2) {
    for (unsigned k = 0; k < kBundle; ++k) shared.sums[k][thread] = sums[k];
    __syncthreads();
    if (strand < reach) {
      for (unsigned k = 0; k < kBundle; ++k) sums[k] += shared.sums[k][thread + reach];
    }
    __syncthreads();
  }
}

struct Task {
  unsigned offset, strand;  // of its row in the tile, and within that row
  size_t scales_row, first_candidate;
};

template <class Grid, class Power>
PTQ_INLINE void sum_task(const Launch& launch, const Tile& tile, const Task& task, const Shared& shared, Grid grid,
                         Power power, float (&sums)[kBundle]) {
  const Problem& problem = launch.job.problem;
  Candidate<float> candidates[kBundle];
  for (unsigned k = 0; k < kBundle; ++k) {
    // A bundle that runs past the last candidate repeats it.
    const size_t column = task.first_candidate + k;
    const size_t at = task.scales_row + (column < problem.candidates ? column : problem.candidates - 1);
    candidates[k] = Candidate<float>::from(Grid::fold(problem.scales[at] * launch.job.input_factor),
                                           problem.zero_points ? problem.zero_points[at] : 0.0f);
  }
  const unsigned first = task.offset + task.strand, end = task.offset + tile.width;
  if (problem.importance) {
    for (unsigned i = first; i < end; i += launch.strands) {
      const float weight = Grid::fold(shared.weights[i]), importance = shared.importance[i];
      for (unsigned k = 0; k < kBundle; ++k) sums[k] = power.add(sums[k], importance, grid.error(weight, candidates[k]));
    }
  } else {
    for (unsigned i = first; i < end; i += launch.strands) {
      const float weight = Grid::fold(shared.weights[i]);
      for (unsigned k = 0; k < kBundle; ++k) sums[k] = power.add(sums[k], One{}, grid.error(weight, candidates[k]));
    }
  }
}

}  // namespace ptq

extern "C" __global__ void __launch_bounds__(ptq::kThreads) quantize_error(const ptq::Launch launch) {
  using namespace ptq;
  __shared__ Shared shared;
  const Job& job = launch.job;
  const Tile tile = this_tile(launch);
  stage(job, tile, shared);
  __syncthreads();

  const unsigned candidates = static_cast<unsigned>(job.problem.candidates);
  const unsigned bundles = (candidates + kBundle - 1) / kBundle, tasks = tile.rows * bundles * launch.strands;
  // Threads without a task still go round, since they must reach the barriers.
  for (unsigned first = 0; first < tasks; first += kThreads) {
    const unsigned index = first + threadIdx.x, pair = index / launch.strands, row = pair / bundles;
    const Task task{row * tile.stride, index & (launch.strands - 1), (tile.first_block + row) * candidates,
                    pair % bundles * kBundle};
    float sums[kBundle] = {}, factor = 1.0f;
    if (index < tasks) {
      with_rules<float>(job, [&](auto grid, auto power, float sum_factor) {
        sum_task(launch, tile, task, shared, grid, power, sums);
        factor = sum_factor * decltype(power)::kFactor;
      });
    }
    add_strands(sums, launch.strands, shared);
    if (index < tasks && task.strand == 0) {
      float* out = job.sums + (tile.first_segment + row) * candidates + task.first_candidate;
      for (unsigned k = 0; k < kBundle; ++k) {
        if (task.first_candidate + k < candidates) out[k] = sums[k] * factor;
      }
    }
  }
}
