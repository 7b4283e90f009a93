// The mean squared projection of unit rows on some directions.
#pragma once

#include "matmul.h"
#include "parallel.h"
#include "rows.h"

namespace camels::cpu::CAMELS_ISA {

// Held both ways round, as each is the right factor of one product.
template <class T>
struct Directions {
  Directions(const Matrix& source, const ThreadPool& pool)
      : count(source.rows), rows(count, source.cols), columns(source.cols, count) {
    constexpr int64_t kBand = padded<T>(1);
    const double flops = 2 * kElementFlops * count * source.cols;
    for_ranges(pool, count, kBand, flops, [&](int64_t begin, int64_t end) {
      for (int64_t k = begin; k < end; ++k) load_row(source, k, rows[k]);
      for (int64_t i = 0; i < source.cols; ++i) {
        CAMELS_UNROLL
        for (int64_t k = 0; k < kBand; ++k) {
          columns[i][begin + k] = begin + k < end ? rows[begin + k][i] : 0;
        }
      }
    });
  }

  const int64_t count;
  Panel<T> rows;
  Panel<T> columns;
};

// Returns the unweighted term, and writes the weighted term's gradient.
template <class T>
double projection_term(const Matrix& z, const Matrix& source, double weight, T* grad,
                       const ThreadPool& pool) {
  constexpr int64_t kMaxBand = 96;
  const Directions<T> directions(source, pool);
  const double flops = double(z.rows) * z.cols * (4.0 * directions.count + 2 * kElementFlops);
  // Tall bands reuse large directions; with small ones, short bands keep all in the nearest cache.
  const int64_t band_rows = directions.count * z.cols > 4096 ? kMaxBand : 2 * kTileRows;
  const int64_t bands = round_up(ceil_div(z.rows, band_rows), pool.threads);
  const int64_t step = round_up(ceil_div(z.rows, bands), kTileRows);
  std::vector<T> energies(z.rows);
  run_workers(pool, ceil_div(z.rows, step), flops, [&](WorkQueue& queue) {
    Panel<T> unit(step, z.cols), coordinates(step, directions.count), projected(step, z.cols);
    double inverse[kMaxBand];
    for (int64_t band; queue.take(band);) {
      const int64_t begin = band * step, height = std::min(step, z.rows - begin);
      for (int64_t i = 0; i < height; ++i) inverse[i] = load_unit_row(z, begin + i, unit[i]);
      multiply(unit, directions.columns, coordinates, height, z.cols);
      for (int64_t i = 0; i < height; ++i) {
        energies[begin + i] = dot(coordinates[i], coordinates[i], coordinates.width);
      }
      if (grad == nullptr) continue;
      multiply(coordinates, directions.rows, projected, height, directions.count);
      for (int64_t i = 0; i < height; ++i) {
        store_row_gradient(projected[i], unit[i], 2 * weight / z.rows * inverse[i], z.cols,
                           grad + (begin + i) * z.cols);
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
