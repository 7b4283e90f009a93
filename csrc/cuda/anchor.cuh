// The squared distance of unit rows from their references: within camels_loss, and for tokens. It
// needs no sort and no tiles.
#pragma once

#include "tokens.cuh"

namespace camels::cuda {

// A warp compares two unit rows, and returns their squared distance. If `wants_gradient`, it calls
// `write(col, quad)` with the gradient of `weight` times that distance, for the raw row.
template <class T, class Write>
__device__ T pull_towards(const UnitRow<T>& now, const UnitRow<T>& then, int64_t cols,
                          bool wants_gradient, double weight, const Write& write) {
  T squares = 0, radial = 0;
  for_each_quad(cols, [&](int64_t col) {
    const Quad<T> unit = now(col), change = unit - then(col);
    squares = add_dot(squares, change, change);
    radial = add_dot(radial, change, unit);
  });
  squares = warp_sum(squares);
  if (!wants_gradient) return squares;
  radial = warp_sum(radial);
  const T factor = static_cast<T>(2 * weight * now.inverse_length());
  for_each_quad(cols, [&](int64_t col) {
    const Quad<T> unit = now(col);
    write(col, factor * add_scaled(unit - then(col), -radial, unit));
  });
  return squares;
}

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
    const auto write = [&](int64_t col, Quad<T> pull) {
      T* out = gradient[row] + col;
      store_up_to(z.cols - col, out, alone ? pull : pull + load_up_to(z.cols - col, out));
    };
    return pull_towards(now, then, z.cols, gradient.rows > 0, weight / z.rows, write);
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

template <class T>
struct AnchorTokens {
  static constexpr size_t kSharedBytes = 0;

  AnchorProblem problem;

  CAMELS_ANYWHERE int blocks() const { return blocks_for(problem.z.count(), kWarps); }

  __device__ void run(int block) const {
    T* distances = static_cast<T*>(problem.distances);
    for_each_token(problem.z, block, blocks(), [&](TokenPlace place) {
      const T distance = pull_token(place);
      if (distances != nullptr && lane() == 0) distances[place.index] = distance;
    });
  }

  // Writes a token's gradient if that is wanted, and returns its squared distance.
  __device__ T pull_token(TokenPlace place) const {
    const OutputRows grad{problem.grad, problem.z.rows.type, problem.z.width()};
    const bool wants_gradient = grad.data != nullptr;
    if (!problem.counts(place.sample, place.token)) {
      if (wants_gradient) grad.clear(place.index);
      return 0;
    }
    const Standardising<T> by{static_cast<const T*>(problem.center),
                              static_cast<const T*>(problem.inverse_scale)};
    const Matrix z = problem.z.sample(place.sample),
                 reference = problem.reference.sample(place.sample);
    const UnitRow<T> now(z, place.token, by), then(reference, place.token, by);
    const T weight = wants_gradient ? problem.weights.template at<T>(place.sample, place.token) : 0;
    return pull_towards(now, then, z.cols, wants_gradient, weight, [&](int64_t col, Quad<T> pull) {
      if (by.center != nullptr) pull = pull * load_up_to(z.cols - col, by.inverse_scale + col);
      grad.write(place.index, col, pull);
    });
  }
};

}  // namespace camels::cuda
