// Sharing a range of work among threads. Not for bodies, which may call no library template.
#pragma once

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

namespace ptq {

// Calls run(first, last) on each run of `per_task` among `count` items, of which there is at least one.
template <class Run>
void share_among_threads(size_t count, size_t per_task, size_t threads, Run run) {
  std::atomic<size_t> next{0};
  const auto work = [&] {
    for (size_t first; (first = next.fetch_add(per_task)) < count;) run(first, std::min(first + per_task, count));
  };

  const size_t workers = std::clamp<size_t>(threads, 1, (count + per_task - 1) / per_task);
  std::vector<std::thread> helpers;
  helpers.reserve(workers - 1);
  try {
    while (helpers.size() + 1 < workers) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // The system has no more threads to give; those that started do all the work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace ptq
