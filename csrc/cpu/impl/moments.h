// The manifold term of a tall block, through the second moments X'X of X = [S E]. Rows are
// streamed, so scratch does not grow with them.
//
// Near a large rotation of R, E is large and the loss is a small difference of large products. Such
// a block is worked in double, even for a float32 loss.
#pragma once

#include "task_block.h"

namespace camels::cpu::CAMELS_ISA {

// Products are summed in T over a chunk of rows, and in double across chunks.
template <class T>
class Moments {
 public:
  Moments(const TaskBlock& block, const ThreadPool& pool)
      : block_(block), pool_(pool), half_(padded<T>(block.z.cols)), weights_(2 * half_, half_) {
    // Fixed by the shape alone, so that the order of summation is too.
    const int64_t slabs =
        pool.multiply != nullptr
            ? 1
            : std::clamp<int64_t>(block.count / std::max<int64_t>(1024, 8 * half_), 1, kMaxSlabs);
    Panel<double> moments(slabs * 2 * half_, 2 * half_);
    if (pool.multiply != nullptr) {
      accumulate_by_host(moments);
    } else {
      accumulate(moments, slabs);
    }
    mirror_upper_triangle(moments, 2 * half_);
    reduce(moments);
  }

  BlockSums sums() const { return sums_; }

  bool cancels() const { return sums_.off_diagonal < magnitude_ / kMaxCancellation; }

  // (ZZ' - RR') Z = Z (E'Z) + E (R'Z), which is [Z E] times `weights_`.
  template <class Out>
  void store_gradient(const BlockGradient<Out>& gradient) const {
    if (gradient.data == nullptr) return;
    const int64_t step = band_height(block_.count, 2 * half_ * half_, pool_);
    const int64_t bands = ceil_div(block_.count, step);
    run_bands(pool_, bands, pass_flops(), [&](WorkQueue& queue, const ThreadPool& threads) {
      Panel<T> x(step, 2 * half_), direction(step, half_);
      std::vector<double> inverse(step);
      for (int64_t band; queue.take(band);) {
        const int64_t begin = band * step, height = std::min(step, block_.count - begin);
        for_rows(threads, height, 2 * half_, [&](int64_t i) {
          double unused = 0;
          inverse[i] = block_.load_rows<T>(begin + i, {x[i], nullptr, x[i] + half_}, unused);
        });
        multiply(x, weights_, direction, height, 2 * half_, threads);
        for_rows(threads, height, half_, [&](int64_t i) {
          gradient.store_row(block_, begin + i, direction[i], x[i], inverse[i]);
        });
      }
    });
  }

 private:
  static constexpr int64_t kChunk = 128;
  static constexpr int64_t kMaxSlabs = 32;
  static constexpr int64_t kColumnsPerItem = 256;

  double pass_flops() const { return block_flops(block_.count, block_.z.cols) / 2; }

