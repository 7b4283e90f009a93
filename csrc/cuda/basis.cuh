// Chooses the way to an orthonormal basis of the span of some rows.
#pragma once

#include "cholesky.cuh"
#include "gram_schmidt.cuh"

namespace camels::cuda {

// Redoes a basis whose directions are not of unit length. That is rare, so one block has to do.
struct RepairBasis : GramSchmidt<float> {
  CAMELS_ANYWHERE int blocks() const { return 1; }

  __device__ void run(int) const {
    bool is_off = false;
    for_each_by_warp(directions.rows, 0, 1, [&](int64_t step) {
      float square = 0;
      for_each_quad(directions.width, [&](int64_t col) {
        const Quad<float> quad = load_up_to(directions.width - col, directions[step] + col);
        square = add_dot(square, quad, quad);
      });
      square = warp_sum(square);
      // Directions past the rank are zero, and those of a bad input NaN. Both stand.
      is_off |= square > 0 && fabsf(square - 1) > float(kMaxBasisError);
    });
    if (block_sum(is_off) > 0) GramSchmidtInOneBlock<float>{*this}.run(0);
  }
};

struct CheckedCholeskyInOneBlock {
  static constexpr size_t kSharedBytes =
      std::max(CholeskyInOneBlock::kSharedBytes, RepairBasis::kSharedBytes);

  CholeskyInOneBlock cholesky;
  RepairBasis repair;

  CAMELS_ANYWHERE int blocks() const { return 1; }

  __device__ void run(int) const {
    cholesky.run(0);
    repair.run(0);
  }
};

// Fills the min(m, D) rows of `directions`. The job `beside` shares the first launch.
template <class T, class Job>
void enqueue_basis(const Matrix& reference, RowMajor<T> directions, const Job& beside,
                   const Device& device) {
  const double tolerance = rank_tolerance(reference.type, kFloatOf<T>);
  const double squared_tolerance = tolerance * tolerance;
  const bool in_one_block = reference.rows <= kTile && reference.cols <= 2 * kTile;
  const RowMajor<double> residuals = scratch_matrix<double>(reference.rows, reference.cols, device);
  if constexpr (std::is_same_v<T, double>) {
    const GramSchmidt<T> plan(reference, squared_tolerance, directions, residuals, in_one_block,
                              device);
    if (in_one_block) return launch("prepare", device, GramSchmidtInOneBlock<T>{plan}, beside);
    launch("prepare", device, beside);
    enqueue_gram_schmidt(plan, device);
  } else {
    // The Gram matrix of a tall input would be quadratic in its rows. Its first rows usually span
    // everything already, and then the steps of Gram-Schmidt leave at once.
    constexpr int64_t kShortEnough = 256;
    Matrix first_rows = reference;
    first_rows.rows = std::min(reference.rows, std::max<int64_t>(2 * reference.cols, kShortEnough));
    const bool is_tall = first_rows.rows < reference.rows;
    const Cholesky cholesky(first_rows, squared_tolerance, directions, residuals, in_one_block,
                            device);
    GramSchmidt<T> redo(reference, squared_tolerance, directions, residuals,
                        /*in_one_block=*/!is_tall, device);
    if (in_one_block) {
      return launch("prepare", device, CheckedCholeskyInOneBlock{{cholesky}, {redo}}, beside);
    }
    launch("prepare", device, cholesky.normalise(), beside);
    enqueue_cholesky(cholesky, device);
    if (!is_tall) return launch("repair_basis", device, RepairBasis{redo});
    redo.cholesky_last_pivot = cholesky.last_pivot();
    enqueue_gram_schmidt(redo, device);
  }
}

}  // namespace camels::cuda
