// The mean squared projection of unit rows on some directions.
#pragma once

#include "products.h"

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

// The rows in a band for our tiles. Tall bands reuse large directions; with small ones, short bands
// keep all in the nearest cache.
inline int64_t own_band(const Matrix& z, int64_t directions, const ThreadPool& pool) {
  const int64_t most = directions * z.cols > 4096 ? 96 : 2 * kTileRows;
  const int64_t bands = round_up(ceil_div(z.rows, most), pool.threads);
  return round_up(ceil_div(z.rows, bands), kTileRows);
}

// Returns the unweighted term for the first `count` > 0 directions, and writes the weighted term's
// gradient.
template <class T>
double projection_term(const Matrix& z, const Panel<T>& directions, int64_t count, double weight,
                       T* grad, const ThreadPool& pool) {
  const bool by_host = prefers_host_product(pool, z.rows, count, z.cols);
  const Panel<T> columns = transposed(directions, count, pool);
  const double flops = double(z.rows) * z.cols * (4.0 * count + 2 * kElementFlops);
  const int64_t step = by_host ? std::min(kHostBand, z.rows) : own_band(z, count, pool);
  std::vector<T> energies(z.rows);
  std::vector<double> inverse(z.rows);
  const auto worker = [&](WorkQueue& queue, const ThreadPool& threads) {
    Panel<T> unit(step, z.cols), coordinates(step, count), projected(step, z.cols);
    for (int64_t band; queue.take(band);) {
      const int64_t begin = band * step, height = std::min(step, z.rows - begin);
      for_rows(threads, height, z.cols,
               [&](int64_t i) { inverse[begin + i] = load_unit_row(z, begin + i, unit[i]); });
      multiply(unit, columns, coordinates, height, z.cols, threads);
      for_rows(threads, height, count, [&](int64_t i) {
        energies[begin + i] = dot(coordinates[i], coordinates[i], coordinates.width);
      });
      if (grad == nullptr) continue;
      multiply(coordinates, directions, projected, height, count, threads);
      for_rows(threads, height, z.cols, [&](int64_t i) {
        // A projection's part along its unit row is its squared length.
        store_row_gradient(projected[i], unit[i], energies[begin + i],
                           2 * weight / z.rows * inverse[begin + i], z.cols,
                           grad + (begin + i) * z.cols);
      });
    }
  };
  run_bands(by_host ? pool : with_own_tiles(pool), ceil_div(z.rows, step), flops, worker);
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
