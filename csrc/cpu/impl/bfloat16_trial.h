// How far bfloat16 products would move each sample's gradient. It is worked on a few tokens, once
// exactly, and once with a rounding wherever camels_ext/_native/tiles.py would have one.
#pragma once

#include "products.h"

namespace camels::cpu::CAMELS_ISA {

class BFloat16Trial {
 public:
  static constexpr int64_t kTokens = 6;

  // Takes up to kTokens.
  BFloat16Trial(const Matrix& z, const Matrix& reference, const std::vector<int64_t>& tokens)
      : count_(tokens.size()),
        has_difference_(z.cols == reference.cols),
        unit_(kTokens, z.cols),
        first_(kTokens, z.cols),
        second_(kTokens, reference.cols) {
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t token = tokens[i];
      float *unit = unit_[i], *first = first_[i], *second = second_[i];
      load_unit_row(z, token, unit);
      load_unit_row(reference, token, second);
      std::copy_n(unit, unit_.width, first);
      if (!has_difference_) continue;
      for (int64_t k = 0; k < unit_.width; ++k) {
        first[k] = (unit[k] + second[k]) / 2;
        second[k] = unit[k] - second[k];
      }
    }
  }

  // Relative to the gradient.
  float error() {
    if (count_ < 2) return 0;  // there is no pair
    Panel<float> exact(kTokens, unit_.width), rounded(kTokens, unit_.width);
    find_directions(unit_, exact, /*rounds=*/false);
    Panel<float> rounded_unit(kTokens, unit_.width);
    for (int64_t i = 0; i < count_; ++i) std::copy_n(unit_[i], unit_.width, rounded_unit[i]);
    for (Panel<float>* factor : {&rounded_unit, &first_, &second_}) round(*factor);
    find_directions(rounded_unit, rounded, /*rounds=*/true);
    double errors = 0, size = 0;
    for (int64_t i = 0; i < count_; ++i) {
      add_scaled(rounded[i], -1.f, exact[i], unit_.width);
      errors += squares_across(rounded[i], unit_[i]);
      size += squares_across(exact[i], unit_[i]);
    }
    return errors == 0 ? 0 : static_cast<float>(std::sqrt(errors / size));
  }

 private:
  void round(Panel<float>& panel) const {
    for (int64_t i = 0; i < count_; ++i) {
      float* row = panel[i];
      for (int64_t k = 0; k < panel.width; ++k) row[k] = BFloat16(row[k]);
    }
  }

  // The squares of the part of `direction` that is not along `unit`, which it is left as.
  float squares_across(float* direction, const float* unit) const {
    add_scaled(direction, -dot(direction, unit, unit_.width), unit, unit_.width);
    return dot(direction, direction, unit_.width);
  }

  // The factors are M and E, or else Z and R.
  void find_directions(const Panel<float>& unit, Panel<float>& directions, bool rounds) const {
    Panel<float> own(kTokens, kTokens), other(kTokens, kTokens), change(kTokens, kTokens);
    dot_rows(first_, has_difference_ ? second_ : first_, own, 0, count_, count_);
    if (!has_difference_) dot_rows(second_, second_, other, 0, count_, count_);
    const auto stored = [&](float value) { return rounds ? float(BFloat16(value)) : value; };
    for (int64_t i = 0; i < count_; ++i) {
      for (int64_t j = 0; j < count_; ++j) {
        const float mirrored = has_difference_ ? own[j][i] : -other[j][i];
        change[i][j] = stored(stored(own[i][j]) + stored(mirrored));
      }
    }
    multiply(change, unit, directions, count_, count_, ThreadPool{});
    if (rounds) round(directions);
  }

  const int64_t count_;
  const bool has_difference_;
  Panel<float> unit_, first_, second_;
};

// A token that has moved far hides the error in all that are tried with it, though it is rare among
// the sample's pairs. So there are several trials, of which the worst counts.
inline void bfloat16_errors(const TrialProblem& problem, const ThreadPool& pool) {
  constexpr size_t kTrials = 3, kTried = kTrials * BFloat16Trial::kTokens;
  const int64_t samples = problem.z.samples, width = problem.z.width() + problem.reference.width();
  const double flops = 8 * kElementFlops * kTried * samples * width;
  for_ranges(pool, samples, 1, flops, [&](int64_t sample, int64_t) {
    std::vector<int64_t> tokens;
    for (int64_t token = 0; token < problem.z.length(); ++token) {
      if (problem.counts(sample, token)) tokens.push_back(token);
    }
    const size_t tried = std::min(kTried, tokens.size());
    const size_t trials = std::max<size_t>(1, ceil_div(tried, BFloat16Trial::kTokens));
    float worst = 0;
    for (size_t trial = 0; trial < trials; ++trial) {
      std::vector<int64_t> own;  // evenly spaced
      for (size_t i = trial; i < tried; i += trials)
        own.push_back(tokens[i * tokens.size() / tried]);
      const Matrix z = problem.z.sample(sample), reference = problem.reference.sample(sample);
      worst = std::max(worst, BFloat16Trial(z, reference, own).error());
    }
    problem.errors[sample] = worst;
  });
}

}  // namespace camels::cpu::CAMELS_ISA
