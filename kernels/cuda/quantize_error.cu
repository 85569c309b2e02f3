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
  unsigned log2_strands;   // of at most kThreads
};

// What one instruction loads. The kernel is bound by the number of instructions, of whatever kind.
struct alignas(16) Quad {
  float at[4];
};

struct Tile {
  size_t first_block, first_segment, start;
  unsigned rows, width;
  unsigned quads;   // in a row, of which the last may be partial
  unsigned stride;  // in quads, and odd, so that threads on different rows read different banks
  bool is_weighed;  // by the importance, or to leave out what pads a partial quad
};

struct Shared {
  Quad weights[kSegment / 4 + 1], importance[kSegment / 4 + 1];
  float sums[kBundle][kThreads];
};

PTQ_INLINE Tile this_tile(const Launch& launch) {
  const Problem& problem = launch.job.problem;
  const unsigned segments = static_cast<unsigned>(launch.job.segments_per_block);
  Tile tile;
  tile.first_segment = static_cast<size_t>(blockIdx.x) * launch.rows_per_tile;
  tile.first_block = segments > 1 ? blockIdx.x / segments : tile.first_segment;
  tile.start = static_cast<size_t>(blockIdx.x % segments) * kSegment;
  const size_t rows_left = problem.blocks - tile.first_block, width_left = problem.width - tile.start;
  tile.rows = rows_left < launch.rows_per_tile ? static_cast<unsigned>(rows_left) : launch.rows_per_tile;
  tile.width = width_left < kSegment ? static_cast<unsigned>(width_left) : kSegment;
  tile.quads = (tile.width + 3) / 4;
  tile.stride = tile.quads | 1;
  tile.is_weighed = problem.importance || tile.width % 4;
  return tile;
}

PTQ_INLINE bool is_whole_quad(const float* first, unsigned count) {
  return count >= 4 && reinterpret_cast<size_t>(first) % sizeof(Quad) == 0;
}

// The first four of `count` floats, at any alignment. Where there are fewer, the last is repeated.
PTQ_INLINE Quad load_quad(const float* first, unsigned count) {
  if (is_whole_quad(first, count)) return *reinterpret_cast<const Quad*>(first);
  return {{first[0], first[count > 1], first[count > 2 ? 2 : count - 1], first[count > 3 ? 3 : count - 1]}};
}

PTQ_INLINE void store_quad(float* first, unsigned count, const Quad& quad) {
  if (is_whole_quad(first, count)) {
    *reinterpret_cast<Quad*>(first) = quad;
    return;
  }
  for (unsigned k = 0; k < 4; ++k) {
    if (k < count) first[k] = quad.at[k];
  }
}

PTQ_INLINE void stage(const Job& job, const Tile& tile, Shared& shared) {
  const Problem& problem = job.problem;
  const float* values = problem.values + tile.first_block * problem.width + tile.start;
  const unsigned period = problem.importance ? static_cast<unsigned>(problem.importance_rows) : 1;
  const unsigned phase = period > 1 ? static_cast<unsigned>(tile.first_block % period) : 0;
  for (unsigned i = threadIdx.x; i < tile.rows * tile.quads; i += kThreads) {
    const unsigned row = i / tile.quads, column = i % tile.quads * 4, left = tile.width - column;
    Quad quad = load_quad(values + row * tile.width + column, left);
    for (float& x : quad.at) {
      x *= job.input_factor;
      x = multiply_add(x, 0.0f, x);  // infinity becomes NaN, which every power passes on
    }
    shared.weights[row * tile.stride + column / 4] = quad;
    if (tile.is_weighed) {
      const size_t source = (phase + row) % period * problem.width + tile.start + column;
      quad = problem.importance ? load_quad(problem.importance + source, left) : Quad{{1.0f, 1.0f, 1.0f, 1.0f}};
      for (unsigned k = 1; k < 4; ++k) quad.at[k] = k < left ? quad.at[k] : 0.0f;
      shared.importance[row * tile.stride + column / 4] = quad;
    }
  }
}

// Leaves the total of each run of `strands` threads with the first of them. Every thread must call it.
PTQ_INLINE void add_strands(float (&sums)[kBundle], unsigned strands, Shared& shared) {
  const unsigned thread = threadIdx.x, strand = thread & (strands - 1);
#pragma unroll 1
  for (unsigned reach = strands / 2; reach > 0; reach /= 2) {
    for (unsigned k = 0; k < kBundle; ++k) shared.sums[k][thread] = sums[k];
    __syncthreads();
    if (strand < reach) {
      for (unsigned k = 0; k < kBundle; ++k) sums[k] += shared.sums[k][thread + reach];
    }
    __syncthreads();
  }
}

