// The mean squared distance of unit rows from their references.
#pragma once

#include "parallel.h"
#include "rows.h"

namespace camels::cpu::CAMELS_ISA {

// Returns the unweighted term, and adds the weighted term's gradient to the manifold term's.
template <class T>
double anchor_term(const LossProblem& problem, const ThreadPool& pool) {
  const Matrix& z = problem.replay;
  T* grad = static_cast<T*>(problem.grad_replay);
  std::vector<T> squares(z.rows);
  const double flops = 3 * kElementFlops * z.rows * z.cols;
  for_ranges(pool, z.rows, 256, flops, [&](int64_t begin, int64_t end) {
    Panel<T> scratch(3, z.cols);
    T *unit = scratch[0], *away = scratch[1], *own = scratch[2];
    for (int64_t i = begin; i < end; ++i) {
      const double inverse = load_unit_row(z, i, unit);
      load_unit_row(problem.reference, i, away);
      add_scaled(away, T{-1}, unit, scratch.width);
      squares[i] = dot(away, away, scratch.width);
      if (grad == nullptr) continue;
      const T radial = dot(away, unit, scratch.width);
      store_row_gradient(away, unit, radial, -2 * problem.lambda_anchor / z.rows * inverse, z.cols,
                         own);
      for (int64_t k = 0; k < z.cols; ++k) grad[i * z.cols + k] += own[k];
    }
  });
  return mean_over_rows(squares, z, grad);
}

}  // namespace camels::cpu::CAMELS_ISA
