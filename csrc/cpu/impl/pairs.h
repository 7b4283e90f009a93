// The manifold term of a short block, through its n x n pair matrix.
#pragma once

#include "task_block.h"

namespace camels::cpu::CAMELS_ISA {

template <class T>
BlockSums sums_by_pairs(const TaskBlock& block, const BlockGradient<T>& gradient,
                        const ThreadPool& pool) {
  const int64_t count = block.count, cols = block.z.cols;
  const double flops = block_flops(count, cols) / 2;
  Panel<T> unit(count, cols), sum(count, cols), difference(count, cols), cross(count, count);
  std::vector<double> inverse(count);
  std::vector<BlockSums> parts(ceil_div(count, kBand));

  for_ranges(pool, count, kBand, 2 * kElementFlops * count * cols, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      inverse[i] =
          block.load_rows<T>(i, {unit[i], sum[i], difference[i]}, parts[begin / kBand].diagonal);
    }
  });
  if (pool.multiply != nullptr) {
    pool.multiply({as_matrix(sum, count, cols), as_matrix(difference, count, cols).transposed(),
                   cross[0], cross.stride});
  } else {
    for_ranges(pool, count, kBand, flops, [&](int64_t begin, int64_t end) {
      dot_rows(sum, difference, cross, begin, end, count);
    });
  }
  const int64_t step = band_height(count, count * cols, pool);
  run_bands(pool, ceil_div(count, step), flops, [&](WorkQueue& queue, const ThreadPool& threads) {
    Panel<T> change(std::min(step, cross.width), count), direction(std::min(step, count), cols);
    for (int64_t band; queue.take(band);) {
      const int64_t begin = band * step, height = std::min(step, count - begin);
      for_ranges(threads, height, kBand, kElementFlops * height * count,
                 [&](int64_t top, int64_t bottom) {
                   for (int64_t j = 0; j < count; j += kLanes<T>) {
                     for (int64_t i = top; i < bottom; i += kLanes<T>) {
                       transpose_square<T>({cross[j] + begin + i, cross.stride}, count - j,
                                           {change[i] + j, change.stride});
                     }
                   }
                   for (int64_t i = top; i < bottom; ++i) {
                     T* row = change[i];
                     for (int64_t j = 0; j < count; ++j)
                       row[j] = (cross[begin + i][j] + row[j]) / 2;
                     std::fill(row + count, row + change.width, T{0});
                     row[begin + i] = 0;
                     parts[(begin + i) / kBand].off_diagonal += dot(row, row, change.width);
                   }
                 });
      if (gradient.data == nullptr) continue;
      multiply(change, unit, direction, height, count, threads);
      for_rows(threads, height, cols, [&](int64_t i) {
        gradient.store_row(block, begin + i, direction[i], unit[begin + i], inverse[begin + i]);
      });
    }
  });
  return add_up(parts);
}

}  // namespace camels::cpu::CAMELS_ISA
