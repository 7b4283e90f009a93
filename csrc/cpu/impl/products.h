// Who multiplies: our tiles, or for large matrices the host's own product, if the pool has one.
//
// Both work on bands of rows. Our tiles give each thread its own short bands. The host's product
// takes one tall band at a time, and all threads share the steps before and after it.
#pragma once

#include "matmul.h"
#include "parallel.h"
#include "rows.h"

namespace camels::cpu::CAMELS_ISA {

constexpr int64_t kHostBand = 1536;

// Whether the pool's product should serve for rows times a matrix of `inner` x `cols`.
inline bool prefers_host_product(const ThreadPool& pool, int64_t rows, int64_t inner,
                                 int64_t cols) {
  const double side = pool.multiply_from;
  return pool.multiply != nullptr && std::min(rows, inner) >= side && cols >= 2 * side &&
         double(rows) * inner * cols >= 8 * side * side * side;
}

inline ThreadPool with_own_tiles(const ThreadPool& pool) {
  return {pool.threads, pool.run};
}

// As run_workers, for `worker(queue, threads)`. The latter are those that one band may use.
template <class Worker>
void run_bands(const ThreadPool& pool, int64_t bands, double flops, const Worker& worker) {
  if (pool.multiply != nullptr) {
    WorkQueue queue(bands);
    return worker(queue, pool);
  }
  run_workers(pool, bands, flops, [&](WorkQueue& queue) { worker(queue, ThreadPool{}); });
}

// Calls `body(i)` for each row of a band.
template <class Body>
CAMELS_INLINE void for_rows(const ThreadPool& threads, int64_t rows, int64_t cols,
                            const Body& body) {
  const auto range = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  };
  if (threads.threads == 1) return range(0, rows);
  for_ranges(threads, rows, 32, kElementFlops * rows * cols, range);
}

// A panel's first rows, and `cols` of its columns from `left` on.
template <class T>
Matrix as_matrix(const Panel<T>& panel, int64_t rows, int64_t cols, int64_t left = 0) {
  return {panel[0] + left, kFloatType<T>, rows, cols, panel.stride, 1};
}

// c = a b over the first `rows` rows of a, and its first `depth` > 0 columns.
template <class T>
void multiply(const Panel<T>& a, const Panel<T>& b, Panel<T>& c, int64_t rows, int64_t depth,
              const ThreadPool& threads) {
  if (threads.multiply != nullptr) {
    return threads.multiply(
        {as_matrix(a, rows, depth), as_matrix(b, depth, b.width), c[0], c.stride});
  }
  multiply_add<T, T>({a[0], a.stride, 1}, {b[0], b.stride}, {c[0], c.stride}, rows, b.width, depth,
                     /*add=*/false);
}

}  // namespace camels::cpu::CAMELS_ISA
