// A basis of the span of unit rows by pivoted Gram-Schmidt, for any shape and tolerance.
#pragma once

#include "parallel.h"

namespace camels::cpu::CAMELS_ISA {

// Returns the rank, and writes that many rows of `directions`. It overwrites `rows`.
template <class T>
int64_t span_by_gram_schmidt(Panel<double>& rows, int64_t count, int64_t cols, double tolerance,
                             Panel<T>& directions, const ThreadPool& pool) {
  const int64_t width = rows.width;
  const double floor = tolerance * tolerance;
  std::vector<double> squares(count);
  for (int64_t i = 0; i < count; ++i) squares[i] = dot(rows[i], rows[i], width) > 0;
  std::vector<int64_t> pivots(std::min(count, cols));
  int64_t rank = 0;
  for (; rank < std::min(count, cols); ++rank) {
    const int64_t pivot = std::max_element(squares.begin(), squares.end()) - squares.begin();
    if (squares[pivot] < floor) break;
    squares[pivot] = 0;
    pivots[rank] = pivot;
    // A short residual has lost its orthogonality to rounding; a second pass restores it.
    double* direction = rows[pivot];
    for (int64_t k = 0; k < rank; ++k) {
      add_scaled(direction, -dot(direction, rows[pivots[k]], width), rows[pivots[k]], width);
    }
    scale(direction, 1 / std::sqrt(dot(direction, direction, width)), direction, width);
    for (int64_t i = 0; i < width; i += kLanes<double>) {
      store_as(directions[rank] + i, load(direction + i));
    }
    for_ranges(pool, count, 64, 2 * kElementFlops * count * width, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        if (squares[i] < floor) continue;
        add_scaled(rows[i], -dot(rows[i], direction, width), direction, width);
        squares[i] = dot(rows[i], rows[i], width);
      }
    });
  }
  return rank;
}

}  // namespace camels::cpu::CAMELS_ISA