// The first kBundle of `count` candidates. Where there are fewer, the last is repeated.
PTQ_INLINE void load_bundle(const Job& job, size_t first, unsigned count, Candidate<float> (&bundle)[kBundle]) {
  for (unsigned start = 0; start < kBundle; start += 4) {
    const unsigned skipped = start < count ? start : count - 1;
    const Quad scales = load_quad(job.problem.scales + first + skipped, count - skipped);
    Quad zero_points = {};
    if (job.problem.zero_points) zero_points = load_quad(job.problem.zero_points + first + skipped, count - skipped);
    for (unsigned k = 0; k < 4; ++k) {
      bundle[start + k] = Candidate<float>::from(scales.at[k] * job.input_factor, zero_points.at[k]);
    }
  }
}

// Sums every `step`th quad from `first` on. It is compiled for each pair of rules, so all else stays out of it.
template <class Grid, class Power>
PTQ_INLINE void sum_strand(const Tile& tile, const Shared& shared, unsigned first, unsigned end, unsigned step, Grid grid,
                           Power power, const Candidate<float> (&bundle)[kBundle], float (&sums)[kBundle]) {
  const auto add = [&](float weight, auto importance) {
    for (unsigned k = 0; k < kBundle; ++k) {
      const Candidate<float> folded{Grid::fold(bundle[k].scale), Grid::fold(bundle[k].reciprocal), bundle[k].zero_point};
      sums[k] = power.add(sums[k], importance, grid.error(Grid::fold(weight), folded));
    }
  };
  if (tile.is_weighed) {
#pragma unroll 1
    for (unsigned i = first; i < end; i += step) {
      const Quad weights = shared.weights[i], importance = shared.importance[i];
#pragma unroll
      for (unsigned j = 0; j < 4; ++j) add(weights.at[j], importance.at[j]);
    }
  } else {
#pragma unroll 1
    for (unsigned i = first; i < end; i += step) {
      const Quad weights = shared.weights[i];
#pragma unroll
      for (unsigned j = 0; j < 4; ++j) add(weights.at[j], One{});
    }
  }
}

}  // namespace ptq

extern "C" __global__ void __launch_bounds__(ptq::kThreads) quantize_error(const ptq::Launch launch) {
  using namespace ptq;
  static_assert(kBundle % 4 == 0 && kSegment % 4 == 0, "Both are read in quads.");
  __shared__ Shared shared;
  const Job& job = launch.job;
  const Tile tile = this_tile(launch);
  stage(job, tile, shared);
  __syncthreads();

  const unsigned candidates = static_cast<unsigned>(job.problem.candidates), strands = 1u << launch.log2_strands;
  const unsigned bundles = (candidates + kBundle - 1) / kBundle, tasks = tile.rows * bundles * strands;
  // Threads without a task still go round, since they must reach the barriers.
#pragma unroll 1
  for (unsigned first = 0; first < tasks; first += kThreads) {
    const unsigned index = first + threadIdx.x, pair = index >> launch.log2_strands, strand = index & (strands - 1);
    const unsigned row = pair / bundles, column = pair % bundles * kBundle, in_tile = row * candidates + column;
    const unsigned left = candidates - column, offset = row * tile.stride;
    float sums[kBundle] = {}, factor = 1.0f;
    if (index < tasks) {
      Candidate<float> bundle[kBundle];
      load_bundle(job, tile.first_block * candidates + in_tile, left, bundle);
      with_rules<float>(job, [&](auto grid, auto power, float sum_factor) {
        sum_strand(tile, shared, offset + strand, offset + tile.quads, strands, grid, power, bundle, sums);
        factor = sum_factor * decltype(power)::kFactor;
      });
    }
    add_strands(sums, strands, shared);
    for (unsigned k = 0; k < kBundle; k += 4) {
      if (index < tasks && strand == 0 && k < left) {
        const Quad quad{{sums[k] * factor, sums[k + 1] * factor, sums[k + 2] * factor, sums[k + 3] * factor}};
        store_quad(job.sums + tile.first_segment * candidates + in_tile + k, left - k, quad);
      }
    }
  }
}
