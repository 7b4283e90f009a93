// The replay rows as both forms of the manifold term read them.
//
// With unit rows Z and R, let M = (Z + R) / 2 and E = Z - R. Then ZZ' - RR' = ME' + EM', whose
// rounding error shrinks with E. Subtracting two Gram matrices would leave an error of fixed size
// in an ever smaller loss.
#pragma once

#include "grouping.cuh"
#include "rows.cuh"

namespace camels::cuda {

template <class T>
struct ReplayRows {
  RowMajor<T> packed;  // a quad of M and a quad of E in turns, in the order of the input
  double* inverse_lengths = nullptr;
  // A row's own squared entry of ZZ' - RR': 1 where just one of its two rows is zero, or NaN.
  float* diagonal = nullptr;
  const Member* sorted = nullptr;
  int64_t tall_from = 0;  // the rows from which a task takes the moments form

  // Where a packed row has M's entry of a column. E's is one quad further.
  CAMELS_ANYWHERE static int64_t mean_at(int64_t col) { return col + col / kQuad * kQuad; }

  __device__ bool is_tall(Range group) const { return group.size() >= tall_from; }
  __device__ const T* at_place(int64_t place) const { return packed[sorted[place].row]; }

  __device__ static Quad<T> unit(const T* row, int64_t col) {
    return add_scaled(load(row + 2 * col), T{0.5}, load(row + 2 * col + kQuad));
  }
};

template <class T>
struct PackReplayRows {
  static constexpr size_t kSharedBytes = 0;

  Matrix z;
  Matrix reference;
  ReplayRows<T> rows;

  CAMELS_ANYWHERE int blocks() const { return blocks_for(z.rows, kWarps); }

  __device__ void run(int block) const {
    for_each_by_warp(z.rows, block, blocks(), [&](int64_t row) {
      const UnitRow<T> now(z, row), then(reference, row);
      for_each_quad(z.cols, [&](int64_t col) {
        const Quad<T> a = now(col), b = then(col);
        store(rows.packed[row] + 2 * col, T{0.5} * (a + b));
        store(rows.packed[row] + 2 * col + kQuad, a - b);
      });
      if (lane() != 0) return;
      const double inverse = now.inverse_length(), other = then.inverse_length();
      rows.inverse_lengths[row] = inverse;
      rows.diagonal[row] = std::isnan(inverse + other) ? NAN : (inverse == 0) != (other == 0);
    });
  }
};

}  // namespace camels::cuda
