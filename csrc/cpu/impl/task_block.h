// One task's rows, as both forms of the manifold term read them.
//
// With unit rows Z and R, let S = Z + R and E = Z - R. Then ZZ' - RR' = (SE' + ES') / 2. Both
// forms work from that: their rounding error shrinks with E, where subtracting two Gram matrices
// would leave an error of fixed size in an ever smaller loss.
#pragma once

#include "products.h"

namespace camels::cpu::CAMELS_ISA {

// Where to write one row of Z, S and E. One of the first two may be null.
template <class T>
struct RowTargets {
  T* unit;
  T* sum;
  T* difference;
};

struct TaskBlock {
  static constexpr int64_t kRowsAhead = 8;

  Matrix z;
  Matrix reference;
  const int64_t* rows;
  int64_t count;

  // Returns the inverse length of z's row. `diagonal` gains the row's own squared entry of
  // ZZ' - RR', which is 1 where just one of its two rows is zero.
  template <class T>
  CAMELS_INLINE double load_rows(int64_t i, RowTargets<T> out, double& diagonal) const {
    if (i + kRowsAhead < count) {  // a task's rows are scattered, so the hardware cannot guess
      prefetch_row(z, rows[i + kRowsAhead]);
      prefetch_row(reference, rows[i + kRowsAhead]);
    }
    const MeasuredRow<T> now = measure_row(z, rows[i], out.unit ? out.unit : out.sum);
    const MeasuredRow<T> then = measure_row(reference, rows[i], out.difference);
    // Exactly 1 for equal rows, so that E is exactly 0 however the compiler fuses the products.
    const T ratio = then.factor / now.factor;
    for (int64_t k = 0, width = padded<T>(z.cols); k < width; k += kLanes<T>) {
      const Vec<T> own = load(now.values + k), stored = ratio * load(then.values + k);
      if (out.unit) store(out.unit + k, now.factor * own);
      if (out.sum) store(out.sum + k, now.factor * (own + stored));
      store(out.difference + k, now.factor * (own - stored));
    }
    diagonal += std::isnan(now.inverse_length + then.inverse_length)
                    ? kNaN
                    : (now.inverse_length == 0) != (then.inverse_length == 0);
    return now.inverse_length;
  }
};

// The gradient of all of z, or null, and what a block's summed squares weigh in the loss.
template <class Out>
struct BlockGradient {
  Out* data;
  double weight;
  bool for_unit_rows = false;  // leaves the division by each row's length to the caller

  // `direction` is row i of (ZZ' - RR') Z.
  template <class T>
  CAMELS_INLINE void store_row(const TaskBlock& block, int64_t i, const T* direction, const T* unit,
                               double inverse_length) const {
    const int64_t cols = block.z.cols;
    store_row_gradient(direction, unit, dot(direction, unit, padded<T>(cols)),
                       4 * weight * (for_unit_rows ? 1 : inverse_length), cols,
                       data + block.rows[i] * cols);
  }
};

// Squared entries of ZZ' - RR'.
struct BlockSums {
  double off_diagonal = 0;
  double diagonal = 0;
};

inline BlockSums add_up(const std::vector<BlockSums>& parts) {
  BlockSums total;
  for (const BlockSums& part : parts) {
    total.off_diagonal += part.off_diagonal;
    total.diagonal += part.diagonal;
  }
  return total;
}

// Pairs cost 4 n^2 D flops and moments 8 n D^2. The bound also keeps n^2 linear in the input.
inline bool prefers_pairs(int64_t count, int64_t cols) {
  return count <= std::max<int64_t>(2 * cols, 32);
}

constexpr int64_t kBand = 48;
constexpr int64_t kTallBand = 4 * kBand;

// How many of `rows` to multiply at a time by a matrix of `values`: a multiple of kBand. Each band
// reads the whole matrix, so bands are taller where it outgrows the cache, if enough of them are
// left to share between the threads.
inline int64_t band_height(int64_t rows, int64_t values, const ThreadPool& pool) {
  constexpr int64_t kCachedValues = 1 << 18, kBandsPerThread = 4;
  static_assert(kHostBand % kBand == 0);
  if (pool.multiply != nullptr) return std::min(kHostBand, round_up(rows, kBand));
  if (values <= kCachedValues) return kBand;
  return std::clamp(rows / (kBandsPerThread * pool.threads) / kBand * kBand, kBand, kTallBand);
}

inline double block_flops(int64_t count, int64_t cols) {
  return double(count) * cols * (4.0 * std::min(count, 2 * cols) + 3 * kElementFlops);
}

}  // namespace camels::cpu::CAMELS_ISA
