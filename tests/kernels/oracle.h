// The losses from their definitions, in plain loops and long double.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace oracle {

using Row = std::vector<long double>;
using Rows = std::vector<Row>;

inline long double dot(const Row& a, const Row& b) {
  long double sum = 0;
  for (size_t k = 0; k < a.size(); ++k) sum += a[k] * b[k];
  return sum;
}

inline void add_scaled(Row& to, long double factor, const Row& from) {
  for (size_t k = 0; k < to.size(); ++k) to[k] += factor * from[k];
}

inline Rows unit(Rows rows) {
  for (Row& row : rows) {
    const long double length = std::sqrt(dot(row, row));
    for (long double& value : row) value = length > 0 ? value / length : 0;
  }
  return rows;
}

struct Term {
  long double value = 0;
  Rows gradient;
};

// Takes the gradient for the unit rows back to the raw ones.
inline Term through_normalisation(Term term, const Rows& z) {
  const Rows units = unit(z);
  for (size_t i = 0; i < z.size(); ++i) {
    add_scaled(term.gradient[i], -dot(term.gradient[i], units[i]), units[i]);
    const long double length = std::sqrt(dot(z[i], z[i]));
    for (long double& value : term.gradient[i]) value = length > 0 ? value / length : 0;
  }
  return term;
}

inline Term manifold(const Rows& z, const Rows& reference, const std::vector<int16_t>& ids) {
  const Rows now = unit(z), then = unit(reference);
  const long double divisor = static_cast<long double>(z.size()) * z.size();
  Term term;
  for (size_t i = 0; i < z.size(); ++i) {
    term.gradient.emplace_back(z[i].size());
    for (size_t j = 0; j < z.size(); ++j) {
      if (ids[i] != ids[j]) continue;
      const long double change = dot(now[i], now[j]) - dot(then[i], then[j]);
      term.value += change * change / divisor;
      add_scaled(term.gradient[i], 4 * change / divisor, now[j]);
    }
  }
  return through_normalisation(term, z);
}

inline Term anchor(const Rows& z, const Rows& reference) {
  const Rows then = unit(reference);
  Term term{0, unit(z)};
  for (size_t i = 0; i < z.size(); ++i) {
    Row& change = term.gradient[i];
    add_scaled(change, -1, then[i]);
    term.value += dot(change, change) / z.size();
    for (long double& value : change) value *= 2.0L / z.size();
  }
  return through_normalisation(term, z);
}

// For rows that are either well apart or exactly dependent.
inline Rows basis(const Rows& reference) {
  Rows directions;
  for (Row row : unit(reference)) {
    for (const Row& direction : directions) add_scaled(row, -dot(row, direction), direction);
    if (dot(row, row) > 1e-14) directions.push_back(unit({row})[0]);
  }
  return directions;
}

inline Term projection(const Rows& z, const Rows& directions) {
  Term term;
  for (const Row& row : unit(z)) {
    term.gradient.emplace_back(row.size());
    for (const Row& direction : directions) {
      const long double coordinate = dot(row, direction);
      term.value += coordinate * coordinate / z.size();
      add_scaled(term.gradient.back(), 2 * coordinate / z.size(), direction);
    }
  }
  return through_normalisation(term, z);
}

}  // namespace oracle
