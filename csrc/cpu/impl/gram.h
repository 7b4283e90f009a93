// The passes before, between and after torch's matrix products. camels_ext/_native/gram.py has the
// method, and calls them.
#pragma once

#include "shuffles.h"
#include "tokens.h"

namespace camels::cpu::CAMELS_ISA {

template <class T>
void unit_factors_as(const FactorProblem& problem, const ThreadPool& pool) {
  const OutputRows out{problem.factors, problem.type, problem.z.width()};
  const int64_t count = problem.z.count();
  for_each_token<T>(problem.z, 2, pool, [&](TokenPlace place, Panel<T>& scratch) {
    const int64_t unit = place.index, mean = count + unit, difference = 2 * count + unit;
    if (!problem.counts(place.sample, place.token)) {
      out.clear(unit);
      if (!problem.has_reference) return;
      out.clear(mean);
      return out.clear(difference);
    }
    const MeasuredRow<T> now = measure_row(problem.z.sample(place.sample), place.token, scratch[0]);
    const T factor = now.factor * static_cast<T>(problem.gain);
    const T* own = now.values;
    out.write(unit, [=](int64_t k) { return factor * own[k]; });
    if (!problem.has_reference) return;
    const MeasuredRow<T> then =
        measure_row(problem.reference.sample(place.sample), place.token, scratch[1]);
    const T ratio = then.factor / now.factor;  // exactly 1 for equal rows
    const T* stored = then.values;
    out.write(mean, [=](int64_t k) { return factor / 2 * (own[k] + ratio * stored[k]); });
    out.write(difference, [=](int64_t k) { return factor * (own[k] - ratio * stored[k]); });
  });
}

// Some rows and columns of a matrix.
inline Matrix part_of(Matrix matrix, int64_t top, int64_t left, int64_t rows, int64_t cols) {
  const int64_t offset = top * matrix.row_stride + left * matrix.col_stride;
  matrix.data = static_cast<const char*>(matrix.data) + offset * bytes_of(matrix.type);
  matrix.rows = rows;
  matrix.cols = cols;
  return matrix;
}

template <class T>
void gram_change_as(const ChangeProblem& problem, const ThreadPool& pool) {
  constexpr int64_t kPatch = ChangeProblem::kPatch;
  const int64_t rows = problem.first.length(), cols = problem.first.width();
  const int64_t down = problem.patches_down(), across = problem.patches_across();
  const T first_weight = problem.first_weight, second_weight = problem.second_weight;
  const OutputRows out{problem.change, problem.type, cols};
  const double flops = 2 * kElementFlops * problem.first.count() * cols;
  // An item is a row of patches, so that each thread reads and writes whole rows.
  run_workers(pool, problem.first.samples * down, flops, [&](WorkQueue& queue) {
    Panel<T> second(kPatch, kPatch), transposed(kPatch, kPatch), scratch(1, kPatch);
    T* row = scratch[0];
    for (int64_t item; queue.take(item);) {
      const int64_t sample = item / down, top = item % down * kPatch;
      const int64_t height = std::min(kPatch, rows - top);
      for (int64_t left = 0; left < cols; left += kPatch) {
        const int64_t width = std::min(kPatch, cols - left);
        const Matrix own = part_of(problem.first.sample(sample), top, left, height, width);
        const Matrix mirrored = part_of(problem.second.sample(sample), left, top, width, height);
        for (int64_t j = 0; j < width; ++j) load_row(mirrored, j, second[j]);
        for (int64_t j = 0; j < width; j += kLanes<T>) {
          for (int64_t i = 0; i < height; i += kLanes<T>) {
            transpose_square<T>({second[j] + i, second.stride}, width - j,
                                {transposed[i] + j, transposed.stride});
          }
        }
        Vec<T> squares = {};
        for (int64_t i = 0; i < height; ++i) {
          load_row(own, i, row);
          if (problem.zero_diagonal && top == left && i < width) {
            row[i] *= 0;
            transposed[i][i] *= 0;
          }
          for (int64_t j = 0; j < width; j += kLanes<T>) {
            const Vec<T> change =
                first_weight * load(row + j) + second_weight * load(transposed[i] + j);
            store(row + j, change);
            squares += change * change;
          }
          out.write(sample * rows + top + i, left, width, [row](int64_t k) { return row[k]; });
        }
        static_cast<T*>(problem.squares)[item * across + left / kPatch] = sum_lanes<T>(squares);
      }
    }
  });
}

template <class T>
void unit_gradient_as(const UnitGradientProblem& problem, const ThreadPool& pool) {
  const OutputRows grad{problem.grad, problem.z.rows.type, problem.z.width()};
  for_each_token<T>(problem.z, 2, pool, [&](TokenPlace place, Panel<T>& scratch) {
    if (!problem.counts(place.sample, place.token)) return grad.clear(place.index);
    T *unit = scratch[0], *direction = scratch[1];
    const double inverse = load_unit_row(problem.z.sample(place.sample), place.token, unit);
    load_row(problem.directions.sample(place.sample), place.token, direction);
    const T radial = dot(direction, unit, scratch.width);
    const T factor = static_cast<T>(problem.weights.at<T>(place.sample, place.token) * inverse);
    grad.write(place.index, [=](int64_t k) { return factor * (direction[k] - radial * unit[k]); });
  });
}

}  // namespace camels::cpu::CAMELS_ISA
