// Register-tiled matrix products on panels. Panels are already aligned, padded and free of cache
// conflicts, so nothing is packed. An entry's value does not depend on the tile that it falls in.
#pragma once

#include "shuffles.h"

namespace camels::cpu::CAMELS_ISA {

constexpr int kTileRows = 6;
constexpr int kTileVectors = CAMELS_VECTOR_BYTES == 64 ? 4 : 2;
// A tile's columns of the right factor stay in the first-level cache for this many terms.
constexpr int64_t kDepthBlock = CAMELS_VECTOR_BYTES == 64 ? 128 : 256;

template <class T>
struct LeftFactor {
  const T* data;
  int64_t row_stride;
  int64_t col_stride;
};

template <class T, class Out>
CAMELS_INLINE void add_vector(Out* to, Vec<T> value) {
  if constexpr (std::is_same_v<T, Out>) {
    store(to, load(to) + value);
  } else {
    const union {
      typename VectorOf<Out, 2 * CAMELS_VECTOR_BYTES>::type whole;
      Vec<Out> half[2];
    } wide{__builtin_convertvector(value, typename VectorOf<Out, 2 * CAMELS_VECTOR_BYTES>::type)};
    store(to, load(to) + wide.half[0]);
    store(to + kLanes<Out>, load(to + kLanes<Out>) + wide.half[1]);
  }
}

template <int Height, int Vectors, class T, class Out>
CAMELS_INLINE void multiply_tile(LeftFactor<T> a, Rows<const T> b, Rows<Out> c, int64_t depth,
                                 bool add) {
  Vec<T> sums[Height][Vectors] = {};
  for (int64_t k = 0; k < depth; ++k) {
    Vec<T> right[Vectors];
    CAMELS_UNROLL
    for (int v = 0; v < Vectors; ++v) right[v] = load(b.data + k * b.stride + v * kLanes<T>);
    CAMELS_UNROLL
    for (int i = 0; i < Height; ++i) {
      const T left = a.data[i * a.row_stride + k * a.col_stride];
      CAMELS_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[i][v] += left * right[v];
    }
  }
  CAMELS_UNROLL
  for (int i = 0; i < Height; ++i) {
    CAMELS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Out* to = c.data + i * c.stride + v * kLanes<T>;
      if constexpr (std::is_same_v<T, Out>) {
        if (!add) {
          store(to, sums[i][v]);
          continue;
        }
      }
      add_vector<T>(to, sums[i][v]);
    }
  }
}

template <int Height, int Vectors, class T, class Out>
__attribute__((noinline)) void multiply_column_strip(LeftFactor<T> a, Rows<const T> b, Rows<Out> c,
                                                     int64_t rows, int64_t depth, bool add) {
  int64_t i = 0;
  for (; i + Height <= rows; i += Height) {
    multiply_tile<Height, Vectors, T, Out>({a.data + i * a.row_stride, a.row_stride, a.col_stride},
                                           b, {c.data + i * c.stride, c.stride}, depth, add);
  }
  if constexpr (Height > 1) {
    if (i == rows) return;
    multiply_column_strip<Height - 1, Vectors, T, Out>(
        {a.data + i * a.row_stride, a.row_stride, a.col_stride}, b,
        {c.data + i * c.stride, c.stride}, rows - i, depth, add);
  }
}

template <int Vectors, class T, class Out>
void multiply_block(LeftFactor<T> a, Rows<const T> b, Rows<Out> c, int64_t rows, int64_t width,
                    int64_t depth, bool add) {
  int64_t j = 0;
  for (; j + Vectors * kLanes<T> <= width; j += Vectors * kLanes<T>) {
    multiply_column_strip<kTileRows, Vectors, T, Out>(a, {b.data + j, b.stride},
                                                      {c.data + j, c.stride}, rows, depth, add);
  }
  if constexpr (Vectors * CAMELS_VECTOR_BYTES > kCacheLine) {
    multiply_block<Vectors / 2, T, Out>(a, {b.data + j, b.stride}, {c.data + j, c.stride}, rows,
                                        width - j, depth, add);
  }
}

// c += a b, for a of rows x depth and b of depth x width. c may be wider than T.
template <class T, class Out>
void multiply_add(LeftFactor<T> a, Rows<const T> b, Rows<Out> c, int64_t rows, int64_t width,
                  int64_t depth, bool add = true) {
  for (int64_t k = 0; k < depth; k += kDepthBlock) {
    multiply_block<kTileVectors, T, Out>({a.data + k * a.col_stride, a.row_stride, a.col_stride},
                                         {b.data + k * b.stride, b.stride}, c, rows, width,
                                         std::min(kDepthBlock, depth - k), add || k > 0);
  }
}

// c[i][j] = a[i] . b[j] for i in [begin, end) and j in [0, count). With `lower_only`, entries
// with j > i may be left out.
template <class T>
void dot_rows(const Panel<T>& a, const Panel<T>& b, Panel<T>& c, int64_t begin, int64_t end,
              int64_t count, bool lower_only = false) {
  constexpr int kLeft = CAMELS_VECTOR_BYTES == 64 ? 4 : 3, kRight = 4;
  for (int64_t j = 0; j < count; j += kRight) {
    for (int64_t i = lower_only ? std::max(begin, j) : begin; i < end; i += kLeft) {
      // A tile that overhangs repeats the last row of a or b. Extra columns land in c's padding.
      int64_t left[kLeft], right[kRight];
      CAMELS_UNROLL
      for (int p = 0; p < kLeft; ++p) left[p] = std::min(i + p, end - 1);
      CAMELS_UNROLL
      for (int q = 0; q < kRight; ++q) right[q] = std::min(j + q, count - 1);
      Vec<T> sums[kLeft * kRight] = {};
      for (int64_t k = 0; k < a.width; k += kLanes<T>) {
        Vec<T> rows[kLeft];
        CAMELS_UNROLL
        for (int p = 0; p < kLeft; ++p) rows[p] = load(a[left[p]] + k);
        CAMELS_UNROLL
        for (int q = 0; q < kRight; ++q) {
          const Vec<T> column = load(b[right[q]] + k);
          CAMELS_UNROLL
          for (int p = 0; p < kLeft; ++p) sums[p * kRight + q] += rows[p] * column;
        }
      }
      sum_each<T, kLeft * kRight>(sums);
      CAMELS_UNROLL
      for (int p = 0; p < kLeft; ++p) {
        CAMELS_UNROLL
        for (int q = 0; q < kRight; ++q) {
          const int entry = p * kRight + q;
          c[left[p]][j + q] = sums[entry / kLanes<T>][entry % kLanes<T>];
        }
      }
    }
  }
}

}  // namespace camels::cpu::CAMELS_ISA
