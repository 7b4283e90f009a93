// An orthonormal basis by Gram-Schmidt with pivoting in double precision, for any shape and
// tolerance. It takes a step for each of the min(m, D) directions, and those past the rank give
// directions of zeros.
#pragma once

#include "pivots.cuh"
#include "rows.cuh"

namespace camels::cuda {

template <class T>
struct GramSchmidt {
  // pivot_of reads each block's candidate with one thread.
  static constexpr int kMaxRowBlocks = kThreads;

  struct Shared {
    double warp_sums[kWarps];  // block_sum uses the first bytes
    WarpBests warp_bests[2];
  };
  static constexpr size_t kSharedBytes = sizeof(Shared);

  Matrix reference;
  double squared_tolerance = 0;
  RowMajor<T> directions;
  int row_blocks = 0;
  RowMajor<double> residuals;
  RowMajor<double> unrounded;  // the directions, before they are rounded to T
  double* squares = nullptr;
  double* overlaps = nullptr;
  Pivot* candidates = nullptr;  // two sets: a step reads one while it writes the other
  // Optional. If it adds a direction, Cholesky has spanned everything, and its basis stands.
  const Pivot* cholesky_last_pivot = nullptr;

  GramSchmidt() = default;

  // `residuals` is scratch of the shape of `reference`.
  GramSchmidt(const Matrix& reference, double squared_tolerance, RowMajor<T> directions,
              RowMajor<double> residuals, bool in_one_block, const Device& device)
      : reference(reference),
        squared_tolerance(squared_tolerance),
        directions(directions),
        row_blocks(blocks_for(reference.rows, kWarps, in_one_block ? 1 : kMaxRowBlocks)),
        residuals(residuals),
        unrounded(scratch_matrix<double>(directions.rows, reference.cols, device)),
        squares(device.scratch<double>(reference.rows)),
        overlaps(device.scratch<double>(directions.rows)),
        candidates(device.scratch<Pivot>(2 * row_blocks)) {}

  __device__ static WarpBests& bests(int index) {
    return static_cast<Shared*>(shared_memory())->warp_bests[index];
  }

  __device__ void propose(Pivot best, int64_t step, int block) const {
    best = best_in_block(best, bests(1));
    if (threadIdx.x == 0) candidates[step % 2 * row_blocks + block] = best;
  }

  __device__ Pivot pivot_of(int64_t step) const {
    const int block = threadIdx.x;
    return best_in_block(block < row_blocks ? candidates[step % 2 * row_blocks + block] : Pivot{},
                         bests(0));
  }

  __device__ double warp_dot(const double* a, const double* b) const {
    double sum = 0;
    for_each_quad(residuals.width,
                  [&](int64_t col) { sum = add_dot(sum, load(a + col), load(b + col)); });
    return warp_sum(sum);
  }
};

template <class T>
struct StartGramSchmidt : GramSchmidt<T> {
  CAMELS_ANYWHERE int blocks() const { return this->row_blocks; }

  __device__ void run(int block) const {
    Pivot best;
    for_each_by_warp(this->reference.rows, block, blocks(), [&](int64_t row) {
      const UnitRow<double> unit(this->reference, row);
      for_each_quad(this->reference.cols,
                    [&](int64_t col) { store(this->residuals[row] + col, unit(col)); });
      const double square = initial_square(unit.inverse_length());
      if (lane() == 0) this->squares[row] = square;
      best = better(best, {square, row});
    });
    this->propose(best, 0, block);
  }
};

// One block makes the step's direction, while the others take the pivot's residual out of their
// rows. Nothing writes that residual, in this step or a later one, so all can read it.
template <class T>
struct GramSchmidtStep : GramSchmidt<T> {
  int64_t step;

  CAMELS_ANYWHERE int blocks() const { return this->row_blocks + 1; }

  __device__ void run(int block) const {
    const Pivot pivot = this->pivot_of(step);
    const bool is_settled = this->cholesky_last_pivot != nullptr &&
                            this->cholesky_last_pivot->adds_direction(this->squared_tolerance);
    const bool is_live = pivot.adds_direction(this->squared_tolerance) && !is_settled;
    if (block > 0) {
      this->propose(is_live ? project_rows(pivot, block - 1) : pivot, step + 1, block - 1);
    } else if (is_live) {
      write_direction(this->residuals[pivot.row]);
    } else if (!is_settled || !pivot.is_finite()) {
      for_each_by_thread(this->directions.width, 0, 1, [&](int64_t col) {
        this->directions[step][col] = pivot.is_finite() ? 0 : NAN;
      });
    }
  }

  __device__ Pivot project_rows(Pivot pivot, int block) const {
    const double* along = this->residuals[pivot.row];
    Pivot best;
    for_each_by_warp(this->residuals.rows, block, this->row_blocks, [&](int64_t row) {
      if (this->squares[row] < this->squared_tolerance) return;
      double square = 0;
      if (row != pivot.row) {
        double* residual = this->residuals[row];
        const double overlap = this->warp_dot(residual, along) / pivot.square;
        for_each_quad(this->residuals.width, [&](int64_t col) {
          store(residual + col, add_scaled(load(residual + col), -overlap, load(along + col)));
        });
        square = this->warp_dot(residual, residual);
      }
      __syncwarp();  // every lane has read squares[row]
      if (lane() == 0) this->squares[row] = square;
      best = better(best, {square, row});
    });
    return best;
  }

  // A short residual has lost its orthogonality to rounding; a second pass restores it.
  __device__ void write_direction(const double* residual) const {
    const RowMajor<double>& unrounded = this->unrounded;
    for_each_by_warp(step, 0, 1, [&](int64_t j) {
      const double overlap = this->warp_dot(residual, unrounded[j]);
      if (lane() == 0) this->overlaps[j] = overlap;
    });
    __syncthreads();
    double square = 0;
    for_each_by_thread(unrounded.width, 0, 1, [&](int64_t col) {
      double value = residual[col];
      for (int64_t j = 0; j < step; ++j) {
        value = multiply_add(-this->overlaps[j], unrounded[j][col], value);
      }
      unrounded[step][col] = value;
      square = multiply_add(value, value, square);
    });
    const double scale = rsqrt(block_sum(square));
    for_each_by_thread(unrounded.width, 0, 1, [&](int64_t col) {
      const double value = unrounded[step][col] *= scale;
      if (col < this->directions.width) this->directions[step][col] = static_cast<T>(value);
    });
  }
};

template <class T>
struct GramSchmidtInOneBlock : GramSchmidt<T> {
  CAMELS_ANYWHERE int blocks() const { return 1; }

  __device__ void run(int) const {
    run_in_this_block(StartGramSchmidt<T>{*this});
    for (int64_t step = 0; step < this->directions.rows; ++step) {
      run_in_this_block(GramSchmidtStep<T>{*this, step});
    }
  }
};

template <class T>
void enqueue_gram_schmidt(const GramSchmidt<T>& plan, const Device& device) {
  launch("start_gram_schmidt", device, StartGramSchmidt<T>{plan});
  for (int64_t step = 0; step < plan.directions.rows; ++step) {
    launch("gram_schmidt", device, GramSchmidtStep<T>{plan, step});
  }
}

}  // namespace camels::cuda
