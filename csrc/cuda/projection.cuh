// The mean squared projection of unit rows on some directions.
#pragma once

#include "products.cuh"
#include "rows.cuh"

namespace camels::cuda {

// C = Z Q', with a direction in each row of Q.
template <class T>
struct Coordinates {
  RowMajor<T> units;
  RowMajor<T> directions;
  RowMajor<T> gradient;

  CAMELS_ANYWHERE int64_t rows() const { return units.rows; }
  CAMELS_ANYWHERE int64_t depth() const { return units.width; }
  int64_t most_partners() const { return directions.rows; }

  __device__ Range partners(Range) const { return {0, directions.rows}; }
  __device__ Quad<T> left(int64_t row, int64_t k) const { return load(units[row] + k); }
  __device__ Quad<T> right(int64_t row, int64_t k) const { return load(directions[row] + k); }
  __device__ Quad<T> mask(int64_t, int64_t, Quad<T> quad) const { return quad; }
  __device__ Quad<T> target(int64_t row, int64_t col) const { return right(row, col); }
  __device__ Tally tally(int64_t) const { return {0, 1}; }
  __device__ int64_t row_at(int64_t place) const { return place; }
};

// Default-constructed, the term is off, and none of its jobs has a block.
template <class T>
struct ProjectionTerm {
  double weight = 0;
  NormaliseRows<T> normalise;
  Products<T, Coordinates<T>> coordinates;

  ProjectionTerm() = default;

  // The caller fills `directions()`.
  ProjectionTerm(const Matrix& z, int64_t direction_count, double weight, void* gradient,
                 const Device& device)
      : weight(weight),
        normalise{z, scratch_matrix<T>(z.rows, z.cols, device), device.scratch<double>(z.rows)},
        coordinates({normalise.units, scratch_matrix<T>(direction_count, z.cols, device),
                     gradient_matrix<T>(gradient, z)},
                    device) {}

  RowMajor<T> directions() const { return coordinates.term.directions; }

  // Unweighted, for every lane of a warp.
  __device__ double value() const {
    const Tally tally = coordinates.total();
    return tally.poison() * tally.squares / tally.divisor();
  }
};

// For directions that the caller gives.
template <class T>
struct CopyDirections {
  static constexpr size_t kSharedBytes = 0;

  Matrix given;
  RowMajor<T> directions;

  CAMELS_ANYWHERE int blocks() const { return blocks_for(directions.rows, kWarps); }

  __device__ void run(int block) const {
    for_each_by_warp(directions.rows, block, blocks(), [&](int64_t row) {
      for_each_quad(given.cols, [&](int64_t col) {
        store(directions[row] + col, read_quad<T>(given, row, col));
      });
    });
  }
};

template <class T>
struct FinishProjection {
  static constexpr size_t kSharedBytes = 0;

  ProjectionTerm<T> term;

  CAMELS_ANYWHERE int blocks() const {
    return blocks_for(term.coordinates.term.gradient.rows, kWarps);
  }

  __device__ void run(int block) const {
    const RowMajor<T>& gradient = term.coordinates.term.gradient;
    const Tally tally = term.coordinates.total();
    const double factor = 2 * term.weight * tally.poison() / tally.divisor();
    for_each_by_warp(gradient.rows, block, blocks(), [&](int64_t row) {
      const auto unit = [&](int64_t col) { return load(term.normalise.units[row] + col); };
      finish_row_gradient(gradient[row], gradient.width, unit,
                          factor * term.normalise.inverse_lengths[row]);
    });
  }
};

}  // namespace camels::cuda
