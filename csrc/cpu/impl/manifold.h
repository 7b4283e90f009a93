// The manifold term, one task's block at a time.
//
// With unit rows Z and R, let S = Z + R and E = Z - R. Then ZZ' - RR' = (SE' + ES') / 2. Both
// forms below work from that: their rounding error shrinks with E, where subtracting two Gram
// matrices would leave an error of fixed size in an ever smaller loss.
#pragma once

#include "matmul.h"
#include "parallel.h"
#include "rows.h"

namespace camels::cpu::CAMELS_ISA {

template <class Out>
struct TaskBlock {
  static constexpr int64_t kRowsAhead = 3;

  const Matrix& z;
  const Matrix& reference;
  const int64_t* rows;
  int64_t count;
  Out* grad;
  double grad_weight;

  // Writes row i of Z, S and E, and returns the inverse length of z's row. `diagonal` gains the
  // row's own squared entry of ZZ' - RR', which is 1 where just one of its two rows is zero.
  template <class T>
  CAMELS_INLINE double load_sum_and_difference(int64_t i, T* unit, T* sum, T* difference,
                                               double& diagonal) const {
    if (i + kRowsAhead < count) {  // a task's rows are scattered, so the hardware cannot guess
      prefetch_row(z, rows[i + kRowsAhead]);
      prefetch_row(reference, rows[i + kRowsAhead]);
    }
    const double inverse = load_unit_row(z, rows[i], unit);
    const double reference_inverse = load_unit_row(reference, rows[i], sum);
    for (int64_t k = 0, width = padded<T>(z.cols); k < width; k += kLanes<T>) {
      const Vec<T> now = load(unit + k), then = load(sum + k);
      store(sum + k, now + then);
      store(difference + k, now - then);
    }
    diagonal +=
        std::isnan(inverse + reference_inverse) ? kNaN : (inverse == 0) != (reference_inverse == 0);
    return inverse;
  }

  template <class T>
  CAMELS_INLINE void store_gradient(int64_t i, const T* direction, const T* unit,
                                    double factor) const {
    store_row_gradient(direction, unit, grad_weight * factor, z.cols, grad + rows[i] * z.cols);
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

inline double block_flops(int64_t count, int64_t cols) {
  return double(count) * cols * (4.0 * std::min(count, 2 * cols) + 3 * kElementFlops);
}

// A short block, through its n x n pair matrix.
template <class T>
BlockSums sums_by_pairs(const TaskBlock<T>& block, const ThreadPool& pool) {
  constexpr int64_t kBand = 48;
  const int64_t count = block.count, cols = block.z.cols, bands = ceil_div(count, kBand);
  const double flops = block_flops(count, cols) / 2;
  Panel<T> unit(count, cols), sum(count, cols), difference(count, cols), cross(count, count);
  std::vector<double> inverse(count);
  std::vector<BlockSums> parts(bands);

  for_ranges(pool, count, kBand, 2 * kElementFlops * count * cols, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      inverse[i] = block.load_sum_and_difference(i, unit[i], sum[i], difference[i],
                                                 parts[begin / kBand].diagonal);
    }
  });
  for_ranges(pool, count, kBand, flops, [&](int64_t begin, int64_t end) {
    dot_rows(sum, difference, cross, begin, end, count);
  });
  run_workers(pool, bands, flops, [&](WorkQueue& queue) {
    Panel<T> change(std::min(kBand, count), count), direction(std::min(kBand, count), cols);
    for (int64_t band; queue.take(band);) {
      const int64_t begin = band * kBand, height = std::min(kBand, count - begin);
      for (int64_t i = 0; i < height; ++i) {
        T* row = change[i];
        for (int64_t j = 0; j < count; ++j)
          row[j] = (cross[begin + i][j] + cross[j][begin + i]) / 2;
        std::fill(row + count, row + change.width, T{0});
        row[begin + i] = 0;
        parts[band].off_diagonal += dot(row, row, change.width);
      }
      if (block.grad == nullptr) continue;
      multiply(change, unit, direction, height, count);
      for (int64_t i = 0; i < height; ++i) {
        block.store_gradient(begin + i, direction[i], unit[begin + i], 4 * inverse[begin + i]);
      }
    }
  });
  return add_up(parts);
}

// A tall block, through the second moments X'X of X = [S E]. Rows are streamed, so scratch does
// not grow with them. Products are summed in T over a chunk of rows, and in double across chunks.
template <class T, class Out>
class Moments {
 public:
  Moments(const TaskBlock<Out>& block, const ThreadPool& pool)
      : block_(block), pool_(pool), half_(padded<T>(block.z.cols)), weights_(2 * half_, half_) {
    // Fixed by the shape alone, so that the order of summation is too.
    const int64_t slabs =
        std::clamp<int64_t>(block.count / std::max<int64_t>(1024, 8 * half_), 1, kMaxSlabs);
    Panel<double> moments(slabs * 2 * half_, 2 * half_);
    accumulate(moments, slabs);
    reduce(moments);
  }

