// An orthonormal basis by pivoted Cholesky of the rows' Gram matrix, in double precision. It sees
// squared residuals to about 1e-16, so it serves the coarse tolerance only.
//
// The pivots are taken in panels. Only their choice is serial. The rest runs over many blocks:
//
//   factor  one block takes a panel's pivots  |  the previous panel's directions leave the rows
//   solve   the panel's directions            |  the panel leaves the Gram matrix
//
// Rows are never swapped, and the rank stays on the device: steps past it give directions of zeros.
#pragma once

#include "pivots.cuh"
#include "rows.cuh"
#include "tile.cuh"

namespace camels::cuda {

constexpr int kPanel = 32;

// target -= left' right, where both have a row for each step of a panel.
struct SubtractPanel {
  static constexpr size_t kSharedBytes = sizeof(Stages<double>);

  RowMajor<double> target, left, right;

  CAMELS_ANYWHERE int col_tiles() const { return int(ceil_div(target.width, kTile)); }
  CAMELS_ANYWHERE int blocks() const { return int(ceil_div(target.rows, kTile)) * col_tiles(); }

  __device__ void run(int block) const {
    const Range rows = Range{0, target.rows}.part(block / col_tiles(), kTile);
    const Range cols = Range{0, target.width}.part(block % col_tiles(), kTile);
    const Patch<double> patch = multiply<double>(
        across_depth(rows, [&](int i, int64_t k) { return load(left[k] + rows.begin + i); }),
        across_depth(cols, [&](int j, int64_t k) { return load(right[k] + cols.begin + j); }),
        {0, kPanel});
    patch.for_each(rows, cols, [&](int64_t row, int64_t col, Quad<double> quad) {
      store(target[row] + col, load(target[row] + col) - quad);
    });
  }
};

struct Cholesky {
  Matrix reference;
  double squared_tolerance = 0;
  RowMajor<float> directions;
  RowMajor<double> residuals;  // the unit rows, less the directions of finished panels
  Slices slices;
  RowMajor<double> gram;  // of the residuals; the other slices' shares follow it
  RowMajor<double>
      factors;  // the columns of L as rows: two panels, as one is read while one is made
  RowMajor<double> solved;  // the latest panel's directions
  double* squares = nullptr;
  Pivot* pivots = nullptr;

  Cholesky() = default;

  // `scratch` has at least the rows of `reference`, and its columns.
  Cholesky(const Matrix& reference, double squared_tolerance, RowMajor<float> directions,
           RowMajor<double> scratch, bool in_one_block, const Device& device)
      : reference(reference),
        squared_tolerance(squared_tolerance),
        directions(directions),
        residuals{scratch.data, reference.rows, scratch.width} {
    const int64_t size = round_up(reference.rows, kQuad);
    slices = Slices(residuals.width, in_one_block ? kFullCard : UpperTile::count(size));
    gram = {device.scratch<double>(slices.count * size * size), size, size};
    factors = scratch_matrix<double>(2 * kPanel, size, device);
    solved = scratch_matrix<double>(kPanel, reference.cols, device);
    squares = device.scratch<double>(size);
    pivots = device.scratch<Pivot>(directions.rows);
  }

  CAMELS_ANYWHERE int panels() const { return int(ceil_div(directions.rows, kPanel)); }

  CAMELS_ANYWHERE Range steps(int panel) const {
    return Range{0, directions.rows}.part(panel, kPanel);
  }

  CAMELS_ANYWHERE RowMajor<double> factor(int panel) const {
    return {factors[panel % 2 * kPanel], kPanel, factors.width};
  }

  CAMELS_ANYWHERE const Pivot* last_pivot() const { return pivots + directions.rows - 1; }

  CAMELS_ANYWHERE NormaliseRows<double> normalise() const { return {reference, residuals}; }

  // Nothing comes before the first panel, and nothing needs the last one taken out.
  CAMELS_ANYWHERE SubtractPanel update(RowMajor<double> target, int panel,
                                       RowMajor<double> right) const {
    if (panel < 0 || panel == panels() - 1) return {};
    return {target, factor(panel), right};
  }

  CAMELS_ANYWHERE SubtractPanel update_gram(int panel) const {
    return update(gram, panel, factor(panel));
  }

  CAMELS_ANYWHERE SubtractPanel update_residuals(int panel) const {
    return update(residuals, panel, solved);
  }
};

struct FormGram : Cholesky {
  static constexpr size_t kSharedBytes = sizeof(Stages<double>);

  CAMELS_ANYWHERE int blocks() const { return slices.count * UpperTile::count(gram.rows); }

  __device__ void run(int block) const {
    const int slice = block % slices.count;
    const UpperTile tile(gram.rows, block / slices.count);
    const auto rows = [&](Range range) {
      const Range real{range.begin, least(range.end, residuals.rows)};
      return along_depth(
          real, [this, real](int i, int64_t k) { return load(residuals[real.begin + i] + k); });
    };
    const Range depth = Range{0, residuals.width}.part(slice, slices.length);
    tile.write(multiply<double>(rows(tile.rows), rows(tile.cols), depth),
               {gram[slice * gram.rows], gram.rows, gram.width});
  }
};

struct SumGramSlices : Cholesky {
  static constexpr size_t kSharedBytes = 0;

  CAMELS_ANYWHERE int64_t entries() const { return gram.rows * gram.width; }
  CAMELS_ANYWHERE int blocks() const {
    return slices.count == 1 ? 0 : blocks_for(entries(), kThreads);
  }

