// Just enough of CUDA to run a kernel's source on the host. Each thread of a block is a fiber that runs until its
// next barrier, so a missing barrier shows as a wrong result. Blocks run one by one, their threads in either order.
#pragma once

#include <math.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __launch_bounds__(threads)
#define __shared__ static

inline struct {
  unsigned x;
} blockIdx, threadIdx;

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

namespace emulation {

struct Thread {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(64 * 1024);
  bool finished;
};

inline ucontext_t scheduler;
inline std::vector<Thread> threads;
inline std::function<void()> kernel;

inline void thread_main() {
  kernel();
  threads[threadIdx.x].finished = true;
}

// False if some threads of a block finish while others wait at a barrier.
inline bool launch(unsigned blocks, unsigned threads_per_block, std::function<void()> body) {
  kernel = body;
  threads.resize(threads_per_block);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (Thread& thread : threads) {
      getcontext(&thread.context);
      thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
      thread.context.uc_link = &scheduler;
      thread.finished = false;
      makecontext(&thread.context, thread_main, 0);
    }
    for (unsigned finished = 0; finished < threads_per_block;) {
      if (finished) return false;
      for (unsigned turn = 0; turn < threads_per_block; ++turn) {
        threadIdx.x = blockIdx.x % 2 ? turn : threads_per_block - 1 - turn;
        swapcontext(&scheduler, &threads[threadIdx.x].context);
        finished += threads[threadIdx.x].finished;
      }
    }
  }
  return true;
}

}  // namespace emulation

inline void __syncthreads() { swapcontext(&emulation::threads[threadIdx.x].context, &emulation::scheduler); }
