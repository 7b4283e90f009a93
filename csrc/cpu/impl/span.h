// An orthonormal basis of the span of some rows, by QR with pivoting, in double precision.
//
// Each step takes the row with the longest residual, and the factorisation stops when that is
// under the tolerance. Taking rows in their given order instead would let a nearly dependent pair
// amplify the rounding in later rows into directions that are not there. Unit rows start with a
// squared length of exactly 1, so that every back end takes the same first pivot: the first row.
#pragma once

#include "matmul.h"
#include "parallel.h"
#include "rows.h"

namespace camels::cpu::CAMELS_ISA {

struct Span {
  explicit Span(const Matrix& rows) : directions(std::min(rows.rows, rows.cols), rows.cols) {}

  Panel<double> directions;  // the first `rank` rows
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

// Gram-Schmidt, for any shape and tolerance. It overwrites the rows with their residuals.
inline void span_by_gram_schmidt(Panel<double>& rows, int64_t count, int64_t cols, double tolerance,
                                 Span& span, const ThreadPool& pool) {
  const int64_t width = rows.width;
  const double floor = tolerance * tolerance;
  std::vector<double> squares(count);
  for (int64_t i = 0; i < count; ++i) squares[i] = dot(rows[i], rows[i], width) > 0;
  for (span.rank = 0; span.rank < std::min(count, cols); ++span.rank) {
    const int64_t pivot = std::max_element(squares.begin(), squares.end()) - squares.begin();
    if (squares[pivot] < floor) return;
    squares[pivot] = 0;
    // A short residual has lost its orthogonality to rounding; a second pass restores it.
    double* residual = rows[pivot];
    for (int64_t k = 0; k < span.rank; ++k) {
      add_scaled(residual, -dot(residual, span.directions[k], width), span.directions[k], width);
    }
    double* direction = span.directions[span.rank];
    scale(direction, 1 / std::sqrt(dot(residual, residual, width)), residual, width);
    for_ranges(pool, count, 64, 2 * kElementFlops * count * width, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        if (squares[i] < floor) continue;
        add_scaled(rows[i], -dot(rows[i], direction, width), direction, width);
        squares[i] = dot(rows[i], rows[i], width);
      }
    });
  }
}

// out[i] -= the sum over k < depth of factor[k][column] * factor[k][i], for i in [begin, end).
template <int Vectors = 8>
void subtract_columns(const Panel<double>& factor, int64_t column, int64_t depth, double* out,
                      int64_t begin, int64_t end) {
  constexpr int64_t lanes = kLanes<double>;
  for (; begin + Vectors * lanes <= end; begin += Vectors * lanes) {
    Vec<double> sums[Vectors] = {};
    for (int64_t k = 0; k < depth; ++k) {
      CAMELS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[v] += factor[k][column] * load(factor[k] + begin + v * lanes);
      }
    }
    CAMELS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store(out + begin + v * lanes, load(out + begin + v * lanes) - sums[v]);
    }
  }
  if constexpr (Vectors > 1) subtract_columns<Vectors / 2>(factor, column, depth, out, begin, end);
}

// Pivoted Cholesky of a Gram matrix, of which it reads the lower triangle. Row k of `factor`
// becomes column k of L, `order` lists the rows in pivot order, and the rank is returned.
inline int64_t factorise_gram(const Panel<double>& gram, int64_t max_rank, double tolerance,
                              Panel<double>& factor, std::vector<int64_t>& order) {
  const auto count = static_cast<int64_t>(order.size());
  std::vector<double> squares(count);
  for (int64_t i = 0; i < count; ++i) squares[i] = gram[i][i] > 0;
  for (int64_t k = 0; k < max_rank; ++k) {
    const int64_t pivot = std::max_element(squares.begin() + k, squares.end()) - squares.begin();
    if (squares[pivot] < tolerance * tolerance) return k;
    std::swap(order[k], order[pivot]);
    std::swap(squares[k], squares[pivot]);
    for (int64_t j = 0; j < k; ++j) std::swap(factor[j][k], factor[j][pivot]);

    double* column = factor[k];
    std::fill_n(column, factor.width, 0.0);
    for (int64_t i = k + 1; i < count; ++i) {
      column[i] = gram[std::max(order[k], order[i])][std::min(order[k], order[i])];
    }
    subtract_columns(factor, k, k, column, k / kLanes<double> * kLanes<double>, factor.width);
    column[k] = std::sqrt(squares[k]);
    const double inverse = 1 / column[k];
    for (int64_t i = k + 1; i < count; ++i) {
      column[i] *= inverse;
      squares[i] -= column[i] * column[i];
    }
  }
  return max_rank;
}

// Cholesky QR, which is matrix products for the most part. It sees squared residuals to about
// 1e-16, so it serves the coarse tolerance only, and there it is as good as float32 can show.
inline void span_by_cholesky(const Panel<double>& rows, int64_t count, int64_t cols,
                             double tolerance, Span& span, const ThreadPool& pool) {
  const double flops = 2.0 * count * count * cols;
  Panel<double> gram(count, count), factor(std::min(count, cols), count);
  for_ranges(pool, count, 24, flops, [&](int64_t begin, int64_t end) {
    // The longest rows of the triangle go first, so that the threads end together.
    dot_rows(rows, rows, gram, count - end, count - begin, count - begin);
  });
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  const int64_t rank = factorise_gram(gram, std::min(count, cols), tolerance, factor, order);
  span.rank = rank;
  if (rank == cols) return;

  // Solves L Q = rows[order] by forward substitution, for a strip of columns at a time.
  Panel<double>& q = span.directions;
  for_ranges(pool, rows.width, 64, flops, [&](int64_t left, int64_t right) {
    const int64_t width = right - left;
    for (int64_t top = 0; top < rank; top += kTileRows) {
      const int64_t bottom = std::min<int64_t>(rank, top + kTileRows);
      for (int64_t i = top; i < bottom; ++i) scale(q[i] + left, -1.0, rows[order[i]] + left, width);
      multiply_add<double, double>({factor[0] + top, 1, factor.stride}, {q[0] + left, q.stride},
                                   {q[top] + left, q.stride}, bottom - top, width, top);
      for (int64_t i = top; i < bottom; ++i) {
        for (int64_t k = top; k < i; ++k) add_scaled(q[i] + left, factor[k][i], q[k] + left, width);
        scale(q[i] + left, -1 / factor[i][i], q[i] + left, width);
      }
    }
  });
}

// `directions` is left unset where the rank is the number of columns: any basis will do there.
inline Span find_span(const Matrix& matrix, Float compute, const ThreadPool& pool) {
  const double tolerance = rank_tolerance(matrix.type, compute);
  Span span(matrix);
  Panel<double> rows(matrix.rows, matrix.cols);
  span.finite = load_unit_rows(matrix, rows, pool);
  if (!span.finite) return span;
  if (compute == Float::f32) {
    // The Gram matrix of a tall input would be quadratic in its rows. Its first rows usually span
    // everything already, and then the rest cannot add to them.
    const int64_t count = std::min(matrix.rows, 2 * matrix.cols);
    span_by_cholesky(rows, count, matrix.cols, tolerance, span, pool);
    if (count == matrix.rows || span.rank == matrix.cols) return span;
  }
  span_by_gram_schmidt(rows, matrix.rows, matrix.cols, tolerance, span, pool);
  return span;
}

}  // namespace camels::cpu::CAMELS_ISA
