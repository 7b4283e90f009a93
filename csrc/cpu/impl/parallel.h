// Sharing numbered work items between the pool's threads.
#pragma once

#include "simd.h"

namespace camels::cpu::CAMELS_ISA {

// Below this much work for each thread, waking it costs more than it saves.
constexpr double kFlopsPerWorker = 1e6;
// What reading, normalising or writing one element costs, in flops of a matrix product.
constexpr double kElementFlops = 24;

class WorkQueue {
 public:
  explicit WorkQueue(int64_t items) : items_(items) {}

  bool take(int64_t& item) {
    item = next_.fetch_add(1, std::memory_order_relaxed);
    return item < items_;
  }

 private:
  const int64_t items_;
  std::atomic<int64_t> next_{0};
};

// Runs `worker(queue)` on as many threads as `flops` is worth. Each sets up its scratch once and
// drains the queue. Items write disjoint outputs, so which thread takes one changes no result.
template <class Worker>
void run_workers(const ThreadPool& pool, int64_t items, double flops, const Worker& worker) {
  WorkQueue queue(items);
  const auto workers = std::min({pool.threads, items, int64_t(flops / kFlopsPerWorker)});
  if (workers <= 1) return worker(queue);
  struct Job {
    const Worker& worker;
    WorkQueue& queue;
    static void run(void* job) { static_cast<Job*>(job)->worker(static_cast<Job*>(job)->queue); }
  } job{worker, queue};
  pool.run(workers, &Job::run, &job);
}

// Calls `body(begin, end)` for consecutive ranges of at most `step` that cover [0, count).
template <class Body>
void for_ranges(const ThreadPool& pool, int64_t count, int64_t step, double flops,
                const Body& body) {
  run_workers(pool, ceil_div(count, step), flops, [&](WorkQueue& queue) {
    for (int64_t item; queue.take(item);) body(item * step, std::min(count, (item + 1) * step));
  });
}

}  // namespace camels::cpu::CAMELS_ISA
