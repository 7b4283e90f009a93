// Four neighbouring values, which move in 16-byte loads and stores, and scratch laid out for them.
#pragma once

#include "jobs.cuh"

namespace camels::cuda {

constexpr int kQuad = 4;

template <class T>
struct alignas(16) Quad {
  T values[kQuad];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ T operator[](int i) const { return values[i]; }
};

template <class Value>
__device__ auto make_quad(const Value& value) {
  return Quad<decltype(value(0))>{{value(0), value(1), value(2), value(3)}};
}

template <class To, class From>
__device__ Quad<To> convert(Quad<From> quad) {
  return make_quad([&](int i) { return static_cast<To>(quad[i]); });
}

template <class T>
__device__ Quad<T> operator+(Quad<T> a, Quad<T> b) {
  return make_quad([&](int i) { return a[i] + b[i]; });
}

template <class T>
__device__ Quad<T> operator-(Quad<T> a, Quad<T> b) {
  return make_quad([&](int i) { return a[i] - b[i]; });
}

template <class T>
__device__ Quad<T> operator*(T factor, Quad<T> quad) {
  return make_quad([&](int i) { return rounded_product(factor, quad[i]); });
}

template <class T>
__device__ Quad<T> operator*(Quad<T> a, Quad<T> b) {
  return make_quad([&](int i) { return rounded_product(a[i], b[i]); });
}

template <class T>
__device__ Quad<T> add_scaled(Quad<T> sum, T factor, Quad<T> quad) {
  return make_quad([&](int i) { return multiply_add(factor, quad[i], sum[i]); });
}

template <class T>
__device__ T add_dot(T sum, Quad<T> a, Quad<T> b) {
  CAMELS_UNROLLED
  for (int i = 0; i < kQuad; ++i) sum = multiply_add(a[i], b[i], sum);
  return sum;
}

template <class T>
__device__ Quad<T> load(const T* from) {
  return *reinterpret_cast<const Quad<T>*>(from);
}

template <class T>
__device__ void store(T* to, Quad<T> quad) {
  *reinterpret_cast<Quad<T>*>(to) = quad;
}

__device__ inline bool is_whole_quad(const void* start, int64_t count) {
  return count >= kQuad && reinterpret_cast<uintptr_t>(start) % 16 == 0;
}

// For the caller's tensors, which have any alignment. `count` values are left in the row.
template <class T>
__device__ Quad<T> load_up_to(int64_t count, const T* from) {
  if (is_whole_quad(from, count)) return load(from);
  return make_quad([&](int i) { return i < count ? from[i] : T{0}; });
}

template <class T>
__device__ void store_up_to(int64_t count, T* to, Quad<T> quad) {
  if (is_whole_quad(to, count)) return store(to, quad);
  CAMELS_UNROLLED
  for (int i = 0; i < kQuad; ++i) {
    if (i < count) to[i] = quad[i];
  }
}

// Shares the quads of a row out over a warp. A column always falls to the same lane.
template <class Body>
__device__ void for_each_quad(int64_t cols, const Body& body) {
  CAMELS_NOT_UNROLLED
  for (int64_t col = lane() * kQuad; col < cols; col += kWarp * kQuad) body(col);
}

// A row-major matrix. In scratch, its rows are padded with zeros to whole quads.
template <class T>
struct RowMajor {
  T* data = nullptr;
  int64_t rows = 0;
  int64_t width = 0;

  CAMELS_ANYWHERE T* operator[](int64_t row) const { return data + row * width; }
};

template <class T>
RowMajor<T> scratch_matrix(int64_t rows, int64_t cols, const Device& device) {
  const int64_t width = round_up(cols, kQuad);
  return {device.scratch<T>(rows * width), rows, width};
}

// A null gradient is not wanted, and has no rows.
template <class T>
RowMajor<T> gradient_matrix(void* gradient, const Matrix& like) {
  return {static_cast<T*>(gradient), gradient == nullptr ? 0 : like.rows, like.cols};
}

template <class T>
struct Fill {
  static constexpr size_t kSharedBytes = 0;

  RowMajor<T> matrix;
  T value = 0;

  CAMELS_ANYWHERE int blocks() const {
    return blocks_for(matrix.rows * matrix.width, 4 * kThreads);
  }

  __device__ void run(int block) const {
    for_each_by_thread(matrix.rows * matrix.width, block, blocks(),
                       [&](int64_t i) { matrix.data[i] = value; });
  }
};

}  // namespace camels::cuda
