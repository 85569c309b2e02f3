// Sharing work among torch's own threads. Between its operations they spin, and would keep others from the cores.
#pragma once

#include "threads.h"

#if defined(__linux__)
#include <dlfcn.h>
#endif

namespace ptq {

// As share_among_threads, which it is where the process has loaded no OpenMP runtime.
template <class Run>
void share_among_team(size_t count, size_t per_task, size_t threads, Run run) {
#if defined(__linux__)
  using Parallel = void(void (*)(void*), void*, unsigned, unsigned);
  static auto* const parallel = reinterpret_cast<Parallel*>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (parallel && threads > 1 && count > per_task) {
    std::atomic<size_t> next{0};
    auto work = [&] {
      for (size_t first; (first = next.fetch_add(per_task)) < count;) run(first, std::min(first + per_task, count));
    };
    // Always the whole team: OpenMP ends the threads that a smaller one leaves out.
    const auto call = [](void* given) { (*static_cast<decltype(work)*>(given))(); };
    return parallel(call, &work, static_cast<unsigned>(threads), 0);
  }
#endif
  share_among_threads(count, per_task, threads, run);
}

}  // namespace ptq
