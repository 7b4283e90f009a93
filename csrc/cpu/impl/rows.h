// Reading an input row as a unit vector, and taking a gradient back through that step.
#pragma once

#include "simd.h"

namespace camels::cpu::CAMELS_ISA {

template <class T>
constexpr Float kFloatType = std::is_same_v<T, float> ? Float::f32 : Float::f64;

template <class Stored, class T>
CAMELS_INLINE void convert_row(const Matrix& matrix, int64_t row, T* __restrict out) {
  const Stored* from = static_cast<const Stored*>(matrix.data) + row * matrix.row_stride;
  const int64_t cols = matrix.cols, stride = matrix.col_stride;
  if (stride == 1) {
    for (int64_t i = 0; i < cols; ++i) out[i] = static_cast<T>(from[i]);
  } else {
    for (int64_t i = 0; i < cols; ++i) out[i] = static_cast<T>(from[i * stride]);
  }
}

CAMELS_INLINE void prefetch_row(const Matrix& matrix, int64_t row) {
  if (matrix.col_stride != 1) return;
  const int64_t size = bytes_of(matrix.type);
  const char* start = static_cast<const char*>(matrix.data) + row * matrix.row_stride * size;
  const int64_t bytes = std::min<int64_t>(matrix.cols * size, 512);
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) __builtin_prefetch(start + offset);
}

// Copies a row as it is, and zeroes its padding.
template <class T>
void load_row(const Matrix& matrix, int64_t row, T* out) {
  std::fill(out + matrix.cols, out + padded<T>(matrix.cols), T{0});
  switch (matrix.type) {
    case Float::f16:
      return convert_row<Half>(matrix, row, out);
    case Float::bf16:
      return convert_row<BFloat16>(matrix, row, out);
    case Float::f32:
      return convert_row<float>(matrix, row, out);
    case Float::f64:
      return convert_row<double>(matrix, row, out);
  }
}

// Whether a row with this sum of squares can be worked in T.
template <class T>
CAMELS_INLINE bool is_in_range(T squares) {
  constexpr T safe = std::is_same_v<T, float> ? 1e24 : 1e240;
  return squares > 1 / safe && squares < safe;
}

// load_unit_row for a row that is zero, not finite, or whose squares leave the range of T.
template <class T>
__attribute__((noinline)) double load_extreme_row(const Matrix& matrix, int64_t row, T* out) {
  Panel<double> scratch(1, matrix.cols);
  double* values = scratch[0];
  load_row(matrix, row, values);
  double largest = 0;
  for (int64_t i = 0; i < matrix.cols; ++i) {
    if (!std::isfinite(values[i])) {
      std::fill_n(out, matrix.cols, T(kNaN));
      return kNaN;
    }
    largest = std::max(largest, std::abs(values[i]));
  }
  if (largest == 0) {
    std::fill_n(out, padded<T>(matrix.cols), T{0});
    return 0;
  }
  for (int64_t i = 0; i < matrix.cols; ++i) values[i] /= largest;
  const double inverse = 1 / std::sqrt(dot(values, values, scratch.width));
  for (int64_t i = 0; i < matrix.cols; ++i) out[i] = static_cast<T>(values[i] * inverse);
  return inverse / largest;
}

// A padded row whose unit vector is `factor * values`.
template <class T>
struct MeasuredRow {
  const T* values;
  T factor;
  double inverse_length;  // 0 for a row of zeros, and NaN for a row that is not finite
};

// Leaves the row where it is if it can be used there, and otherwise puts it in `scratch`.
template <class T>
CAMELS_INLINE MeasuredRow<T> measure_row(const Matrix& matrix, int64_t row, T* scratch) {
  const int64_t width = padded<T>(matrix.cols);
  const T* values = scratch;
  if (matrix.type == kFloatType<T> && matrix.col_stride == 1 && matrix.cols == width) {
    values = static_cast<const T*>(matrix.data) + row * matrix.row_stride;
  } else {
    load_row(matrix, row, scratch);
  }
  const T squares = dot(values, values, width);
  if (!is_in_range(squares)) return {scratch, 1, load_extreme_row(matrix, row, scratch)};
  const T inverse = 1 / std::sqrt(squares);
  return {values, inverse, inverse};
}

// Writes the row over its length, and returns its inverse length.
template <class T>
CAMELS_INLINE double load_unit_row(const Matrix& matrix, int64_t row, T* out) {
  const MeasuredRow<T> measured = measure_row(matrix, row, out);
  scale(out, measured.factor, measured.values, padded<T>(matrix.cols));
  return measured.inverse_length;
}

// The gradient of a raw row from `direction`, that of its unit row: `radial`, the part along the
// row, drops out. `factor` holds the loss's weight and the row's inverse length.
template <class T, class Out>
CAMELS_INLINE void store_row_gradient(const T* direction, const T* unit, T radial, double factor,
                                      int64_t cols, Out* __restrict out) {
  const T weight = static_cast<T>(factor);
  for (int64_t i = 0; i < cols; ++i) {
    out[i] = static_cast<Out>(weight * (direction[i] - radial * unit[i]));
  }
}

template <class T>
void fill_gradient(T* grad, const Matrix& like, double value) {
  if (grad != nullptr) std::fill_n(grad, like.rows * like.cols, static_cast<T>(value));
}

// The mean of one value for each row, or NaN, which then fills the gradient too.
template <class T>
double mean_over_rows(const std::vector<T>& values, const Matrix& z, T* grad) {
  const double total = std::accumulate(values.begin(), values.end(), 0.0);
  if (std::isfinite(total)) return total / z.rows;
  fill_gradient(grad, z, kNaN);
  return kNaN;
}

}  // namespace camels::cpu::CAMELS_ISA
