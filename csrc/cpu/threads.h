// Parallel loops on torch's own OpenMP threads. A second pool would fight theirs for the cores, since both spin.
#pragma once
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace moe::cpu {

// Waking the team takes a few microseconds, which is about this many values of a row or weights of a GEMM.
constexpr int64_t kMinParallelWork = 1 << 13;

// Calls body(index, thread) for each index below `count`. The body must not throw.
//
// Each thread starts on a long run of its own, which keeps the hardware's prefetcher going, and then helps with the
// others' runs. The team is whole or absent, because libgomp ends the threads that a smaller team leaves out.
template <class Body>
void parallel_for(int threads, int64_t count, int64_t work, Body body) {
#ifdef _OPENMP
  if (threads > 1 && count > 1 && work >= kMinParallelWork) {
    struct alignas(256) Run {  // far enough apart that no prefetcher takes a neighbour
      std::atomic<int64_t> next;
      int64_t end;
    };
    std::vector<Run> runs(threads);
    for (int thread = 0; thread < threads; ++thread) {
      runs[thread].next.store(count * thread / threads, std::memory_order_relaxed);
      runs[thread].end = count * (thread + 1) / threads;
    }
#pragma omp parallel num_threads(threads)
    for (int thread = omp_get_thread_num(), turn = 0; turn < threads; ++turn) {
      Run& run = runs[(thread + turn) % threads];
      while (run.next.load(std::memory_order_relaxed) < run.end) {
        const int64_t index = run.next.fetch_add(1, std::memory_order_relaxed);
        if (index < run.end) body(index, thread);
      }
    }
    return;
  }
#endif
  for (int64_t index = 0; index < count; ++index) body(index, 0);
}

}  // namespace moe::cpu
