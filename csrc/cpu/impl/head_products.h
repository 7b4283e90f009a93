// The large float64 products of the closed-form head.
#pragma once

#include "matmul.h"
#include "parallel.h"

namespace camels::cpu::CAMELS_ISA {

constexpr int64_t kStripWidth = kTileVectors * kLanes<double>;
constexpr int64_t kPatchSide = 192;  // a multiple of kTileRows and of kStripWidth
constexpr int64_t kPackedTerms = 512;

// Some rows of a matrix, in strips of `Width` columns that are each contiguous.
template <int64_t Width>
class Strips {
 public:
  Strips(int64_t terms, int64_t cols) : strips_(ceil_div(cols, Width), terms * Width) {}

  const double* at(int64_t term, int64_t col) const { return strips_[col / Width] + term * Width; }

  // Takes rows [first, first + terms) of columns [begin, end), times any weights.
  void pack(const Matrix& from, const double* weights, int64_t first, int64_t terms, int64_t begin,
            int64_t end) {
    for (int64_t k = 0; k < terms; ++k) {
      const double* row = static_cast<const double*>(from.data) + (first + k) * from.row_stride;
      const double weight = weights ? weights[first + k] : 1;
      for (int64_t col = begin; col < end; col += Width) {
        double* to = strips_[col / Width] + k * Width;
        const int64_t count = std::min(Width, end - col);
        for (int64_t j = 0; j < count; ++j) to[j] = weight * row[(col + j) * from.col_stride];
        std::fill(to + count, to + Width, 0);
      }
    }
  }

 private:
  Panel<double> strips_;
};

// Adds the patch of the output that starts at (top, start).
inline void add_patch(const HeadProblem& problem, const Strips<kTileRows>& left,
                      const Strips<kStripWidth>& right, int64_t terms, int64_t top, int64_t start,
                      Panel<double>& patch) {
  const int64_t rows = std::min(kPatchSide, problem.left.cols - top);
  const int64_t cols = std::min(kPatchSide, problem.right.cols - start);
  const bool is_triangle = problem.upper_only && top == start;
  for (int64_t k = 0; k < terms; k += kDepthBlock) {
    for (int64_t j = 0; j < cols; j += kStripWidth) {
      const int64_t height = is_triangle ? std::min(rows, j + kStripWidth) : rows;
      for (int64_t i = 0; i < height; i += kTileRows) {
        multiply_tile<kTileRows, kTileVectors, double, double>(
            {left.at(k, top + i), 1, kTileRows}, {right.at(k, start + j), kStripWidth},
            {patch[i] + j, patch.stride}, std::min(kDepthBlock, terms - k), k > 0);
      }
    }
  }
  // The inner loop runs along the output's memory.
  double* out = problem.out + top * problem.row_stride + start * problem.col_stride;
  if (problem.col_stride == 1) {
    for (int64_t i = 0; i < rows; ++i) {
      double* row = out + i * problem.row_stride;
      for (int64_t j = is_triangle ? i : 0; j < cols; ++j) row[j] += patch[i][j];
    }
    return;
  }
  for (int64_t j = 0; j < cols; ++j) {
    double* column = out + j * problem.col_stride;
    const int64_t height = is_triangle ? std::min(rows, j + 1) : rows;
    for (int64_t i = 0; i < height; ++i) column[i * problem.row_stride] += patch[i][j];
  }
}

inline void add_products(const HeadProblem& problem, const ThreadPool& pool) {
  const int64_t depth = problem.left.rows, rows = problem.left.cols, cols = problem.right.cols;
  if (depth == 0 || rows == 0 || cols == 0) return;
  const int64_t step = ceil_div(depth, ceil_div(depth, kPackedTerms));
  const int64_t across = ceil_div(cols, kPatchSide), down = ceil_div(rows, kPatchSide);
  Strips<kTileRows> left(step, rows);
  Strips<kStripWidth> right(step, cols);
  for (int64_t first = 0; first < depth; first += step) {
    const int64_t terms = std::min(step, depth - first);
    for_ranges(pool, rows, kPatchSide, kElementFlops * terms * rows, [&](int64_t a, int64_t b) {
      left.pack(problem.left, problem.weights, first, terms, a, b);
    });
    for_ranges(pool, cols, kPatchSide, kElementFlops * terms * cols, [&](int64_t a, int64_t b) {
      right.pack(problem.right, nullptr, first, terms, a, b);
    });
    run_workers(pool, down * across, 2.0 * terms * rows * cols, [&](WorkQueue& queue) {
      Panel<double> patch(kPatchSide, kPatchSide);
      for (int64_t item; queue.take(item);) {
        const int64_t top = item / across * kPatchSide, start = item % across * kPatchSide;
        if (problem.upper_only && start < top) continue;
        add_patch(problem, left, right, terms, top, start, patch);
      }
    });
  }
}

}  // namespace camels::cpu::CAMELS_ISA
