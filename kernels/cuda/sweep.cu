// The CUDA body of the column sweep. ptq_cli/kernel/cuda.py compiles and launches it.
//
// One thread walks one row. It keeps that row's errors in its own bank of shared memory, so no barrier is
// needed, and all threads of a warp read the same feedback entry, which the cache broadcasts.
#include "lanes/cuda.h"

#include "rules.h"
#include "sweep_job.h"

extern "C" __global__ void __launch_bounds__(PTQ_SWEEP_THREADS) sweep(const ptq::Sweep job) {
  using namespace ptq;
  __shared__ float errors[kMostSweepColumns][PTQ_SWEEP_THREADS];
  const size_t row = static_cast<size_t>(blockIdx.x) * PTQ_SWEEP_THREADS + threadIdx.x;
  if (row >= job.rows) return;
  with_grid<float>(job.element, job.zero_points, [&](auto grid) {
    for (unsigned column = 0; column < job.columns; ++column) {
      const size_t at = column * job.rows + row;
      const float* feedback = job.feedback + column * job.columns;
      float carried = 0.0f;
      for (unsigned earlier = 0; earlier < column; ++earlier) {
        carried = multiply_add(feedback[earlier], errors[earlier][threadIdx.x], carried);
      }
      const float scale = job.scales[at];
      const float level = grid.level((job.values[at] + carried) / scale, job.zero_points ? job.zero_points[at] : 0.0f);
      job.levels[at] = level;
      job.errors[at] = errors[column][threadIdx.x] = subtract_product(job.anchors[at], level, scale);
    }
  });
}
