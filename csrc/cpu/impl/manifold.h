// The manifold term, one task's block at a time.
#pragma once

#include "moments.h"
#include "pairs.h"

namespace camels::cpu::CAMELS_ISA {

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
  const BlockGradient<T> gradient{grad, problem.lambda_man / divisor};

  std::vector<BlockSums> parts(groups.size());
  const auto compute = [&](int64_t group, const ThreadPool& threads) {
    const TaskBlock block{z, problem.reference, groups.rows(group), groups.count(group)};
    parts[group] = prefers_pairs(block.count, z.cols) ? sums_by_pairs(block, gradient, threads)
                                                      : sums_by_moments(block, gradient, threads);
  };
  // A block that would unbalance the threads gets them all. The others get one each.
  std::vector<int64_t> small;
  double small_flops = 0;
  for (int64_t group = 0; group < groups.size(); ++group) {
    const int64_t count = groups.count(group);
    const double cost = block_flops(count, z.cols);
    if (prefers_host_product(pool, count, count, z.cols)) {
      compute(group, pool);
    } else if (cost > 0.6 * flops / pool.threads && cost > 4 * kFlopsPerWorker * pool.threads) {
      compute(group, with_own_tiles(pool));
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
