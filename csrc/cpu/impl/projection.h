// The mean squared projection of unit rows on some directions.
#pragma once

#include "matmul.h"
#include "parallel.h"
#include "rows.h"

namespace camels::cpu::CAMELS_ISA {

// The transpose of a panel's first `count` rows.
template <class T>
Panel<T> transposed(const Panel<T>& rows, int64_t count, const ThreadPool& pool) {
  Panel<T> columns(rows.width, count);
  const double flops = kElementFlops * count * rows.width;
  for_ranges(pool, rows.width, padded<T>(1), flops, [&](int64_t left, int64_t right) {
    for (int64_t j = left; j < right; j += kLanes<T>) {
      for (int64_t i = 0; i < columns.width; i += kLanes<T>) {
        transpose_square<T>({rows[std::min(i, count - 1)] + j, rows.stride}, count - i,
                            {columns[j] + i, columns.stride});
      }
    }
  });
  return columns;
}

// Returns the unweighted term for the first `count` > 0 directions, and writes the weighted term's
// gradient.
template <class T>
double projection_term(const Matrix& z, const Panel<T>& directions, int64_t count, double weight,
                       T* grad, const ThreadPool& pool) {
  constexpr int64_t kMaxBand = 96;
  const Panel<T> columns = transposed(directions, count, pool);
  const double flops = double(z.rows) * z.cols * (4.0 * count + 2 * kElementFlops);
  // Tall bands reuse large directions; with small ones, short bands keep all in the nearest cache.
  const int64_t band_rows = count * z.cols > 4096 ? kMaxBand : 2 * kTileRows;
  const int64_t bands = round_up(ceil_div(z.rows, band_rows), pool.threads);
  const int64_t step = round_up(ceil_div(z.rows, bands), kTileRows);
  std::vector<T> energies(z.rows);
  run_workers(pool, ceil_div(z.rows, step), flops, [&](WorkQueue& queue) {
    Panel<T> unit(step, z.cols), coordinates(step, count), projected(step, z.cols);
    double inverse[kMaxBand];
    for (int64_t band; queue.take(band);) {
      const int64_t begin = band * step, height = std::min(step, z.rows - begin);
      for (int64_t i = 0; i < height; ++i) inverse[i] = load_unit_row(z, begin + i, unit[i]);
      multiply(unit, columns, coordinates, height, z.cols);
      for (int64_t i = 0; i < height; ++i) {
        energies[begin + i] = dot(coordinates[i], coordinates[i], coordinates.width);
      }
      if (grad == nullptr) continue;
      multiply(coordinates, directions, projected, height, count);
      for (int64_t i = 0; i < height; ++i) {
        // A projection's part along its unit row is its squared length.
        store_row_gradient(projected[i], unit[i], energies[begin + i],
                           2 * weight / z.rows * inverse[i], z.cols, grad + (begin + i) * z.cols);
      }
    }
  });
  return mean_over_rows(energies, z, grad);
}

// The same for a span that is the whole space (each non-zero row gives 1) or just the origin (0).
template <class T>
double constant_projection_term(const Matrix& z, T energy, T* grad) {
  Panel<T> unit(1, z.cols);
  std::vector<T> energies(z.rows);
  for (int64_t i = 0; i < z.rows; ++i) {
    const double inverse = load_unit_row(z, i, unit[0]);
    energies[i] = inverse > 0 ? energy : static_cast<T>(inverse);
  }
  fill_gradient(grad, z, 0);
  return mean_over_rows(energies, z, grad);
}

}  // namespace camels::cpu::CAMELS_ISA
