// Holds a back end to the oracle with no torch in the process, so that sanitizers can watch it.
// Every buffer is a heap block of exactly its size, and outputs start as NaN.
#pragma once

#include <cstdio>
#include <limits>
#include <random>
#include <string>
#include <type_traits>

#include "half.h"
#include "oracle.h"
#include "problem.h"

namespace check {

enum class Kind { drifted, reflected, degenerate, not_finite };

struct Case {
  int64_t current, replay, cols, tasks;
  Kind kind = Kind::drifted;
};

inline std::vector<Case> cases() {
  std::vector<Case> all = {{0, 0, 4, 1},    {3, 0, 4, 1},     {0, 3, 4, 1},     {2, 2, 0, 1},
                           {1, 1, 1, 1},    {128, 32, 64, 5}, {97, 49, 65, 1},  {5, 129, 64, 1},
                           {2, 2100, 3, 1}, {2, 275, 136, 1}, {110, 70, 290, 4}};
  for (int64_t size = 2; size < 20; ++size) all.push_back({size, 21 - size, 3 * size - 1, 2});
  for (const Kind kind : {Kind::reflected, Kind::degenerate, Kind::not_finite}) {
    all.push_back({7, 9, 16, 2, kind});
    all.push_back({7, 150, 17, 1, kind});
    all.push_back({7, 530, 5, 2, kind});  // tall for the CUDA kernels too
  }
  return all;
}

template <class T>
struct Buffer {
  static constexpr auto kType = std::is_same_v<T, float> ? camels::Float::f32 : camels::Float::f64;

  Buffer(int64_t rows, int64_t cols, bool transposed = false)
      : values(rows * cols, std::numeric_limits<T>::quiet_NaN()),
        matrix{values.data(), kType, rows, cols, transposed ? 1 : cols, transposed ? rows : 1} {}

  T& at(int64_t i, int64_t k) { return values[i * matrix.row_stride + k * matrix.col_stride]; }

  oracle::Rows rows() {
    oracle::Rows result(matrix.rows, oracle::Row(matrix.cols));
    for (int64_t i = 0; i < matrix.rows; ++i) {
      for (int64_t k = 0; k < matrix.cols; ++k) result[i][k] = at(i, k);
    }
    return result;
  }

