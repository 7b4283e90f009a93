// The manifold term, one block at a time: a task's rows, or a sample's tokens.
#pragma once

#include "moments.h"
#include "pairs.h"

namespace camels::cpu::CAMELS_ISA {

// Writes each block's gradient to `gradient_of(its index)`.
template <class GradientOf>
std::vector<BlockSums> sums_of_blocks(const std::vector<TaskBlock>& blocks,
                                      const GradientOf& gradient_of, const ThreadPool& pool) {
  double flops = 0;
  for (const TaskBlock& block : blocks) flops += block_flops(block.count, block.z.cols);
  std::vector<BlockSums> parts(blocks.size());
  const auto compute = [&](size_t index, const ThreadPool& threads) {
    const TaskBlock& block = blocks[index];
    parts[index] = prefers_pairs(block.count, block.z.cols)
                       ? sums_by_pairs(block, gradient_of(index), threads)
                       : sums_by_moments(block, gradient_of(index), threads);
  };
  // A block that would unbalance the threads gets them all. The others get one each.
  std::vector<size_t> small;
  double small_flops = 0;
  for (size_t index = 0; index < blocks.size(); ++index) {
    const int64_t count = blocks[index].count, cols = blocks[index].z.cols;
    const double cost = block_flops(count, cols);
    if (prefers_host_product(pool, count, count, cols)) {
      compute(index, pool);
    } else if (cost > 0.6 * flops / pool.threads && cost > 4 * kFlopsPerWorker * pool.threads) {
      compute(index, with_own_tiles(pool));
    } else if (cost > 0) {
      small.push_back(index);
      small_flops += cost;
    }
  }
  for_ranges(pool, static_cast<int64_t>(small.size()), 1, small_flops,
             [&](int64_t index, int64_t) { compute(small[index], ThreadPool{}); });
  return parts;
}

// Returns the unweighted term, and writes the weighted term's gradient.
template <class T>
double manifold_term(const LossProblem& problem, const ThreadPool& pool) {
  const Matrix& z = problem.replay;
  T* grad = static_cast<T*>(problem.grad_replay);
  const TaskGroups groups(problem.task_ids, z.rows);
  std::vector<TaskBlock> blocks;
  blocks.reserve(groups.size());
  double pairs = 0;
  for (int64_t group = 0; group < groups.size(); ++group) {
    blocks.push_back({z, problem.reference, groups.rows(group), groups.count(group)});
    pairs += double(groups.count(group)) * (groups.count(group) - 1);
  }
  const double divisor = problem.per_pair ? std::max(pairs, 1.0) : double(z.rows) * z.rows;
  const BlockGradient<T> gradient{grad, problem.lambda_man / divisor};
  const BlockSums sums = add_up(sums_of_blocks(blocks, [&](size_t) { return gradient; }, pool));
  if (std::isnan(sums.diagonal)) {
    fill_gradient(grad, z, kNaN);
    return kNaN;
  }
  return (sums.off_diagonal + (problem.per_pair ? 0 : sums.diagonal)) / divisor;
}

// A sample's unmasked tokens are its block, so the masked ones cost no product.
template <class T>
void fused_gram_sums_as(const GramProblem& problem, const ThreadPool& pool) {
  const int64_t samples = problem.z.samples, length = problem.z.length(), width = problem.z.width();
  T* directions = static_cast<T*>(problem.directions);
  std::vector<int64_t> tokens(samples * length);
  std::vector<TaskBlock> blocks;
  for (int64_t sample = 0; sample < samples; ++sample) {
    int64_t* own = tokens.data() + sample * length;
    int64_t count = 0;
    for (int64_t token = 0; token < length; ++token) {
      if (problem.counts(sample, token)) {
        own[count++] = token;
      } else if (directions != nullptr) {
        std::fill_n(directions + (sample * length + token) * width, width, T{0});
      }
    }
    blocks.push_back({problem.z.sample(sample), problem.reference.sample(sample), own, count});
  }
  const auto gradient_of = [&](size_t sample) {
    T* own = directions == nullptr ? nullptr : directions + sample * length * width;
    return BlockGradient<T>{own, problem.gain / 4, /*for_unit_rows=*/true};
  };
  T* out = static_cast<T*>(problem.sums);
  for (const BlockSums& sums : sums_of_blocks(blocks, gradient_of, pool)) {
    // A product, so that the diagonal's NaN stays.
    *out++ = static_cast<T>(sums.off_diagonal + (problem.per_pair ? 0 : 1) * sums.diagonal);
  }
}

}  // namespace camels::cpu::CAMELS_ISA