  BlockSums sums() const { return sums_; }

  // Near a large rotation of R, the loss is a small difference of large products.
  bool cancels() const { return sums_.off_diagonal < magnitude_ / kMaxCancellation; }

  // The gradient for Z is S (E'S + E'E) + E (S'S + S'E), which is X times `weights_`.
  void store_gradient() const {
    if (block_.grad == nullptr) return;
    constexpr int64_t kBand = 48;
    run_workers(pool_, ceil_div(block_.count, kBand), pass_flops(), [&](WorkQueue& queue) {
      Panel<T> x(kBand, 2 * half_), unit(kBand, half_), direction(kBand, half_);
      double inverse[kBand], unused = 0;
      for (int64_t band; queue.take(band);) {
        const int64_t begin = band * kBand, height = std::min(kBand, block_.count - begin);
        for (int64_t i = 0; i < height; ++i) {
          inverse[i] =
              block_.load_sum_and_difference(begin + i, unit[i], x[i], x[i] + half_, unused);
        }
        multiply(x, weights_, direction, height, 2 * half_);
        for (int64_t i = 0; i < height; ++i) {
          block_.store_gradient(begin + i, direction[i], unit[i], inverse[i]);
        }
      }
    });
  }

 private:
  static constexpr int64_t kChunk = 128;
  static constexpr int64_t kMaxSlabs = 32;
  static constexpr int64_t kColumnsPerItem = 256;
  static constexpr double kMaxCancellation = 32;

  double pass_flops() const { return block_flops(block_.count, block_.z.cols) / 2; }

  // Fills the upper triangle of the first slab's matrix. A work item is some columns of one slab.
  void accumulate(Panel<double>& moments, int64_t slabs) {
    constexpr int64_t strip = std::max<int64_t>(kTileVectors * kLanes<T>, padded<T>(1));
    const int64_t size = 2 * half_, spans = ceil_div(size, kColumnsPerItem);
    std::vector<BlockSums> parts(slabs);
    run_workers(pool_, slabs * spans, pass_flops(), [&](WorkQueue& queue) {
      Panel<T> x(kChunk, size), unit(1, half_);
      for (int64_t item; queue.take(item);) {
        const int64_t slab = item % slabs, span = spans - 1 - item / slabs;
        const int64_t left = span * kColumnsPerItem, right = std::min(size, left + kColumnsPerItem);
        for (int64_t i = 0; i < right; ++i) {
          double* row = moments[slab * size + i];
          std::fill(row + std::max(left, i / strip * strip), row + right, 0.0);
        }
        double diagonal = 0;
        const int64_t end = block_.count * (slab + 1) / slabs;
        for (int64_t begin = block_.count * slab / slabs; begin < end; begin += kChunk) {
          const int64_t height = std::min(kChunk, end - begin);
          for (int64_t i = 0; i < height; ++i) {
            block_.load_sum_and_difference(begin + i, unit[0], x[i], x[i] + half_, diagonal);
          }
          for (int64_t j = left; j < right; j += strip) {
            const int64_t end_column = std::min(j + strip, right);
            const auto add_products = [&](int64_t top, int64_t bottom, int64_t column) {
              multiply_add<T, double>({x[0] + top, 1, x.stride}, {x[0] + column, x.stride},
                                      {moments[slab * size + top] + column, moments.stride},
                                      bottom - top, end_column - column, height);
            };
            // Of the square on the diagonal, the lower left quarter is not needed.
            const int64_t middle = std::min(j + padded<T>(strip / 2), end_column);
            add_products(0, middle, j);
            if (middle < end_column) add_products(middle, end_column, middle);
          }
        }
        if (span == 0) parts[slab].diagonal = diagonal;
      }
    });
    sums_ = add_up(parts);
    for (int64_t slab = 1; slab < slabs; ++slab) {
      for (int64_t i = 0; i < size; ++i) {
        for (int64_t j = i; j < size; ++j) moments[i][j] += moments[slab * size + i][j];
      }
    }
  }