  std::vector<T> values;
  camels::Matrix matrix;
};

template <class T>
bool matches(T value, Buffer<T>& gradient, const oracle::Term& expected) {
  const long double tolerance = std::is_same_v<T, float> ? 1e-4 : 1e-10;
  bool good = std::abs(value - expected.value) <= tolerance * (expected.value + 1e-3);
  const oracle::Rows actual = gradient.rows();
  for (size_t i = 0; i < actual.size(); ++i) {
    oracle::Row error = actual[i];
    oracle::add_scaled(error, -1, expected.gradient[i]);
    const long double length = std::sqrt(oracle::dot(expected.gradient[i], expected.gradient[i]));
    good &= std::sqrt(oracle::dot(error, error)) <= tolerance * (length + 1e-2 / actual.size());
  }
  return good;
}

// Small, so that this term cannot hide an error in the manifold term's gradient.
constexpr double kAnchorWeight = 0.01;

// `run` takes each kind of problem.
template <class T, class Run>
bool passes(const Case& c, bool transposed, const Run& run) {
  std::mt19937 random(1);
  std::normal_distribution<T> normal;
  Buffer<T> current(c.current, c.cols, transposed), replay(c.replay, c.cols, transposed),
      reference(c.replay, c.cols, transposed);
  for (T& value : current.values) value = normal(random);
  for (size_t i = 0; i < replay.values.size(); ++i) {
    const T value = reference.values[i] = normal(random);
    replay.values[i] = value + normal(random) / (c.kind == Kind::reflected ? 100 : 3);
  }
  std::vector<int16_t> ids(c.replay);
  for (int64_t i = 0; i < c.replay; ++i) {
    ids[i] = static_cast<int16_t>(-1000 * static_cast<int>(random() % c.tasks));
    if (c.kind == Kind::reflected) std::swap(replay.at(i, 0), replay.at(i, 1));
    if (c.kind == Kind::degenerate) reference.at(i, 0) = 0;
  }
  for (int64_t k = 0; c.kind == Kind::degenerate && k < c.cols; ++k) {
    current.at(0, k) = replay.at(0, k) = reference.at(1, k) = 0;
    reference.at(2, k) = reference.at(3, k);
  }
  if (c.kind == Kind::not_finite) reference.at(4, 1) = std::numeric_limits<T>::infinity();

  Buffer<T> grad_current(c.current, c.cols), grad_replay(c.replay, c.cols), loss(1, 1), terms(1, 3);
  constexpr auto type = Buffer<T>::kType;
  run(camels::LossProblem{current.matrix,
                          replay.matrix,
                          reference.matrix,
                          {ids.data(), 2, 1},
                          1,
                          1,
                          kAnchorWeight,
                          false,
                          type,
                          loss.values.data(),
                          terms.values.data(),
                          grad_current.values.data(),
                          grad_replay.values.data()});
  Buffer<T> directions(std::min(c.replay, c.cols), c.cols), grad(c.current, c.cols),
      projected(1, 1);
  run(camels::BasisProblem{reference.matrix, type, directions.values.data()});
  run(camels::ProjectionProblem{current.matrix, directions.matrix, type, projected.values.data(),
                                grad.values.data()});

  const T factor = -2;
  Buffer<T> scaled(c.current, c.cols);
  std::vector<camels::Half> halves(replay.values.size(), camels::Half(0));
  run(camels::ScaleProblem{
      &factor,
      type,
      {{current.values.data(), scaled.values.data(), type, c.current * c.cols},
       {replay.values.data(), halves.data(), camels::Float::f16, c.replay * c.cols}}});
  for (size_t i = 0; i < scaled.values.size(); ++i) {
    if (scaled.values[i] != factor * current.values[i]) return false;
  }
  for (size_t i = 0; i < halves.size(); ++i) {
    if (!(std::abs(halves[i] - factor * replay.values[i]) < 5e-3)) return false;
  }

  if (c.kind == Kind::not_finite)
    return std::isnan(loss.at(0, 0)) && std::isnan(projected.at(0, 0));
  const oracle::Term projection =
      oracle::projection(current.rows(), oracle::basis(reference.rows()));
  oracle::Term manifold = oracle::manifold(replay.rows(), reference.rows(), ids);
  oracle::Term anchor = oracle::anchor(replay.rows(), reference.rows());
  for (int64_t i = 0; i < c.replay; ++i) {
    oracle::add_scaled(manifold.gradient[i], kAnchorWeight, anchor.gradient[i]);
  }
  anchor.gradient = manifold.gradient;
  return matches(terms.at(0, 0), grad_replay, manifold) &&
         matches(terms.at(0, 2), grad_replay, anchor) &&
         matches(terms.at(0, 1), grad_current, projection) &&
         matches(projected.at(0, 0), grad, projection) &&
         std::abs(loss.at(0, 0) - terms.at(0, 0) - terms.at(0, 1) -
                  kAnchorWeight * terms.at(0, 2)) < 1e-6;
}

// Returns the number of failures.
template <class Run>
int run_all(const std::string& name, const Run& run, bool stop_at_failure = false) {
  int passed = 0, failed = 0;
  for (const Case& c : cases()) {
    const bool transposed = (passed + failed) % 3 == 2;
    if (passes<float>(c, transposed, run) && passes<double>(c, !transposed, run)) {
      ++passed;
      continue;
    }
    ++failed;
    std::printf("FAILED %s: %d current rows, %d replay rows, D = %d, kind %d\n", name.c_str(),
                int(c.current), int(c.replay), int(c.cols), int(c.kind));
    if (stop_at_failure) break;
  }
  std::printf("%s: %d passed, %d failed\n", name.c_str(), passed, failed);
  return failed;
}

}  // namespace check