  // Fills the upper triangle of the first slab's matrix, and whole vectors across its diagonal. A
  // work item is some columns of one slab.
  void accumulate(Panel<double>& moments, int64_t slabs) {
    constexpr int64_t strip = std::max<int64_t>(kTileVectors * kLanes<T>, padded<T>(1));
    const int64_t size = 2 * half_, spans = ceil_div(size, kColumnsPerItem);
    std::vector<BlockSums> parts(slabs);
    run_workers(pool_, slabs * spans, pass_flops(), [&](WorkQueue& queue) {
      Panel<T> x(kChunk, size);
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
            block_.load_rows<T>(begin + i, {nullptr, x[i], x[i] + half_}, diagonal);
          }
          const auto add_products = [&](int64_t top, int64_t bottom, int64_t first, int64_t last) {
            multiply_add<T, double>({x[0] + top, 1, x.stride}, {x[0] + first, x.stride},
                                    {moments[slab * size + top] + first, moments.stride},
                                    bottom - top, last - first, height);
          };
          // A piece at a time, since a wide chunk does not stay in the cache.
          for (int64_t i = 0; i < left; i += kTallBand) {
            add_products(i, std::min(i + kTallBand, left), left, right);
          }
          for (int64_t j = left; j < right; j += strip) {
            const int64_t end_column = std::min(j + strip, right);
            // Of the square on the diagonal, the lower left quarter is not needed.
            const int64_t middle = std::min(j + padded<T>(strip / 2), end_column);
            add_products(left, middle, j, end_column);
            if (middle < end_column) add_products(middle, end_column, middle, end_column);
          }
        }
        if (span == 0) parts[slab].diagonal = diagonal;
      }
    });
    sums_ = add_up(parts);
    for (int64_t slab = 1; slab < slabs; ++slab) {
      for (int64_t i = 0; i < size; ++i) {
        const int64_t j = i / kLanes<double> * kLanes<double>;
        add_scaled(moments[i] + j, 1.0, moments[slab * size + i] + j, size - j);
      }
    }
  }

  // Fills the same entries, a strip of columns at a time.
  void accumulate_by_host(Panel<double>& moments) {
    const int64_t size = 2 * half_, step = std::min(kHostBand, block_.count);
    Panel<T> x(step, size), strip(size, kColumnsPerItem);
    std::vector<double> diagonals(step);
    for (int64_t begin = 0; begin < block_.count; begin += step) {
      const int64_t height = std::min(step, block_.count - begin);
      for_rows(pool_, height, size, [&](int64_t i) {
        block_.load_rows<T>(begin + i, {nullptr, x[i], x[i] + half_}, diagonals[i]);
      });
      for (int64_t left = 0; left < size; left += kColumnsPerItem) {
        const int64_t width = std::min(kColumnsPerItem, size - left), right = left + width;
        pool_.multiply({as_matrix(x, height, right).transposed(), as_matrix(x, height, width, left),
                        strip[0], strip.stride});
        for_rows(pool_, right, width, [&](int64_t i) {
          double* row = moments[i] + left;
          if (begin == 0) std::fill_n(row, width, 0.0);
          for (int64_t j = 0; j < width; j += kLanes<T>) add_vector<T>(row + j, load(strip[i] + j));
        });
      }
    }
    sums_.diagonal = std::accumulate(diagonals.begin(), diagonals.end(), 0.0);
  }

  // |SE' + ES'|^2 / 4 = (<S'S, E'E> + <S'E, E'S>) / 2.
  void reduce(const Panel<double>& moments) {
    Vec<double> total = {}, magnitude = {};
    for (int64_t i = 0; i < half_; ++i) {
      const double *s = moments[i], *e = moments[half_ + i];
      for (int64_t j = 0; j < half_; j += kLanes<double>) {
        const Vec<double> ss = load(s + j), se = load(s + half_ + j);
        const Vec<double> es = load(e + j), ee = load(e + half_ + j);
        total += ss * ee + se * es;
        magnitude += absolute<double>(ss * ee) + absolute<double>(se * es);
        store_as(weights_[i] + j, (es + ee) / 2);
        store_as(weights_[half_ + i] + j, (ss - ee + (se - es)) / 4);
      }
    }
    sums_.off_diagonal = std::max(sum_lanes<double>(total) / 2 - sums_.diagonal, 0.0);
    magnitude_ = sum_lanes<double>(magnitude) / 2;
  }

  const TaskBlock& block_;
  const ThreadPool& pool_;
  const int64_t half_;  // the padded width of S, and of E
  Panel<T> weights_;
  BlockSums sums_;
  double magnitude_ = 0;
};

// Guesses from the pairs of a few rows whether float32 moments would cancel, to save computing
// them. A wrong guess costs only time, since float32 moments are still checked before they are
// used.
inline bool sample_cancels(const TaskBlock& block) {
  constexpr int64_t kSample = 12;
  if (block.count < 16 * kSample) return false;
  Panel<float> sum(kSample, block.z.cols), difference(kSample, block.z.cols);
  Panel<float> cross(kSample, kSample);
  double unused = 0, loss = 0, magnitude = 0;
  for (int64_t i = 0; i < kSample; ++i) {
    block.load_rows<float>(i * (block.count / kSample), {nullptr, sum[i], difference[i]}, unused);
  }
  dot_rows(sum, difference, cross, 0, kSample, kSample);
  for (int64_t i = 0; i < kSample; ++i) {
    for (int64_t j = 0; j < i; ++j) {
      const double se = cross[i][j], es = cross[j][i];
      loss += (se + es) * (se + es) / 2;
      magnitude += se * se + es * es;
    }
  }
  return loss < magnitude / kMaxCancellation;
}

template <class T>
BlockSums sums_by_moments(const TaskBlock& block, const BlockGradient<T>& gradient,
                          const ThreadPool& pool) {
  if constexpr (std::is_same_v<T, float>) {
    if (!sample_cancels(block)) {
      const Moments<float> moments(block, pool);
      if (!moments.cancels()) {
        moments.store_gradient(gradient);
        return moments.sums();
      }
    }
  }
  const Moments<double> moments(block, pool);
  moments.store_gradient(gradient);
  return moments.sums();
}

}  // namespace camels::cpu::CAMELS_ISA