  // |SE' + ES'|^2 / 4 = (<S'S, E'E> + <S'E, E'S>) / 2.
  void reduce(const Panel<double>& moments) {
    double total = 0, magnitude = 0;
    for (int64_t i = 0; i < half_; ++i) {
      for (int64_t j = i; j < half_; ++j) {
        const double ss = moments[i][j], ee = moments[half_ + i][half_ + j];
        const double se = moments[i][half_ + j], es = moments[j][half_ + i];
        const double share = i == j ? 0.5 : 1;
        total += share * (ss * ee + se * es);
        magnitude += share * (std::abs(ss * ee) + std::abs(se * es));
        weights_[i][j] = static_cast<T>(es + ee);
        weights_[j][i] = static_cast<T>(se + ee);
        weights_[half_ + i][j] = static_cast<T>(ss + se);
        weights_[half_ + j][i] = static_cast<T>(ss + es);
      }
    }
    sums_.off_diagonal = std::max(total - sums_.diagonal, 0.0);
    magnitude_ = magnitude;
  }

  const TaskBlock<Out>& block_;
  const ThreadPool& pool_;
  const int64_t half_;  // the padded width of S, and of E
  Panel<T> weights_;
  BlockSums sums_;
  double magnitude_ = 0;
};

template <class T>
BlockSums block_sums(const TaskBlock<T>& block, const ThreadPool& pool) {
  if (prefers_pairs(block.count, block.z.cols)) return sums_by_pairs(block, pool);
  if constexpr (std::is_same_v<T, float>) {
    const Moments<float, float> moments(block, pool);
    if (!moments.cancels()) {
      moments.store_gradient();
      return moments.sums();
    }
  }
  const Moments<double, T> moments(block, pool);
  moments.store_gradient();
  return moments.sums();
}

// Returns the unweighted term, and writes the weighted term's gradient.
template <class T>
double manifold_term(const LossProblem& problem, const ThreadPool& pool) {
  const Matrix& z = problem.replay;
  T* grad = static_cast<T*>(problem.grad_replay);
  const TaskGroups groups(problem.task_ids, z.rows);
  double pairs = 0, flops = 0;
  for (int64_t group = 0; group < groups.size(); ++group) {
    pairs += double(groups.count(group)) * (groups.count(group) - 1);
    flops += block_flops(groups.count(group), z.cols);
  }
  const double divisor = problem.per_pair ? std::max(pairs, 1.0) : double(z.rows) * z.rows;

  std::vector<BlockSums> parts(groups.size());
  const auto compute = [&](int64_t group, const ThreadPool& threads) {
    parts[group] = block_sums<T>({z, problem.reference, groups.rows(group), groups.count(group),
                                  grad, problem.lambda_man / divisor},
                                 threads);
  };
  // A block that would unbalance the threads gets them all. The others get one each.
  std::vector<int64_t> small;
  double small_flops = 0;
  for (int64_t group = 0; group < groups.size(); ++group) {
    const double cost = block_flops(groups.count(group), z.cols);
    if (cost > 0.6 * flops / pool.threads && cost > 4 * kFlopsPerWorker * pool.threads) {
      compute(group, pool);
    } else {
      small.push_back(group);
      small_flops += cost;
    }
  }
  for_ranges(pool, static_cast<int64_t>(small.size()), 1, small_flops,
             [&](int64_t index, int64_t) { compute(small[index], ThreadPool{}); });

  const BlockSums sums = add_up(parts);
  if (std::isnan(sums.diagonal)) {
    fill_gradient(grad, z, kNaN);
    return kNaN;
  }
  return (sums.off_diagonal + (problem.per_pair ? 0 : sums.diagonal)) / divisor;
}

}  // namespace camels::cpu::CAMELS_ISA
