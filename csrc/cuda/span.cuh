// An orthonormal basis of the span of some rows, by Gram-Schmidt with pivoting in double precision.
//
// The rank stays on the device: there are always min(m, D) steps, and those past the rank write
// directions of zeros. Each warp owns some rows and nominates its longest residual as the next
// pivot. A small input takes all steps in one block; a large one takes a launch for each.
#pragma once

#include "warp.cuh"

namespace camels::cuda {

struct Pivot {
  double square;  // infinite for a row that is not finite
  long long row;
};

template <class T>
struct Span {
  Matrix reference;
  int64_t steps;
  double floor;  // the squared tolerance
  T* directions;
  double* residuals;  // the rows, then their squared lengths; null to use shared memory
  Pivot* nominees;    // two for each warp: one step reads one set while it writes the other
};

__device__ inline Pivot better(Pivot a, Pivot b) {
  return b.square > a.square || (b.square == a.square && b.row < a.row) ? b : a;
}

template <class T>
__device__ void start_span(const Span<T>& span, Warps warps) {
  const int64_t rows = span.reference.rows, cols = span.reference.cols;
  double* squares = span.residuals + rows * cols;
  Pivot best{0, 0};
  for (int64_t row = warps.index; row < rows; row += warps.count) {
    const double inverse = write_unit_row(span.reference, row, span.residuals + row * cols);
    // Exactly 1, so that every back end takes the same first pivot.
    const double square = inverse > 0 ? 1 : inverse == 0 ? 0 : INFINITY;
    if (lane() == 0) squares[row] = square;
    best = better(best, {square, row});
  }
  if (lane() == 0) span.nominees[warps.index] = best;
}

__device__ inline Pivot elect(const Pivot* nominees, int count) {
  Pivot best{0, 0};
  for (int i = lane(); i < count; i += kWarp) best = better(best, nominees[i]);
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const double square = __shfl_xor_sync(kAllLanes, best.square, distance);
    best = better(best, {square, __shfl_xor_sync(kAllLanes, best.row, distance)});
  }
  return best;
}

// No warp writes the pivot's residual, in this step or a later one, so all can read it.
template <class T>
__device__ void take_span_step(const Span<T>& span, int64_t step, Warps warps) {
  const int64_t rows = span.reference.rows, cols = span.reference.cols;
  double* squares = span.residuals + rows * cols;
  const Pivot pivot = elect(span.nominees + step % 2 * warps.count, warps.count);
  const bool finite = pivot.square < INFINITY, live = finite && pivot.square >= span.floor;
  const double* along = span.residuals + pivot.row * cols;
  const double inverse = live ? rsqrt(pivot.square) : finite ? 0 : NAN;
  for (int64_t k = warps.index * kWarp + lane(); k < cols; k += warps.count * kWarp) {
    span.directions[step * cols + k] = static_cast<T>(along[k] * inverse);
  }

  Pivot best = live ? Pivot{0, 0} : pivot;
  for (int64_t row = warps.index; live && row < rows; row += warps.count) {
    double square = 0;
    if (row != pivot.row) {
      if (squares[row] < span.floor) continue;
      double* residual = span.residuals + row * cols;
      double overlap = 0;
      for (int64_t k = lane(); k < cols; k += kWarp) overlap += residual[k] * along[k];
      overlap = warp_sum(overlap) * inverse * inverse;
      for (int64_t k = lane(); k < cols; k += kWarp) {
        const double value = residual[k] - overlap * along[k];
        residual[k] = value;
        square += value * value;
      }
      square = warp_sum(square);
      __syncwarp();  // every lane has read squares[row]
    }
    if (lane() == 0) squares[row] = square;
    best = better(best, {square, row});
  }
  if (lane() == 0) span.nominees[(step + 1) % 2 * warps.count + warps.index] = best;
}

constexpr int kSpanThreads = 1024;
constexpr int kSpanNominees = 2 * kSpanThreads / kWarp;

template <class T>
__device__ void span_in_one_block(Span<T> span) {
  span.nominees = static_cast<Pivot*>(shared_memory());
  if (span.residuals == nullptr) {
    span.residuals = reinterpret_cast<double*>(span.nominees + kSpanNominees);
  }
  const Warps warps = warps_of_blocks(blockIdx.x, 1);
  start_span(span, warps);
  for (int64_t step = 0; step < span.steps; ++step) {
    __syncthreads();  // the nominees and their residuals are written
    take_span_step(span, step, warps);
  }
}

template <class T>
struct SpanStep {
  Span<T> span;
  int64_t step;  // -1 to start
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) span_step_kernel(SpanStep<T> work) {
  const Warps warps = warps_of_blocks(0, gridDim.x);
  if (work.step < 0) return start_span(work.span, warps);
  take_span_step(work.span, work.step, warps);
}

// What is left for a block of the caller's next launch to do, through span_in_one_block.
template <class T>
struct PendingSpan {
  Span<T> span{};
  int blocks = 0;
  size_t shared_bytes = 0;
};

template <class T>
PendingSpan<T> enqueue_span(const Matrix& reference, Float compute, T* directions,
                            const Device& device) {
  constexpr int64_t kMostForOneBlock = 128 * 128;
  constexpr size_t kNomineeBytes = kSpanNominees * sizeof(Pivot);
  const double tolerance = rank_tolerance(reference.type, compute);
  const int64_t steps = std::min(reference.rows, reference.cols);
  Span<T> span{reference, steps, tolerance * tolerance, directions, nullptr, nullptr};
  const int64_t doubles = reference.rows * (reference.cols + 1);
  const size_t shared_bytes = kNomineeBytes + doubles * sizeof(double);
  if (shared_bytes <= kMaxSharedBytes) return {span, 1, shared_bytes};

  span.residuals = device.scratch<double>(doubles);
  if (reference.rows * reference.cols <= kMostForOneBlock) return {span, 1, kNomineeBytes};

  // Every warp reads every nominee, which is what limits their number.
  const int blocks = blocks_for(reference.rows, kThreads / kWarp, 128);
  span.nominees = device.scratch<Pivot>(2 * blocks * kThreads / kWarp);
  for (int64_t step = -1; step < steps; ++step) {
    launch("span_step", span_step_kernel<T>, blocks, kThreads, 0, device.stream,
           SpanStep<T>{span, step});
  }
  return {};
}

}  // namespace camels::cuda
