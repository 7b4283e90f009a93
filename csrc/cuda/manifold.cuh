// The manifold term. Short tasks go through their pairs, here, and tall ones through moments.cuh.
#pragma once

#include "moments.cuh"
#include "products.cuh"

namespace camels::cuda {

// C = ME' + EM', masked to the pairs of different rows within one short task.
template <class T>
struct ShortPairs {
  ReplayRows<T> replay;
  RowMajor<T> gradient;
  bool per_pair = false;

  CAMELS_ANYWHERE int64_t rows() const { return replay.packed.rows; }
  CAMELS_ANYWHERE int64_t depth() const { return replay.packed.width; }
  int64_t most_partners() const { return std::min(rows(), kTile + 2 * replay.tall_from); }

  // A tall task is longer than a tile, so it can only stand at either end of one.
  __device__ Range partners(Range tile) const {
    const Range first = replay.sorted[tile.begin].group, last = replay.sorted[tile.end - 1].group;
    return {replay.is_tall(first) ? first.end : first.begin,
            replay.is_tall(last) ? last.begin : last.end};
  }

  __device__ Quad<T> left(int64_t place, int64_t k) const {
    return load(replay.at_place(place) + k);
  }

  __device__ Quad<T> right(int64_t partner, int64_t k) const {
    return load(replay.at_place(partner) + (k ^ kQuad));  // E's quad for M's, and M's for E's
  }

  __device__ Quad<T> mask(int64_t place, int64_t partner, Quad<T> quad) const {
    const Range group = replay.sorted[place].group;
    const bool is_short = !replay.is_tall(group);
    return make_quad([&](int j) {
      return is_short && group.contains(partner + j) && partner + j != place ? quad[j] : T{0};
    });
  }

  __device__ Quad<T> target(int64_t partner, int64_t col) const {
    return replay.unit(replay.at_place(partner), col);
  }

  // Moments count a row's entry on the diagonal and pairs do not, so this adds or removes it to
  // suit the reduction. A NaN passes through a factor of zero too. The rows' counts add up to the
  // number of pairs, or to m squared.
  __device__ Tally tally(int64_t place) const {
    const Member& member = replay.sorted[place];
    const int wanted = !per_pair, counted = replay.is_tall(member.group);
    return {(wanted - counted) * replay.diagonal[member.row],
            static_cast<double>(per_pair ? member.group.size() - 1 : rows())};
  }

  __device__ int64_t row_at(int64_t place) const { return replay.sorted[place].row; }
};

// Four times the width is past the point where moments need fewer multiply-adds, but pairs fill the
// card sooner and never need the redo. Among very many rows the limit rises, so that the slots of
// the moments take little memory.
inline int64_t tall_task_rows(const Matrix& z) {
  const int64_t width = round_up(z.cols, kTile);
  return std::clamp(round_up(z.rows / kMaxBlocks, kTile), 4 * width, 16 * width);
}

// Default-constructed, the term is off, and none of its jobs has a block.
template <class T>
struct ManifoldTerm {
  double weight = 0;
  Products<T, ShortPairs<T>> pairs;
  Moments<T> moments;

  // Unweighted, for every lane of a warp.
  __device__ double value() const {
    const Tally tally = pairs.total();
    return tally.poison() * fmax(tally.squares + moments.total(), 0.0) / tally.divisor();
  }
};

// The jobs that read the inputs.
template <class T>
struct ManifoldInputs {
  SortRuns sort;
  PackReplayRows<T> pack;

  ManifoldInputs() = default;

  ManifoldInputs(const LossProblem& problem, const Device& device) {
    const Matrix& z = problem.replay;
    sort = {problem.task_ids, z.rows, device.scratch<Member>(z.rows)};
    pack.z = z;
    pack.reference = problem.reference;
    pack.rows.packed = scratch_matrix<T>(z.rows, 2 * round_up(z.cols, kQuad), device);
    pack.rows.inverse_lengths = device.scratch<double>(z.rows);
    pack.rows.diagonal = device.scratch<float>(z.rows);
    pack.rows.tall_from = tall_task_rows(z);
  }
};

// Follows the launch of the inputs' jobs, and completes the sort.
template <class T>
ManifoldTerm<T> plan_manifold(const LossProblem& problem, const ManifoldInputs<T>& inputs,
                              const Device& device) {
  ReplayRows<T> rows = inputs.pack.rows;
  rows.sorted = enqueue_merges(inputs.sort, device);
  const RowMajor<T> gradient = gradient_matrix<T>(problem.grad_replay, problem.replay);
  return {problem.lambda_man,
          {ShortPairs<T>{rows, gradient, problem.per_pair}, device},
          {rows, gradient, device}};
}

template <class T>
struct FinishManifold {
  static constexpr size_t kSharedBytes = 0;

  ManifoldTerm<T> term;

  CAMELS_ANYWHERE int blocks() const { return blocks_for(term.pairs.term.gradient.rows, kWarps); }

  __device__ void run(int block) const {
    const ReplayRows<T>& replay = term.pairs.term.replay;
    const RowMajor<T>& gradient = term.pairs.term.gradient;
    const Tally tally = term.pairs.total();
    const double factor = 4 * term.weight * tally.poison() / tally.divisor();
    for_each_by_warp(gradient.rows, block, blocks(), [&](int64_t row) {
      const auto unit = [&](int64_t col) { return replay.unit(replay.packed[row], col); };
      finish_row_gradient(gradient[row], gradient.width, unit,
                          factor * replay.inverse_lengths[row]);
    });
  }
};

}  // namespace camels::cuda