  __device__ void run(int block) const {
    for_each_by_thread(entries(), block, blocks(), [&](int64_t entry) {
      double sum = 0;
      for (int slice = 0; slice < slices.count; ++slice) sum += gram[slice * gram.rows][entry];
      gram.data[entry] = sum;
    });
  }
};

// A thread owns some rows: their squares, and their entries of the panel.
struct FactorPanel : Cholesky {
  static constexpr size_t kSharedBytes = 2 * sizeof(WarpBests);

  int panel;

  CAMELS_ANYWHERE int blocks() const { return 1; }

  __device__ void run(int) const {
    WarpBests* warp_bests = static_cast<WarpBests*>(shared_memory());
    const RowMajor<double> columns = factor(panel);
    const Range own_steps = steps(panel);
    Pivot best;
    for_each_by_thread(gram.rows, 0, 1, [&](int64_t row) {
      if (panel == 0) squares[row] = initial_square(gram[row][row]);
      best = better(best, {squares[row], row});
    });
    for (int k = 0; k < own_steps.size(); ++k) {
      const Pivot pivot = best_in_block(best, warp_bests[k % 2]);
      if (threadIdx.x == 0) pivots[own_steps.begin + k] = pivot;
      const bool is_live = pivot.adds_direction(squared_tolerance);
      const double scale = pivot.scale(squared_tolerance);
      best = is_live ? Pivot{} : pivot;
      for_each_by_thread(gram.rows, 0, 1, [&](int64_t row) {
        double entry = 0;
        if (is_live && squares[row] >= squared_tolerance) {
          entry = gram[pivot.row][row];
          for (int j = 0; j < k; ++j) {
            entry = multiply_add(-columns[j][pivot.row], columns[j][row], entry);
          }
          entry *= scale;
          squares[row] = row == pivot.row ? 0 : multiply_add(-entry, entry, squares[row]);
          best = better(best, {squares[row], row});
        }
        columns[k][row] = entry;
      });
    }
  }
};

// Forward substitution with the panel's triangle of L. A thread holds one column in registers.
struct SolvePanel : Cholesky {
  struct Triangle {
    double below[kPanel][kPanel];
    double scales[kPanel];
    int64_t rows[kPanel];
  };
  static constexpr size_t kSharedBytes = sizeof(Triangle);

  int panel;

  CAMELS_ANYWHERE int blocks() const { return int(ceil_div(residuals.width, kThreads)); }

  // Any basis will do for the whole space, and this one is exact.
  __device__ bool spans_everything() const {
    return panel == panels() - 1 && directions.rows == reference.cols &&
           last_pivot()->adds_direction(squared_tolerance);
  }

  __device__ void run(int block) const {
    const int64_t col = int64_t{block} * kThreads + threadIdx.x;
    if (spans_everything()) {
      for (int64_t step = 0; col < directions.width && step < directions.rows; ++step) {
        directions[step][col] = step == col;
      }
      return;
    }
    Triangle& triangle = *static_cast<Triangle*>(shared_memory());
    const Range own_steps = steps(panel);
    const int i = lane();
    const Pivot pivot = i < own_steps.size() ? pivots[own_steps.begin + i] : Pivot{};
    for (int j = warp(); j < kPanel; j += kWarps) {
      triangle.below[j][i] = j < i && i < own_steps.size() ? factor(panel)[j][pivot.row] : 0;
    }
    if (warp() == 0) {
      triangle.scales[i] = pivot.scale(squared_tolerance);
      triangle.rows[i] = pivot.row;
    }
    __syncthreads();
    if (col < residuals.width) substitute(triangle, own_steps, col);
  }

  __device__ void substitute(const Triangle& triangle, Range own_steps, int64_t col) const {
    double values[kPanel];
    CAMELS_UNROLLED
    for (int i = 0; i < kPanel; ++i) values[i] = residuals[triangle.rows[i]][col];
    CAMELS_UNROLLED
    for (int j = 0; j < kPanel; ++j) {
      if (j >= own_steps.size()) continue;
      const double value = values[j] * triangle.scales[j];
      solved[j][col] = value;
      if (col < directions.width) directions[own_steps.begin + j][col] = static_cast<float>(value);
      CAMELS_UNROLLED
      for (int i = j + 1; i < kPanel; ++i) {
        values[i] = multiply_add(-triangle.below[j][i], value, values[i]);
      }
    }
  }
};

// The same steps for a small input, with barriers in place of launches.
struct CholeskyInOneBlock : Cholesky {
  static constexpr size_t kSharedBytes = sizeof(Stages<double>);

  CAMELS_ANYWHERE int blocks() const { return 1; }

  __device__ void run(int) const {
    run_in_this_block(normalise());
    run_in_this_block(FormGram{*this});
    for (int panel = 0; panel < panels(); ++panel) {
      run_in_this_block(FactorPanel{*this, panel});
      run_in_this_block(SolvePanel{*this, panel});
      run_in_this_block(update_gram(panel));
      run_in_this_block(update_residuals(panel));
    }
  }
};

// Follows the launch of `normalise()`.
inline void enqueue_cholesky(const Cholesky& cholesky, const Device& device) {
  launch("gram", device, FormGram{cholesky});
  launch("sum_gram", device, SumGramSlices{cholesky});
  for (int panel = 0; panel < cholesky.panels(); ++panel) {
    launch("factor", device, FactorPanel{cholesky, panel}, cholesky.update_residuals(panel - 1));
    launch("solve", device, SolvePanel{cholesky, panel}, cholesky.update_gram(panel));
  }
}

}  // namespace camels::cuda
