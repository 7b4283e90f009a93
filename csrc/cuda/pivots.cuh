// Choosing the row with the longest residual, for both ways to a basis.
#pragma once

#include "jobs.cuh"

namespace camels::cuda {

struct Pivot {
  double square = 0;  // of the residual's length; infinite for a row that is not finite
  long long row = 0;

  __device__ bool is_finite() const { return square < INFINITY; }
  __device__ bool adds_direction(double squared_tolerance) const {
    return square >= squared_tolerance && is_finite();
  }

  // What scales its residual to a direction: zeros past the rank, and NaN for a bad input.
  __device__ double scale(double squared_tolerance) const {
    return adds_direction(squared_tolerance) ? rsqrt(square) : is_finite() ? 0 : NAN;
  }
};

// Exactly 1 for a unit row, so that every back end takes the same first pivot. `size` is any
// measure of the row that is 0 where it is zero, and NaN where it is not finite.
__device__ inline double initial_square(double size) {
  return size > 0 ? 1 : size == 0 ? 0 : INFINITY;
}

__device__ inline Pivot better(Pivot a, Pivot b) {
  return b.square > a.square || (b.square == a.square && b.row < a.row) ? b : a;
}

using WarpBests = Pivot[kWarps];

// The best of the block's candidates, for every thread. It has one barrier, so two calls in a row
// need different `warp_bests`.
__device__ inline Pivot best_in_block(Pivot best, WarpBests& warp_bests) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const double square = __shfl_xor_sync(kAllLanes, best.square, distance);
    best = better(best, {square, __shfl_xor_sync(kAllLanes, best.row, distance)});
  }
  if (lane() == 0) warp_bests[warp()] = best;
  __syncthreads();
  for (const Pivot& candidate : warp_bests) best = better(best, candidate);
  return best;
}

}  // namespace camels::cuda
