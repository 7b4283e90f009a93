// An orthonormal basis of the span of some rows, by QR with pivoting, in double precision.
//
// Each step takes the row with the longest residual, and the factorisation stops when that is
// under the tolerance. Taking rows in their given order instead would let a nearly dependent pair
// amplify the rounding in later rows into directions that are not there. Unit rows start with a
// squared length of exactly 1, so that every back end takes the same first pivot: the first row.
#pragma once

#include "cholesky.h"
#include "gram_schmidt.h"
#include "rows.h"

namespace camels::cpu::CAMELS_ISA {

template <class T>
struct Span {
  explicit Span(const Matrix& rows) : directions(std::min(rows.rows, rows.cols), rows.cols) {}

  Panel<T> directions;  // the first `rank` rows
  int64_t rank = 0;
  bool finite = true;
};

inline bool load_unit_rows(const Matrix& matrix, Panel<double>& out, const ThreadPool& pool) {
  std::atomic<bool> finite{true};
  const double flops = 2 * kElementFlops * matrix.rows * matrix.cols;
  for_ranges(pool, matrix.rows, 32, flops, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (std::isnan(load_unit_row(matrix, i, out[i]))) finite = false;
    }
  });
  return finite;
}

inline bool has_unit_rows(const Panel<float>& directions, int64_t count) {
  for (int64_t k = 0; k < count; ++k) {
    const float square = dot(directions[k], directions[k], directions.width);
    if (std::abs(square - 1) > kMaxBasisError) return false;
  }
  return true;
}

// `directions` is left unset where the rank is the number of columns: any basis will do there.
template <class T>
Span<T> find_span(const Matrix& matrix, const ThreadPool& pool) {
  const double tolerance = rank_tolerance(matrix.type, kFloatType<T>);
  Span<T> span(matrix);
  Panel<double> rows(matrix.rows, matrix.cols);
  span.finite = load_unit_rows(matrix, rows, pool);
  if (!span.finite) return span;
  // Rows of float can have more padding than the rows of double that they are written from.
  for (int64_t k = 0; k < std::min(matrix.rows, matrix.cols); ++k) {
    std::fill(span.directions[k] + rows.width, span.directions[k] + span.directions.width, T{0});
  }
  if constexpr (std::is_same_v<T, float>) {
    // The Gram matrix of a tall input would be quadratic in its rows. Its first rows usually span
    // everything already, and then the rest cannot add to them.
    const int64_t count = std::min(matrix.rows, 2 * matrix.cols);
    span.rank = span_by_cholesky(rows, count, matrix.cols, tolerance, span.directions, pool);
    if (span.rank == matrix.cols) return span;
    if (count == matrix.rows && has_unit_rows(span.directions, span.rank)) return span;
  }
  span.rank =
      span_by_gram_schmidt(rows, matrix.rows, matrix.cols, tolerance, span.directions, pool);
  return span;
}

}  // namespace camels::cpu::CAMELS_ISA
