// The column sweep on the CPU: rows are independent, so threads share them.
#pragma once

#include "sweep_job.h"
#include "threads.h"

namespace ptq {

inline void sweep(const Body& body, const Sweep& job, size_t threads) {
  constexpr size_t kRowsPerTask = 2048;  // a little more work than starting a thread
  if (job.rows == 0) return;
  share_among_threads(job.rows, kRowsPerTask, threads,
                      [&](size_t first, size_t last) { body.sweep_rows(job, first, last); });
}

}  // namespace ptq
