// The problems on tokens: the anchor term, and the passes around torch's matrix products.
//
// Outputs are contiguous. A masked token is never read, and all that is written for it is zero.
#pragma once

#include "problem.h"

namespace camels {

// A read-only tensor of shape (samples, tokens, width), with any strides.
struct Tokens {
  Matrix rows;  // the first sample
  int64_t samples = 0;
  int64_t sample_stride = 0;

  CAMELS_ANYWHERE int64_t length() const { return rows.rows; }
  CAMELS_ANYWHERE int64_t count() const { return samples * length(); }
  CAMELS_ANYWHERE int64_t width() const { return rows.cols; }

  CAMELS_ANYWHERE Matrix sample(int64_t index) const {
    Matrix matrix = rows;
    matrix.data = static_cast<const char*>(rows.data) + index * sample_stride * bytes_of(rows.type);
    return matrix;
  }
};

// One value for each token, with any strides.
struct TokenValues {
  const void* data = nullptr;
  int64_t sample_stride = 0;
  int64_t token_stride = 0;

  template <class T>
  CAMELS_ANYWHERE T at(int64_t sample, int64_t token) const {
    return static_cast<const T*>(data)[sample * sample_stride + token * token_stride];
  }
};

struct TokenProblem {
  Tokens z;
  TokenValues mask;  // bytes, or null if every token counts
  Float compute = Float::f32;

  CAMELS_ANYWHERE bool counts(int64_t sample, int64_t token) const {
    return mask.data == nullptr || mask.at<uint8_t>(sample, token) != 0;
  }
};

// The squared distance between the unit vectors of (z - center) * inverse_scale and of the same for
// the reference. Forward asks for the distances, and backward for the gradient.
struct AnchorProblem : TokenProblem {
  Tokens reference;
  const void* center = nullptr;  // both or neither: contiguous, and of type `compute`
  const void* inverse_scale = nullptr;
  void* distances = nullptr;  // of type `compute`
  TokenValues weights;        // the loss's derivative by each distance, of type `compute`
  void* grad = nullptr;       // of z's type
};

// For the CPU alone, all of the manifold term's forward pass: each sample's |ZZ' - RR'|^2, and
// gain * (ZZ' - RR') Z, less each row's part along Z's.
struct GramProblem : TokenProblem {
  Tokens reference;
  bool per_pair = false;  // leaves the diagonal out
  double gain = 1;
  void* sums = nullptr;  // both of type `compute`
  void* directions = nullptr;
};

// For the CPU alone: the share by which bfloat16 products would move each sample's gradient. The
// reference may have another width.
struct TrialProblem : TokenProblem {
  Tokens reference;
  float* errors = nullptr;
};

// The factors of the matrix products, each of z's shape and times `gain`. With the unit rows Z and
// R, these are Z alone, or Z, (Z + R) / 2 and Z - R.
struct FactorProblem : TokenProblem {
  bool has_reference = false;
  Tokens reference;
  double gain = 1;
  Float type = Float::f32;
  void* factors = nullptr;
};

// Takes `weights * directions`, a gradient for the unit rows, back to z.
struct UnitGradientProblem : TokenProblem {
  Tokens directions;
  TokenValues weights;   // of type `compute`
  void* grad = nullptr;  // of z's type
};

// change = first_weight * first + second_weight * second', for each sample. Its squares are summed
// before it is rounded to `type`, into one part for each patch of kPatch x kPatch entries.
// Only the total of a sample's parts has a meaning.
struct ChangeProblem {
  static constexpr int kPatch = 64;

  Tokens first;
  Tokens second;
  double first_weight = 1;
  double second_weight = 1;
  bool zero_diagonal = false;  // multiplies it by 0, so that a NaN stays
  Float compute = Float::f32;
  Float type = Float::f32;
  void* change = nullptr;
  void* squares = nullptr;  // of type `compute`, one for each patch

  CAMELS_ANYWHERE int64_t patches_down() const { return (first.length() + kPatch - 1) / kPatch; }
  CAMELS_ANYWHERE int64_t patches_across() const { return (first.width() + kPatch - 1) / kPatch; }
  CAMELS_ANYWHERE int64_t patches() const {
    return first.samples * patches_down() * patches_across();
  }
};

}  // namespace camels
