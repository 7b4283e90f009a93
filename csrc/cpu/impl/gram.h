// The passes before, between and after torch's matrix products. camels_ext/_native/tiles.py has the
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

// Fills `out` with the transpose of `count` columns of a matrix, from `left` on.
template <class Stored, class T>
void load_transposed(Matrix matrix, int64_t left, int64_t count, Panel<T>& patch, Panel<T>& out) {
  matrix.data = static_cast<const Stored*>(matrix.data) + left * matrix.col_stride;
  matrix.cols = count;
  for (int64_t top = 0; top < matrix.rows; top += kLanes<T>) {
    const int64_t height = std::min(kLanes<T>, matrix.rows - top);
    for (int64_t j = 0; j < height; ++j) {
      if (top + j + kLanes<T> < matrix.rows) prefetch_row(matrix, top + j + kLanes<T>);
      convert_row<Stored>(matrix, top + j, patch[j]);
    }
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      transpose_square<T>({patch[0] + i, patch.stride}, height, {out[i] + top, out.stride});
    }
  }
}

// An item is a row of patches, whose first takes all their squares.
template <class T>
void gram_change_as(const ChangeProblem& problem, const ThreadPool& pool) {
  constexpr int64_t kPatch = ChangeProblem::kPatch;
  constexpr std::array by_type = {load_transposed<Half, T>, load_transposed<BFloat16, T>,
                                  load_transposed<float, T>, load_transposed<double, T>};
  if (problem.patches() == 0) return;
  const int64_t rows = problem.first.length(), cols = problem.first.width();
  const int64_t down = problem.patches_down(), across = problem.patches_across();
  const T first_weight = problem.first_weight, second_weight = problem.second_weight;
  const OutputRows out{problem.change, problem.type, cols};
  const double flops = 2 * kElementFlops * problem.first.count() * cols;
  run_workers(pool, problem.first.samples * down, flops, [&](WorkQueue& queue) {
    Panel<T> patch(kLanes<T>, kPatch), mirrored(kPatch, cols), scratch(1, cols);
    std::fill_n(patch[0], kLanes<T> * patch.stride, T{0});
    T* row = scratch[0];
    for (int64_t item; queue.take(item);) {
      const int64_t sample = item / down, top = item % down * kPatch;
      const int64_t height = std::min(kPatch, rows - top);
      const Matrix first = problem.first.sample(sample), second = problem.second.sample(sample);
      by_type[static_cast<int>(second.type)](second, top, height, patch, mirrored);
      double total = 0;
      for (int64_t i = 0; i < height; ++i) {
        load_row(first, top + i, row);
        if (problem.zero_diagonal && top + i < cols) {
          row[top + i] *= 0;
          mirrored[i][top + i] *= 0;
        }
        Vec<T> squares = {};
        for (int64_t j = 0; j < cols; j += kLanes<T>) {
          const Vec<T> change =
              first_weight * load(row + j) + second_weight * load(mirrored[i] + j);
          store(row + j, change);
          squares += change * change;
        }
        total += sum_lanes<T>(squares);
        out.write(sample * rows + top + i, [row](int64_t k) { return row[k]; });
      }
      T* squares = static_cast<T*>(problem.squares) + item * across;
      std::fill_n(squares, across, T{0});
      squares[0] = static_cast<T>(total);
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
