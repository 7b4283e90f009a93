// As check.h, for the problems on tokens. Plain loops stand in for torch's matrix products.
#pragma once

#include <numeric>

#include "check.h"
#include "token_problem.h"

namespace check {

struct TokenCase {
  int64_t samples, length, width;
};

inline std::vector<TokenCase> token_cases() {
  return {{2, 0, 3}, {2, 3, 0}, {1, 1, 1}, {3, 5, 7}, {2, 17, 33}, {2, 70, 20}, {1, 130, 4}};
}

// The rows of a buffer, as `samples` equal parts.
template <class T>
camels::Tokens as_tokens(const Buffer<T>& buffer, int64_t samples) {
  camels::Matrix rows = buffer.matrix;
  rows.rows /= samples;
  return {rows, samples, rows.cols == 0 ? 0 : rows.rows * rows.row_stride};
}

// Tokens that have drifted from their references. Every fourth one is masked, and holds NaN.
template <class T>
struct TokenInputs {
  TokenInputs(const TokenCase& c, bool transposed)
      : c(c),
        count(c.samples * c.length),
        z(count, c.width, transposed),
        reference(count, c.width, transposed),
        mask(count) {
    std::mt19937 random(1);
    std::normal_distribution<T> normal;
    for (int64_t i = 0; i < count; ++i) {
      mask[i] = i % 4 != 2;
      for (int64_t k = 0; mask[i] && k < c.width; ++k) {
        reference.at(i, k) = normal(random);
        z.at(i, k) = reference.at(i, k) + normal(random) / 3;
      }
    }
  }

  template <class Problem>
  Problem problem() const {
    Problem problem;
    problem.z = as_tokens(z, c.samples);
    problem.mask = {mask.data(), c.length, 1};
    problem.compute = Buffer<T>::kType;
    return problem;
  }

  // Masked rows become zeros, which count for nothing in either term.
  oracle::Rows rows(Buffer<T>& buffer, T center = 0, T inverse_scale = 1) const {
    oracle::Rows rows = buffer.rows();
    for (int64_t i = 0; i < count; ++i) {
      for (long double& value : rows[i]) value = mask[i] ? (value - center) * inverse_scale : 0;
    }
    return rows;
  }

  oracle::Term manifold() {
    std::vector<int16_t> ids(count);
    for (int64_t i = 0; i < count; ++i) ids[i] = static_cast<int16_t>(i / c.length);
    return oracle::manifold(rows(z), rows(reference), ids);
  }

  // Finishes the manifold term from its summed squares and its directions.
  template <class Run>
  bool matches_manifold(T squares, const Buffer<T>& directions, const Run& run) {
    const T divisor = std::max<T>(count * count, 1), weight = 4 / divisor;
    Buffer<T> grad(count, c.width);
    auto finish = problem<camels::UnitGradientProblem>();
    finish.directions = as_tokens(directions, c.samples);
    finish.weights = {&weight, 0, 0};
    finish.grad = grad.values.data();
    run(finish);
    return matches(squares / divisor, grad, manifold());
  }

  const TokenCase c;
  const int64_t count;
  Buffer<T> z, reference;
  std::vector<uint8_t> mask;
};

template <class T>
T total(const Buffer<T>& buffer) {
  return std::accumulate(buffer.values.begin(), buffer.values.end(), T{0});
}

template <class T, class Run>
bool anchor_passes(TokenInputs<T>& in, const Run& run) {
  const T center = 0.25, inverse_scale = 2, weight = 1 / std::max<T>(in.count, 1);
  const std::vector<T> centers(in.c.width, center), inverse_scales(in.c.width, inverse_scale);
  Buffer<T> distances(in.count, 1), grad(in.count, in.c.width);
  auto forward = in.template problem<camels::AnchorProblem>();
  forward.reference = as_tokens(in.reference, in.c.samples);
  forward.center = centers.data();
  forward.inverse_scale = inverse_scales.data();
  auto backward = forward;
  forward.distances = distances.values.data();
  backward.weights = {&weight, 0, 0};
  backward.grad = grad.values.data();
  run(forward);
  run(backward);
  for (T& value : grad.values) value /= inverse_scale;
  const oracle::Term expected = oracle::anchor(in.rows(in.z, center, inverse_scale),
                                               in.rows(in.reference, center, inverse_scale));
  return matches(total(distances) * weight, grad, expected);
}

template <class T, class Run>
bool gram_passes(TokenInputs<T>& in, const Run& run) {
  const auto [samples, length, width] = in.c;
  const int64_t count = in.count;
  Buffer<T> factors(3 * count, width), product(count, length), change(count, length);
  auto prepare = in.template problem<camels::FactorProblem>();
  prepare.has_reference = true;
  prepare.reference = as_tokens(in.reference, samples);
  prepare.type = Buffer<T>::kType;
  prepare.factors = factors.values.data();
  run(prepare);
  const oracle::Rows rows = factors.rows();
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = 0; j < length; ++j) {
      product.at(i, j) = oracle::dot(rows[count + i], rows[2 * count + i / length * length + j]);
    }
  }

  camels::ChangeProblem between;
  between.first = between.second = as_tokens(product, samples);
  between.compute = between.type = Buffer<T>::kType;
  Buffer<T> squares(between.patches(), 1), directions(count, width);
  between.change = change.values.data();
  between.squares = squares.values.data();
  run(between);
  for (int64_t i = 0; i < count; ++i) {
    oracle::Row sum(width);
    for (int64_t j = 0; j < length; ++j) {
      oracle::add_scaled(sum, change.at(i, j), rows[i / length * length + j]);
    }
    for (int64_t k = 0; k < width; ++k) directions.at(i, k) = sum[k];
  }

  // The same factors in 16 bits, whose rows have every alignment.
  std::vector<camels::BFloat16> narrow(factors.values.size(), camels::BFloat16(NAN));
  prepare.compute = camels::Float::f32;
  prepare.type = camels::Float::bf16;
  prepare.factors = narrow.data();
  run(prepare);
  for (size_t i = 0; i < narrow.size(); ++i) {
    if (!(std::abs(narrow[i] - factors.values[i]) < 1e-2)) return false;
  }
  return in.matches_manifold(total(squares), directions, run);
}

// The problems that only the CPU has.
template <class T, class Run>
bool fused_gram_passes(TokenInputs<T>& in, const Run& run) {
  Buffer<T> sums(in.c.samples, 1), directions(in.count, in.c.width);
  auto fused = in.template problem<camels::GramProblem>();
  fused.reference = as_tokens(in.reference, in.c.samples);
  fused.sums = sums.values.data();
  fused.directions = directions.values.data();
  run(fused);

  Buffer<float> errors(in.c.samples, 1);
  auto trial = in.template problem<camels::TrialProblem>();
  trial.reference = fused.reference;
  trial.errors = errors.values.data();
  run(trial);
  return total(errors) < 0.1 && in.matches_manifold(total(sums), directions, run);
}

// `passes` takes TokenInputs of either type. Returns the number of failures.
template <class Passes>
int run_token_cases(const std::string& name, const Passes& passes) {
  int failed = 0;
  for (const TokenCase& c : token_cases()) {
    TokenInputs<float> narrow(c, c.length % 2 == 0);
    TokenInputs<double> wide(c, c.length % 2 == 1);
    if (passes(narrow) && passes(wide)) continue;
    ++failed;
    std::printf("FAILED %s: tokens of shape (%d, %d, %d)\n", name.c_str(), int(c.samples),
                int(c.length), int(c.width));
  }
  return failed;
}

}  // namespace check
