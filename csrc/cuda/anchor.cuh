// The mean squared distance of unit rows from their references. It needs no sort and no tiles.
#pragma once

#include "rows.cuh"

namespace camels::cuda {

template <class T>
struct AnchorTerm {
  Matrix z;
  Matrix reference;
  double weight = 0;
  RowMajor<T> gradient;
  T* loss = nullptr;
  T* terms = nullptr;
  bool alone = false;  // or else it adds to the other terms' loss and gradient

  // Writes a row's gradient, and returns its squared distance.
  __device__ T pull_row(int64_t row) const {
    const UnitRow<T> now(z, row), then(reference, row);
    T squares = 0, radial = 0;
    for_each_quad(z.cols, [&](int64_t col) {
      const Quad<T> unit = now(col), change = unit - then(col);
      squares = add_dot(squares, change, change);
      radial = add_dot(radial, change, unit);
    });
    squares = warp_sum(squares);
    if (gradient.rows == 0) return squares;
    radial = warp_sum(radial);
    const T factor = static_cast<T>(2 * weight / z.rows * now.inverse_length());
    for_each_quad(z.cols, [&](int64_t col) {
      const Quad<T> unit = now(col), pull = factor * add_scaled(unit - then(col), -radial, unit);
      T* out = gradient[row] + col;
      store_up_to(z.cols - col, out, alone ? pull : pull + load_up_to(z.cols - col, out));
    });
    return squares;
  }

  // All of `blocks` blocks call this with the sum over the rows.
  __device__ void finish(double squares, int block, int blocks) const {
    if (std::isnan(squares)) {
      for_each_by_thread(gradient.rows * gradient.width, block, blocks,
                         [&](int64_t i) { gradient.data[i] = NAN; });
    }
    if (block != 0 || threadIdx.x != 0) return;
    const double value = squares / z.rows;
    *loss = static_cast<T>((alone ? 0 : *loss) + weight * value);
    if (alone) terms[kManifoldTerm] = terms[kOrthogonalityTerm] = 0;
    terms[kAnchorTerm] = static_cast<T>(value);
  }
};

// A single block finishes the term itself.
template <class T>
struct PullRows {
  static constexpr size_t kSharedBytes = kBlockSumBytes;

  AnchorTerm<T> term;
  double* sums = nullptr;  // one for each block

  CAMELS_ANYWHERE int blocks() const {
    const bool is_small = term.z.rows <= 64 && term.z.rows * term.z.cols <= 32 * 1024;
    return is_small ? 1 : blocks_for(term.z.rows, kWarps);
  }

  __device__ void run(int block) const {
    double sum = 0;
    for_each_by_warp(term.z.rows, block, blocks(), [&](int64_t row) { sum += term.pull_row(row); });
    sum = block_sum(lane() == 0 ? sum : 0);
    if (blocks() == 1) return term.finish(sum, 0, 1);
    if (threadIdx.x == 0) sums[block] = sum;
  }
};

template <class T>
struct FinishAnchor {
  static constexpr size_t kSharedBytes = 0;

  PullRows<T> rows;

  CAMELS_ANYWHERE int blocks() const { return int(least(rows.blocks(), kFullCard)); }

  __device__ void run(int block) const {
    const double squares = warp_sum_of(rows.blocks(), [&](int64_t i) { return rows.sums[i]; });
    rows.term.finish(squares, block, blocks());
  }
};

template <class T>
void enqueue_anchor(const LossProblem& problem, bool alone, const Device& device) {
  PullRows<T> rows;
  rows.term.z = problem.replay;
  rows.term.reference = problem.reference;
  rows.term.weight = problem.lambda_anchor;
  rows.term.gradient = gradient_matrix<T>(problem.grad_replay, problem.replay);
  rows.term.loss = static_cast<T*>(problem.loss);
  rows.term.terms = static_cast<T*>(problem.terms);
  rows.term.alone = alone;
  if (rows.blocks() > 1) rows.sums = device.scratch<double>(rows.blocks());
  const Fill<T> idle{gradient_matrix<T>(alone ? problem.grad_current : nullptr, problem.current)};
  launch("anchor", device, rows, idle);
  if (rows.blocks() > 1) launch("finish_anchor", device, FinishAnchor<T>{rows});
}

}  // namespace camels::cuda
