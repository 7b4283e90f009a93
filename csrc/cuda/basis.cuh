// Chooses the way to an orthonormal basis of the span of some rows.
#pragma once

#include "cholesky.cuh"
#include "gram_schmidt.cuh"

namespace camels::cuda {

// Fills the min(m, D) rows of `directions`. The job `beside` shares the first launch.
template <class T, class Job>
void enqueue_basis(const Matrix& reference, Panel<T> directions, const Job& beside,
                   const Device& device) {
  const double tolerance = rank_tolerance(reference.type, kFloatOf<T>);
  const double floor = tolerance * tolerance;
  const bool in_one_block = reference.rows <= kTile && reference.cols <= 2 * kTile;
  if constexpr (std::is_same_v<T, double>) {
    const GramSchmidt<T> plan(reference, floor, directions, in_one_block, device);
    if (in_one_block) return launch("prepare", device, GramSchmidtInOneBlock<T>{plan}, beside);
    launch("prepare", device, beside);
    enqueue_gram_schmidt(plan, device);
  } else {
    // The Gram matrix of a tall input would be quadratic in its rows. Its first rows usually span
    // everything already, and then the steps of Gram-Schmidt leave at once.
    Matrix first_rows = reference;
    first_rows.rows = std::min(reference.rows, std::max<int64_t>(2 * reference.cols, kThreads));
    const Cholesky cholesky(first_rows, floor, directions, in_one_block, device);
    if (in_one_block) return launch("prepare", device, CholeskyInOneBlock{cholesky}, beside);
    launch("prepare", device, cholesky.normalise(), beside);
    enqueue_cholesky(cholesky, device);
    if (first_rows.rows == reference.rows) return;
    GramSchmidt<T> all_rows(reference, floor, directions, /*in_one_block=*/false, device);
    all_rows.earlier = cholesky.last_pivot();
    enqueue_gram_schmidt(all_rows, device);
  }
}

}  // namespace camels::cuda
