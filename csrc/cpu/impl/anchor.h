// The squared distance of unit rows from their references: within camels_loss, and for tokens.
#pragma once

#include "tokens.h"

namespace camels::cpu::CAMELS_ISA {

// The unit vectors of a row and of its reference, compared in one pass.
template <class T>
class AnchorPair {
 public:
  CAMELS_INLINE AnchorPair(const MeasuredRow<T>& now, const MeasuredRow<T>& then, int64_t cols)
      : now_(now), stored_(then.values), ratio_(then.factor / now.factor) {
    Vec<T> squares = {}, radial = {};
    for (int64_t k = 0, width = padded<T>(cols); k < width; k += kLanes<T>) {
      // The ratio is exactly 1 for equal rows, so their change is exactly 0.
      const Vec<T> own = load(now.values + k);
      const Vec<T> change = now.factor * (own - ratio_ * load(stored_ + k));
      squares += change * change;
      radial += change * own;
    }
    distance_ = sum_lanes<T>(squares);
    radial_ = now.factor * sum_lanes<T>(radial);
  }

  T distance() const { return distance_; }

  // The gradient of `weight * distance()` for the raw row, as a function of the column.
  CAMELS_INLINE auto gradient(double weight) const {
    const T factor = static_cast<T>(2 * weight * now_.inverse_length);
    return [*this, factor](int64_t k) {
      const T own = now_.values[k];
      return factor * (now_.factor * ((own - ratio_ * stored_[k]) - radial_ * own));
    };
  }

 private:
  MeasuredRow<T> now_;
  const T* stored_;
  T ratio_;
  T distance_;
  T radial_;  // the change's part along the unit row
};

// Returns the unweighted term, and adds the weighted term's gradient to the manifold term's.
template <class T>
double anchor_term(const LossProblem& problem, const ThreadPool& pool) {
  const Matrix& z = problem.replay;
  T* grad = static_cast<T*>(problem.grad_replay);
  std::vector<T> squares(z.rows);
  const double flops = 3 * kElementFlops * z.rows * z.cols;
  for_ranges(pool, z.rows, 256, flops, [&](int64_t begin, int64_t end) {
    Panel<T> scratch(2, z.cols);
    for (int64_t i = begin; i < end; ++i) {
      const AnchorPair<T> pair(measure_row(z, i, scratch[0]),
                               measure_row(problem.reference, i, scratch[1]), z.cols);
      squares[i] = pair.distance();
      if (grad == nullptr) continue;
      const auto pull = pair.gradient(problem.lambda_anchor / z.rows);
      for (int64_t k = 0; k < z.cols; ++k) grad[i * z.cols + k] += pull(k);
    }
  });
  return mean_over_rows(squares, z, grad);
}

// measure_row for (row - center) * inverse_scale.
template <class T>
MeasuredRow<T> measure_standardised(const Matrix& matrix, int64_t row, const T* center,
                                    const T* inverse_scale, T* __restrict scratch) {
  const int64_t cols = matrix.cols;
  load_row(matrix, row, scratch);
  for (int64_t k = 0; k < cols; ++k) scratch[k] = (scratch[k] - center[k]) * inverse_scale[k];
  const T squares = dot(scratch, scratch, padded<T>(cols));
  if (is_in_range(squares)) {
    const T inverse = 1 / std::sqrt(squares);
    return {scratch, inverse, inverse};
  }
  Panel<double> wide(1, cols);
  load_row(matrix, row, wide[0]);
  for (int64_t k = 0; k < cols; ++k) wide[0][k] = (wide[0][k] - center[k]) * inverse_scale[k];
  return {scratch, 1, load_extreme_row(Matrix{wide[0], Float::f64, 1, cols, cols, 1}, 0, scratch)};
}

template <class T>
void anchor_tokens_as(const AnchorProblem& problem, const ThreadPool& pool) {
  const T* center = static_cast<const T*>(problem.center);
  const T* inverse_scale = static_cast<const T*>(problem.inverse_scale);
  T* distances = static_cast<T*>(problem.distances);
  const OutputRows grad{problem.grad, problem.z.rows.type, problem.z.width()};
  for_each_token<T>(problem.z, 2, pool, [&](TokenPlace place, Panel<T>& scratch) {
    if (!problem.counts(place.sample, place.token)) {
      if (distances != nullptr) distances[place.index] = 0;
      if (grad.data != nullptr) grad.clear(place.index);
      return;
    }
    const auto measure = [&](const Tokens& tokens, T* row) {
      const Matrix sample = tokens.sample(place.sample);
      if (center == nullptr) return measure_row(sample, place.token, row);
      return measure_standardised(sample, place.token, center, inverse_scale, row);
    };
    const AnchorPair<T> pair(measure(problem.z, scratch[0]), measure(problem.reference, scratch[1]),
                             grad.cols);
    if (distances != nullptr) distances[place.index] = pair.distance();
    if (grad.data == nullptr) return;
    const auto pull = pair.gradient(problem.weights.at<T>(place.sample, place.token));
    if (center == nullptr) return grad.write(place.index, pull);
    grad.write(place.index,
               [pull, inverse_scale](int64_t k) { return pull(k) * inverse_scale[k]; });
  });
}

}  // namespace camels::cpu::CAMELS_ISA
