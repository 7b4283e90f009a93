// A basis of the span of unit rows by pivoted Cholesky QR, which is mostly matrix products. It sees
// squared residuals to about 1e-16, so it serves the coarse tolerance only.
#pragma once

#include "matmul.h"
#include "parallel.h"

namespace camels::cpu::CAMELS_ISA {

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
    subtract_columns(factor, k, k, column, k / kLanes<double> * kLanes<double>, gram.width);
    column[k] = std::sqrt(squares[k]);
    const double inverse = 1 / column[k];
    for (int64_t i = k + 1; i < count; ++i) {
      column[i] *= inverse;
      squares[i] -= column[i] * column[i];
    }
  }
  return max_rank;
}

// L Q = rows[order], with row k of `factor` holding column k of L.
struct TriangularSystem {
  const Panel<double>& factor;
  const Panel<double>& rows;
  const std::vector<int64_t>& order;
  int64_t rank;
};

// Forward substitution for columns [left, right) of Q, a strip at a time. Later rows need the
// earlier ones in double, so `strip` keeps those of the current strip.
template <int Vectors = kTileVectors>
void solve_columns(const TriangularSystem& system, int64_t left, int64_t right,
                   Panel<double>& strip, Panel<float>& q) {
  constexpr int64_t lanes = kLanes<double>;
  const auto& [factor, rows, order, rank] = system;
  for (; left + Vectors * lanes <= right; left += Vectors * lanes) {
    for (int64_t top = 0; top < rank; top += kTileRows) {
      Vec<double> tile[kTileRows][Vectors];
      CAMELS_UNROLL
      for (int i = 0; i < kTileRows; ++i) {
        const double* row = rows[order[std::min(top + i, rank - 1)]] + left;
        CAMELS_UNROLL
        for (int v = 0; v < Vectors; ++v) tile[i][v] = load(row + v * lanes);
      }
      for (int64_t k = 0; k < top; ++k) {
        Vec<double> solved[Vectors];
        CAMELS_UNROLL
        for (int v = 0; v < Vectors; ++v) solved[v] = load(strip[k] + v * lanes);
        CAMELS_UNROLL
        for (int i = 0; i < kTileRows; ++i) {
          CAMELS_UNROLL
          for (int v = 0; v < Vectors; ++v) tile[i][v] -= factor[k][top + i] * solved[v];
        }
      }
      CAMELS_UNROLL
      for (int i = 0; i < kTileRows; ++i) {
        if (top + i == rank) break;
        const double* column = factor[top + i] + top;
        const double inverse = 1 / column[i];
        CAMELS_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Vec<double> solved = inverse * tile[i][v];
          store(strip[top + i] + v * lanes, solved);
          store_as(q[top + i] + left + v * lanes, solved);
          CAMELS_UNROLL
          for (int j = i + 1; j < kTileRows; ++j) tile[j][v] -= column[j] * solved;
        }
      }
    }
  }
  if constexpr (Vectors * CAMELS_VECTOR_BYTES > kCacheLine) {
    solve_columns<Vectors / 2>(system, left, right, strip, q);
  }
}

// Returns the rank. Unless that is `cols`, it writes that many rows of `directions`.
inline int64_t span_by_cholesky(const Panel<double>& rows, int64_t count, int64_t cols,
                                double tolerance, Panel<float>& directions,
                                const ThreadPool& pool) {
  const double flops = 2.0 * count * count * cols;
  // The last tile of the solve reads past the factor's last column.
  Panel<double> gram(count, count), factor(std::min(count, cols), count + kTileRows);
  for_ranges(pool, count, 24, flops, [&](int64_t begin, int64_t end) {
    // The longest rows of the triangle go first, so that the threads end together.
    dot_rows(rows, rows, gram, count - end, count - begin, count - begin, /*lower_only=*/true);
  });
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  const int64_t rank = factorise_gram(gram, std::min(count, cols), tolerance, factor, order);
  if (rank == cols) return rank;

  constexpr int64_t kColumns = 64;
  run_workers(pool, ceil_div(rows.width, kColumns), flops, [&](WorkQueue& queue) {
    Panel<double> strip(rank, kTileVectors * kLanes<double>);
    for (int64_t item; queue.take(item);) {
      solve_columns({factor, rows, order, rank}, item * kColumns,
                    std::min(rows.width, (item + 1) * kColumns), strip, directions);
    }
  });
  return rank;
}

}  // namespace camels::cpu::CAMELS_ISA
