// Reading an input row as a unit vector, and taking a gradient back through that step. A warp
// works on one row.
#pragma once

#include <type_traits>

#include "quad.cuh"

namespace camels::cuda {

template <class T>
constexpr Float kFloatOf = std::is_same_v<T, float> ? Float::f32 : Float::f64;

template <class T>
__device__ T read_element(const void* data, Float type, int64_t offset) {
  switch (type) {
    case Float::f16:
      return float(static_cast<const Half*>(data)[offset]);
    case Float::bf16:
      return float(static_cast<const BFloat16*>(data)[offset]);
    case Float::f32:
      return static_cast<const float*>(data)[offset];
    default:
      return static_cast<T>(static_cast<const double*>(data)[offset]);
  }
}

// Any type and stride, with the values times 2^shift. One copy of this serves every caller.
template <class T>
CAMELS_OUT_OF_LINE __device__ Quad<T> gather_quad(const void* data, Float type, int64_t offset,
                                                  int64_t stride, int64_t count, int shift) {
  return make_quad([&](int i) {
    if (i >= count) return T{0};
    if (shift == 0) return read_element<T>(data, type, offset + i * stride);
    return static_cast<T>(ldexp(read_element<double>(data, type, offset + i * stride), shift));
  });
}

// Four 16-bit values, which move in 8-byte loads and stores.
struct alignas(8) NarrowQuad {
  uint16_t bits[kQuad];

  __device__ static bool is_whole(const void* start, int64_t count) {
    return count >= kQuad && reinterpret_cast<uintptr_t>(start) % sizeof(NarrowQuad) == 0;
  }

  template <class Narrow, class T>
  __device__ Quad<T> widened() const {
    return make_quad([&](int i) { return static_cast<T>(Narrow::widen(bits[i])); });
  }
};

// Zeros stand past the row's end.
template <class T>
__device__ Quad<T> read_quad(const Matrix& matrix, int64_t row, int64_t col, int shift = 0) {
  const int64_t offset = row * matrix.row_stride + col * matrix.col_stride;
  if (matrix.type == kFloatOf<T> && matrix.col_stride == 1 && shift == 0) {
    const T* start = static_cast<const T*>(matrix.data) + offset;
    if (is_whole_quad(start, matrix.cols - col)) return load(start);
  }
  if (bytes_of(matrix.type) == 2 && matrix.col_stride == 1 && shift == 0) {
    const uint16_t* start = static_cast<const uint16_t*>(matrix.data) + offset;
    if (NarrowQuad::is_whole(start, matrix.cols - col)) {
      const NarrowQuad quad = *reinterpret_cast<const NarrowQuad*>(start);
      return matrix.type == Float::f16 ? quad.widened<Half, T>() : quad.widened<BFloat16, T>();
    }
  }
  return gather_quad<T>(matrix.data, matrix.type, offset, matrix.col_stride, matrix.cols - col,
                        shift);
}

template <class Narrow, class T>
__device__ void write_narrow(uint16_t* to, int64_t count, Quad<T> quad) {
  NarrowQuad narrow;
  CAMELS_UNROLLED
  for (int i = 0; i < kQuad; ++i) narrow.bits[i] = Narrow(static_cast<float>(quad[i])).bits;
  if (NarrowQuad::is_whole(to, count)) {
    *reinterpret_cast<NarrowQuad*>(to) = narrow;
    return;
  }
  CAMELS_UNROLLED
  for (int i = 0; i < kQuad; ++i) {
    if (i < count) to[i] = narrow.bits[i];
  }
}

// Rounds to `type`. `count` values are left in the row.
template <class T>
__device__ void write_quad(void* data, Float type, int64_t offset, int64_t count, Quad<T> quad) {
  switch (type) {
    case Float::f16:
      return write_narrow<Half>(static_cast<uint16_t*>(data) + offset, count, quad);
    case Float::bf16:
      return write_narrow<BFloat16>(static_cast<uint16_t*>(data) + offset, count, quad);
    case Float::f32:
      return store_up_to(count, static_cast<float*>(data) + offset, convert<float>(quad));
    default:
      store_up_to(count, static_cast<double*>(data) + offset, convert<double>(quad));
  }
}

// Stands for (row - center) * inverse_scale. With null pointers, a row is read as it is.
template <class T>
struct Standardising {
  const T* center = nullptr;
  const T* inverse_scale = nullptr;
};

// A row over its length. A row of zeros stays zero, and one that is not finite becomes NaN.
template <class T>
class UnitRow {
 public:
  __device__ UnitRow(const Matrix& matrix, int64_t row, Standardising<T> by = {})
      : matrix_(matrix), row_(row), by_(by) {
    constexpr T kSafe = std::is_same_v<T, float> ? 1e24 : 1e240;
    T squares = sum_squares();
    if (!(squares > 1 / kSafe && squares < kSafe)) {
      shift_ = shift_into_range();
      squares = sum_squares();
    }
    factor_ = squares == 0 ? 0 : squares < INFINITY ? 1 / std::sqrt(squares) : T(NAN);
  }

