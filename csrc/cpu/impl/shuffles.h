// Moving values between lanes: many horizontal sums at once, and transposes.
#pragma once

#include "simd.h"

namespace camels::cpu::CAMELS_ISA {

template <int First, class V, int... Lane>
CAMELS_INLINE V every_other_lane(V a, V b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (First + 2 * Lane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(First + 2 * Lane)...});
#endif
}

// Lanes First, First + 2, ... of a, and then those of b.
template <int First, class T>
CAMELS_INLINE Vec<T> every_other_lane(Vec<T> a, Vec<T> b) {
  return every_other_lane<First>(a, b, std::make_integer_sequence<int, kLanes<T>>{});
}

// Adds up each vector's lanes, all in the same order. Sum i ends in lane i of the array as a whole.
template <class T, int Count, int Lanes = kLanes<T>>
CAMELS_INLINE void sum_each(Vec<T>* vectors) {
  CAMELS_UNROLL
  for (int i = 0; i < Count; i += 2) {
    const Vec<T> a = vectors[i], b = vectors[i + 1 < Count ? i + 1 : i];
    vectors[i / 2] = every_other_lane<0, T>(a, b) + every_other_lane<1, T>(a, b);
  }
  if constexpr (Lanes > 2) sum_each<T, (Count + 1) / 2, Lanes / 2>(vectors);
}

// Transposes a square of kLanes<T>. Rows of `from` past the first `rows` count as zero.
template <class T>
__attribute__((noinline)) void transpose_square(Rows<const T> from, int64_t rows, Rows<T> to) {
  constexpr int lanes = kLanes<T>;
  Vec<T> square[lanes], next[lanes];
  CAMELS_UNROLL
  for (int i = 0; i < lanes; ++i)
    square[i] = i < rows ? load(from.data + i * from.stride) : Vec<T>{};
  CAMELS_UNROLL
  for (int round = 0; round < __builtin_ctz(lanes); ++round) {
    CAMELS_UNROLL
    for (int i = 0; i < lanes / 2; ++i) {
      next[i] = every_other_lane<0, T>(square[2 * i], square[2 * i + 1]);
      next[lanes / 2 + i] = every_other_lane<1, T>(square[2 * i], square[2 * i + 1]);
    }
    CAMELS_UNROLL
    for (int i = 0; i < lanes; ++i) square[i] = next[i];
  }
  CAMELS_UNROLL
  for (int i = 0; i < lanes; ++i) store(to.data + i * to.stride, square[i]);
}

// Copies the upper triangle of a panel's leading square to the lower one. `size` is a multiple of
// kLanes<T>, and squares of that size on the diagonal must be complete already.
template <class T>
void mirror_upper_triangle(Panel<T>& panel, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes<T>) {
    for (int64_t j = i + kLanes<T>; j < size; j += kLanes<T>) {
      transpose_square<T>({panel[i] + j, panel.stride}, kLanes<T>, {panel[j] + i, panel.stride});
    }
  }
}

}  // namespace camels::cpu::CAMELS_ISA
