// Warps as the unit of work on rows. A lane owns every 32nd column of its warp's row, so lanes
// share values through shuffles and never through memory.
#pragma once

#include <cmath>
#include <cstdint>

#include "../half.h"
#include "kernels.h"
#include "platform.cuh"

namespace camels::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kThreads = 256;
// What every architecture grants a block without being asked.
constexpr size_t kMaxSharedBytes = 48 * 1024;
// Kernels stride over their work. The grid follows from the shapes and not from the card, and so
// does the order of every sum.
constexpr int64_t kMaxBlocks = 1024;

inline int blocks_for(int64_t items, int64_t per_block, int64_t most = kMaxBlocks) {
  return static_cast<int>(std::min((items + per_block - 1) / per_block, most));
}

__device__ inline int64_t least(int64_t a, int64_t b) {
  return a < b ? a : b;
}

__device__ inline int lane() {
  return threadIdx.x % kWarp;
}

// This warp's place among those that share a piece of work.
struct Warps {
  int index;
  int count;
};

__device__ inline Warps warps_of_blocks(int first_block, int blocks) {
  const int per_block = blockDim.x / kWarp;
  return {int(blockIdx.x - first_block) * per_block + int(threadIdx.x) / kWarp, blocks * per_block};
}

// Every lane gets the same bits: each step adds the same two values in both lanes of a pair.
template <class T>
__device__ T warp_sum(T value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

__device__ inline double warp_max(double value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = fmax(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

__device__ inline double element(const Matrix& matrix, int64_t row, int64_t col) {
  const int64_t offset = row * matrix.row_stride + col * matrix.col_stride;
  switch (matrix.type) {
    case Float::f16:
      return float(static_cast<const Half*>(matrix.data)[offset]);
    case Float::bf16:
      return float(static_cast<const BFloat16*>(matrix.data)[offset]);
    case Float::f32:
      return static_cast<const float*>(matrix.data)[offset];
    default:
      return static_cast<const double*>(matrix.data)[offset];
  }
}

// Writes the row over its length, and returns one over its length: 0 for a row of zeros, and NaN
// for a row that is not finite.
template <class T>
__device__ double write_unit_row(const Matrix& matrix, int64_t row, T* out) {
  // A power of two that keeps a float64 row's squares in range. Narrower types cannot leave it.
  double scale = 1;
  if (matrix.type == Float::f64) {
    double largest = 0;
    for (int64_t k = lane(); k < matrix.cols; k += kWarp) {
      largest = fmax(largest, fabs(element(matrix, row, k)));
    }
    largest = warp_max(largest);
    scale = largest > 0x1p400 ? 0x1p-600 : largest < 0x1p-400 ? 0x1p600 : 1;
  }
  double squares = 0;
  for (int64_t k = lane(); k < matrix.cols; k += kWarp) {
    const double value = element(matrix, row, k) * scale;
    squares += value * value;
  }
  squares = warp_sum(squares);
  const double inverse = squares == 0 ? 0 : squares < INFINITY ? rsqrt(squares) : NAN;
  for (int64_t k = lane(); k < matrix.cols; k += kWarp) {
    out[k] = static_cast<T>(element(matrix, row, k) * scale * inverse);
  }
  return inverse * scale;
}

}  // namespace camels::cuda
