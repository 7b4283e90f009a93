// What a back end is asked to compute, in terms that need no torch header.
#pragma once

#include <algorithm>
#include <cstdint>

#include "half.h"

namespace camels {

enum class Float { f16, bf16, f32, f64 };

CAMELS_ANYWHERE constexpr int64_t bytes_of(Float type) {
  return type == Float::f64 ? 8 : type == Float::f32 ? 4 : 2;
}

// A read-only matrix. Strides count elements and may be zero.
struct Matrix {
  const void* data = nullptr;
  Float type = Float::f32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;

  Matrix transposed() const { return {data, type, cols, rows, col_stride, row_stride}; }
};

// One id per replay row, or null for a single task. Only equality matters, so the width of the
// integer is all that a kernel needs to know of its type.
struct TaskIds {
  const void* data = nullptr;
  int bytes = 8;
  int64_t stride = 1;
};

// A unit row whose residual is shorter than this adds no direction to a span. The fine threshold
// needs double precision both in the stored values and in the arithmetic.
inline double rank_tolerance(Float stored, Float compute) {
  return stored == Float::f64 && compute == Float::f64 ? 1e-10 : 1e-5;
}

// A tall task's squares are a sum of terms of both signs. Where it is this many times smaller than
// the sum of their sizes, float32 has lost too many digits, and the task is redone in float64.
constexpr double kMaxCancellation = 32;

// Cholesky QR loses orthonormality with the square of the condition number, which can be far larger
// than its pivots suggest. Where a direction's squared length is this far from 1, Gram-Schmidt
// redoes the basis.
constexpr double kMaxBasisError = 2e-5;

// The order of LossProblem::terms.
enum { kManifoldTerm, kOrthogonalityTerm, kAnchorTerm };

// In every problem the outputs are contiguous and of type `compute`, which is f32 or f64. A null
// gradient is not computed. A term that meets a NaN or an infinity is NaN, and so is its gradient.

struct LossProblem {
  Matrix current;
  Matrix replay;
  Matrix reference;
  TaskIds task_ids;
  double lambda_man = 0;
  double lambda_orth = 0;
  double lambda_anchor = 0;
  bool per_pair = false;
  Float compute = Float::f32;
  void* loss = nullptr;
  void* terms = nullptr;  // unweighted
  void* grad_current = nullptr;
  void* grad_replay = nullptr;

  bool has_manifold() const { return lambda_man != 0 && replay.rows > 0 && replay.cols > 0; }
  bool has_anchor() const { return lambda_anchor != 0 && replay.rows > 0 && replay.cols > 0; }
  bool has_orthogonality() const {
    return lambda_orth != 0 && current.rows > 0 && reference.rows > 0 && reference.cols > 0;
  }
};

struct ProjectionProblem {
  Matrix z;
  Matrix directions;  // one per row
  Float compute = Float::f32;
  void* loss = nullptr;
  void* grad = nullptr;

  bool is_empty() const { return z.rows == 0 || z.cols == 0 || directions.rows == 0; }
};

struct BasisProblem {
  Matrix reference;
  Float compute = Float::f32;
  void* directions = nullptr;  // max_rank() orthonormal rows, those past the rank zero

  int64_t max_rank() const { return std::min(reference.rows, reference.cols); }
};

// Backward: each saved gradient times the loss's own, rounded to the type of its input.
struct ScaleProblem {
  struct Part {
    const void* saved = nullptr;
    void* scaled = nullptr;
    Float type = Float::f32;
    int64_t count = 0;
  };

  const void* scale = nullptr;
  Float compute = Float::f32;
  Part parts[2];
};

}  // namespace camels
