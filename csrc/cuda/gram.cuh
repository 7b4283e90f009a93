// The passes before, between and after torch's matrix products. camels_ext/_native/tiles.py has the
// method, and calls them.
#pragma once

#include "tokens.cuh"

namespace camels::cuda {

template <class T>
struct UnitFactors {
  static constexpr size_t kSharedBytes = 0;

  FactorProblem problem;

  CAMELS_ANYWHERE int blocks() const { return blocks_for(problem.z.count(), kWarps); }

  __device__ void run(int block) const {
    const OutputRows out{problem.factors, problem.type, problem.z.width()};
    const int64_t count = problem.z.count();
    const T gain = static_cast<T>(problem.gain);
    for_each_token(problem.z, block, blocks(), [&](TokenPlace place) {
      if (!problem.counts(place.sample, place.token)) {
        const int factors = problem.has_reference ? 3 : 1;
        for (int k = 0; k < factors; ++k) out.clear(k * count + place.index);
        return;
      }
      const Matrix z = problem.z.sample(place.sample);
      const UnitRow<T> now(z, place.token);
      if (!problem.has_reference) {
        for_each_quad(out.cols, [&](int64_t col) { out.write(place.index, col, gain * now(col)); });
        return;
      }
      const Matrix reference = problem.reference.sample(place.sample);
      const UnitRow<T> then(reference, place.token);
      for_each_quad(out.cols, [&](int64_t col) {
        const Quad<T> own = now(col), stored = then(col);
        out.write(place.index, col, gain * own);
        out.write(count + place.index, col, gain / 2 * (own + stored));
        out.write(2 * count + place.index, col, gain * (own - stored));
      });
    });
  }
};

// A block takes a patch at a time. `second` is transposed through shared memory, so that both
// products are read along their rows.
template <class T>
struct GramChange {
  static constexpr int kPatch = ChangeProblem::kPatch;
  static constexpr int kStride = kPatch + 1;  // spreads a column over the banks
  static constexpr size_t kSharedBytes = kBlockSumBytes + kPatch * kStride * sizeof(T);

  ChangeProblem problem;

  CAMELS_ANYWHERE int blocks() const { return blocks_for(problem.patches(), 1); }

  // Shares out the quads of a patch that lie within the matrix. `body` gets their places in it.
  template <class Body>
  __device__ static void for_each_in_patch(int64_t rows, int64_t cols, const Body& body) {
    constexpr int kAcross = kPatch / kQuad;
    CAMELS_NOT_UNROLLED
    for (int quad = threadIdx.x; quad < kPatch * kAcross; quad += kThreads) {
      const int row = quad / kAcross, col = quad % kAcross * kQuad;
      if (row < rows && col < cols) body(row, col);
    }
  }

  __device__ void run(int block) const {
    T* mirrored = reinterpret_cast<T*>(static_cast<char*>(shared_memory()) + kBlockSumBytes);
    const int64_t down = problem.patches_down(), across = problem.patches_across();
    const T first_weight = problem.first_weight, second_weight = problem.second_weight;
    const OutputRows out{problem.change, problem.type, problem.first.width()};
    CAMELS_NOT_UNROLLED
    for (int64_t patch = block; patch < problem.patches(); patch += blocks()) {
      const int64_t sample = patch / (down * across);
      const int64_t top = patch / across % down * kPatch, left = patch % across * kPatch;
      const Matrix first = problem.first.sample(sample), second = problem.second.sample(sample);
      const int64_t rows = first.rows - top, cols = first.cols - left;
      for_each_in_patch(cols, rows, [&](int j, int i) {
        const Quad<T> quad = read_quad<T>(second, left + j, top + i);
        CAMELS_UNROLLED
        for (int k = 0; k < kQuad; ++k) mirrored[(i + k) * kStride + j] = quad[k];
      });
      __syncthreads();
      T squares = 0;
      for_each_in_patch(rows, cols, [&](int i, int j) {
        const Quad<T> own = read_quad<T>(first, top + i, left + j);
        const Quad<T> change = make_quad([&](int k) {
          if (j + k >= cols) return T{0};
          const T value = first_weight * own[k] + second_weight * mirrored[i * kStride + j + k];
          return problem.zero_diagonal && top + i == left + j + k ? 0 * value : value;
        });
        squares = add_dot(squares, change, change);
        out.write(sample * first.rows + top + i, left + j, change);
      });
      // Its barriers also keep the next patch from overwriting this one too early.
      const double total = block_sum(squares);
      if (threadIdx.x == 0) static_cast<T*>(problem.squares)[patch] = static_cast<T>(total);
    }
  }
};

template <class T>
struct UnitGradient {
  static constexpr size_t kSharedBytes = 0;

  UnitGradientProblem problem;

  CAMELS_ANYWHERE int blocks() const { return blocks_for(problem.z.count(), kWarps); }

  __device__ void run(int block) const {
    const OutputRows grad{problem.grad, problem.z.rows.type, problem.z.width()};
    for_each_token(problem.z, block, blocks(), [&](TokenPlace place) {
      if (!problem.counts(place.sample, place.token)) return grad.clear(place.index);
      const Matrix z = problem.z.sample(place.sample);
      const Matrix directions = problem.directions.sample(place.sample);
      const UnitRow<T> unit(z, place.token);
      const auto direction = [&](int64_t col) {
        return read_quad<T>(directions, place.token, col);
      };
      T radial = 0;
      for_each_quad(z.cols,
                    [&](int64_t col) { radial = add_dot(radial, direction(col), unit(col)); });
      radial = warp_sum(radial);
      const T weight = problem.weights.template at<T>(place.sample, place.token);
      const T factor = static_cast<T>(weight * unit.inverse_length());
      for_each_quad(z.cols, [&](int64_t col) {
        grad.write(place.index, col, factor * add_scaled(direction(col), -radial, unit(col)));
      });
    });
  }
};

}  // namespace camels::cuda
