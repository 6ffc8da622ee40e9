// Parallel loops on torch's own OpenMP threads. A second pool would fight theirs for the cores, since both spin.
#pragma once
#include <algorithm>
#include <atomic>
#include <cstdint>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace moe::cpu {

// Waking the team takes a few microseconds, which is about this many values of a row or weights of a GEMM.
constexpr int64_t kMinParallelWork = 1 << 15;

// Calls body(index, thread) for each index below `count`. The body must not throw.
//
// A thread takes a run of neighbours, so that what it prefetches is its own. Runs shrink towards the end, so that the
// threads finish together. The team is whole or absent, because libgomp ends the threads that a smaller team leaves
// out.
template <class Body>
void parallel_for(int threads, int64_t count, int64_t work, Body body) {
#ifdef _OPENMP
  if (threads > 1 && count > 1 && work >= kMinParallelWork) {
    std::atomic<int64_t> next = 0;
#pragma omp parallel num_threads(threads)
    for (const int thread = omp_get_thread_num(); next.load(std::memory_order_relaxed) < count;) {
      const int64_t length = std::max<int64_t>((count - next.load(std::memory_order_relaxed)) / (4 * threads), 1);
      const int64_t first = next.fetch_add(length, std::memory_order_relaxed);
      for (int64_t index = first; index < std::min(first + length, count); ++index) body(index, thread);
    }
    return;
  }
#endif
  for (int64_t index = 0; index < count; ++index) body(index, 0);
}

}  // namespace moe::cpu