  __device__ Quad<T> operator()(int64_t col) const { return factor_ * shifted(col); }

  // 0 for a row of zeros, and NaN for one that is not finite.
  __device__ double inverse_length() const {
    return shift_ == 0 ? factor_ : ldexp(double{factor_}, shift_);
  }

 private:
  __device__ double element(int64_t col) const {
    const int64_t offset = row_ * matrix_.row_stride + col * matrix_.col_stride;
    const double value = read_element<double>(matrix_.data, matrix_.type, offset);
    return by_.center == nullptr ? value : (value - by_.center[col]) * by_.inverse_scale[col];
  }

  // The values times 2^shift.
  __device__ Quad<T> shifted(int64_t col) const {
    if (by_.center == nullptr) return read_quad<T>(matrix_, row_, col, shift_);
    const int64_t count = matrix_.cols - col;
    if (shift_ != 0) {
      return make_quad([&](int i) {
        return i < count ? static_cast<T>(ldexp(element(col + i), shift_)) : T{0};
      });
    }
    const Quad<T> centred = read_quad<T>(matrix_, row_, col) - load_up_to(count, by_.center + col);
    return centred * load_up_to(count, by_.inverse_scale + col);
  }

  __device__ T sum_squares() const {
    T sum = 0;
    for_each_quad(matrix_.cols, [&](int64_t col) {
      const Quad<T> quad = shifted(col);
      sum = add_dot(sum, quad, quad);
    });
    return warp_sum(sum);
  }

  __device__ int shift_into_range() const {
    double largest = 0;
    CAMELS_NOT_UNROLLED
    for (int64_t col = lane(); col < matrix_.cols; col += kWarp) {
      largest = fmax(largest, fabs(element(col)));
    }
    largest = warp_max(largest);
    return largest > 0 && largest < INFINITY ? -ilogb(largest) : 0;
  }

  const Matrix& matrix_;
  int64_t row_;
  Standardising<T> by_;
  int shift_ = 0;  // for a row whose squares would leave the range of T
  T factor_;
};

// Writes the first `units.rows` rows of `source` as unit rows.
template <class T>
struct NormaliseRows {
  static constexpr size_t kSharedBytes = 0;

  Matrix source;
  RowMajor<T> units;
  double* inverse_lengths = nullptr;  // optional

  CAMELS_ANYWHERE int blocks() const { return blocks_for(units.rows, kWarps); }

  __device__ void run(int block) const {
    for_each_by_warp(units.rows, block, blocks(), [&](int64_t row) {
      const UnitRow<T> unit(source, row);
      for_each_quad(source.cols, [&](int64_t col) { store(units[row] + col, unit(col)); });
      if (inverse_lengths != nullptr && lane() == 0) inverse_lengths[row] = unit.inverse_length();
    });
  }
};

// Turns the gradient for a unit row into that for its raw row, in place: the part along the row
// drops out. `factor` holds the loss's weight and the row's inverse length.
template <class T, class Unit>
__device__ void finish_row_gradient(T* gradient, int64_t cols, const Unit& unit, double factor) {
  T radial = 0;
  for_each_quad(cols, [&](int64_t col) {
    radial = add_dot(radial, load_up_to(cols - col, gradient + col), unit(col));
  });
  radial = warp_sum(radial);
  for_each_quad(cols, [&](int64_t col) {
    const Quad<T> tangent = add_scaled(load_up_to(cols - col, gradient + col), -radial, unit(col));
    store_up_to(cols - col, gradient + col, static_cast<T>(factor) * tangent);
  });
}

}  // namespace camels::cuda
