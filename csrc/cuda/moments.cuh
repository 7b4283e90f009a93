// The manifold term of tall tasks, through the second moments X'X of the packed rows X = [M E].
// Its cost is linear in the rows.
//
//   |ME' + EM'|^2 = 2 (<M'M, E'E> + <M'E, E'M>)        (ME' + EM') Z = M (E'Z) + E (M'Z)
//
// Only the device knows the tasks' sizes, so the work is laid out in slots: one for every `tall`
// places of the sorted order. A slot belongs to the task at its first place, which gives each tall
// task one or more. A slot sums a fixed chunk of rows, and a task's first slot takes its totals.
#pragma once

#include "replay_rows.cuh"
#include "tile.cuh"

namespace camels::cuda {

// Of a task's squared entries, and of the absolute values of what was added to get them.
struct MomentSums {
  double squares;
  double magnitude;
};

struct TallTask {
  double squares;
  bool cancels;
};

template <class T>
struct Moments {
  ReplayRows<T> rows;
  RowMajor<T> gradient;
  int slots = 0;
  int parts = 0;  // the blocks that share the entries of one task's moments
  double* storage = nullptr;
  MomentSums* sums = nullptr;  // for each slot and part
  TallTask* tasks = nullptr;   // for each slot, and zero where it is no tall task's first

  Moments() = default;

  Moments(const ReplayRows<T>& rows, RowMajor<T> gradient, const Device& device)
      : rows(rows), gradient(gradient) {
    if (rows.packed.rows < rows.tall_from) return;
    slots = static_cast<int>(ceil_div(rows.packed.rows, rows.tall_from));
    parts = blocks_for(packed_width() * packed_width() / 4, kThreads, kFullCard);
    storage = device.scratch<double>(slots * packed_width() * packed_width());
    sums = device.scratch<MomentSums>(int64_t{slots} * parts);
    tasks = device.scratch<TallTask>(slots);
  }

  CAMELS_ANYWHERE int64_t packed_width() const { return rows.packed.width; }

  __device__ Range group_of(int slot) const { return rows.sorted[slot * rows.tall_from].group; }

  __device__ Range slots_of(Range group) const {
    return {ceil_div(group.begin, rows.tall_from), ceil_div(group.end, rows.tall_from)};
  }

  // For every lane of a warp, once the passes have run.
  __device__ double total() const {
    return warp_sum_of(slots, [&](int64_t slot) { return tasks[slot].squares; });
  }
};

// One pass over the tall tasks, with its sums in the type Sum. Near a large rotation of R, the loss
// is a small difference of large products. A pass in double then redoes the tasks that cancel.
template <class T, class Sum>
struct MomentsPass : Moments<T> {
  static constexpr bool kIsRedo = !std::is_same_v<T, Sum>;

  __device__ bool handles(Range group) const {
    if (!this->rows.is_tall(group)) return false;
    return !kIsRedo || this->tasks[this->slots_of(group).begin].cancels;
  }

  __device__ bool handles_first_slot(int slot) const {
    const Range group = this->group_of(slot);
    return this->slots_of(group).begin == slot && handles(group);
  }

  __device__ RowMajor<Sum> matrix(int64_t slot) const {
    const int64_t size = this->packed_width();
    return {reinterpret_cast<Sum*>(this->storage + slot * size * size), size, size};
  }
};

template <class T, class Sum>
struct AccumulateMoments : MomentsPass<T, Sum> {
  static constexpr size_t kSharedBytes = sizeof(Stages<Sum>);
  // Sums restart after this many rows, which bounds their rounding error.
  static constexpr int64_t kRowsPerSum = 128;

  CAMELS_ANYWHERE int blocks() const {
    return this->slots * UpperTile::count(this->packed_width());
  }

  __device__ void run(int block) const {
    const ReplayRows<T>& rows = this->rows;
    const int tiles = UpperTile::count(this->packed_width()), slot = block / tiles;
    const Range group = this->group_of(slot);
    if (!this->handles(group)) return;
    Range chunk = Range{0, group.end}.part(slot, rows.tall_from);
    if (slot == this->slots_of(group).begin) chunk.begin = group.begin;

    const UpperTile tile(this->packed_width(), block % tiles);
    const auto columns = [&](Range cols) {
      return across_depth(cols, [&rows, first = cols.begin](int i, int64_t place) {
        return load(rows.at_place(place) + first + i);
      });
    };
    const auto sum_over = [&](Range places) {
      return multiply<Sum>(columns(tile.rows), columns(tile.cols), places);
    };
    if constexpr (std::is_same_v<Sum, double>) {
      tile.write(sum_over(chunk), this->matrix(slot));
    } else {
      Patch<Sum> total;
      for (int64_t step = 0; step * kRowsPerSum < chunk.size(); ++step) {
        const Patch<Sum> patch = sum_over(chunk.part(step, kRowsPerSum));
        CAMELS_UNROLLED
        for (int i = 0; i < kQuad; ++i) total.rows[i] = total.rows[i] + patch.rows[i];
      }
      tile.write(total, this->matrix(slot));
    }
  }
};

// Adds up a task's slots in double. A thread owns one entry of all four D x D moments, and leaves
// E'Z and M'Z in the first slot, in the places of M'M and E'M.
template <class T, class Sum>
struct ReduceMoments : MomentsPass<T, Sum> {
  static constexpr size_t kSharedBytes = kBlockSumBytes;

  CAMELS_ANYWHERE int blocks() const { return this->slots * this->parts; }

  __device__ void run(int block) const {
    const int first = block / this->parts;
    if (!this->handles_first_slot(first)) return;
    const Range slots = this->slots_of(this->group_of(first));
    const int64_t cols = this->packed_width() / 2;
    double squares = 0, magnitude = 0;
    for_each_by_thread(cols * cols, block % this->parts, this->parts, [&](int64_t entry) {
      const int64_t i = ReplayRows<T>::mean_at(entry / cols);
      const int64_t j = ReplayRows<T>::mean_at(entry % cols);
      double mm = 0, me = 0, em = 0, ee = 0;
      CAMELS_UNROLLED_BY_FOUR
      for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
        const RowMajor<Sum> moments = this->matrix(slot);
        mm += moments[i][j];
        me += moments[i][j + kQuad];
        em += moments[i + kQuad][j];
        ee += moments[i + kQuad][j + kQuad];
      }
      squares += 2 * (mm * ee + me * em);
      magnitude += 2 * (fabs(mm * ee) + fabs(me * em));
      const RowMajor<Sum> weights = this->matrix(first);
      weights[i][j] = static_cast<Sum>(em + ee / 2);
      weights[i + kQuad][j] = static_cast<Sum>(mm + me / 2);
    });
    const MomentSums sums{block_sum(squares), block_sum(magnitude)};
    if (threadIdx.x == 0) this->sums[block] = sums;
  }
};

// A warp for each slot: the task's value, and whether it needs the redo.
template <class T, class Sum>
struct JudgeMoments : MomentsPass<T, Sum> {
  static constexpr size_t kSharedBytes = 0;

  CAMELS_ANYWHERE int blocks() const { return blocks_for(this->slots, kWarps); }

  __device__ void run(int block) const {
    for_each_by_warp(this->slots, block, blocks(), [&](int64_t slot) {
      TallTask task{0, false};
      if (this->handles_first_slot(slot)) {
        const MomentSums* sums = this->sums + slot * this->parts;
        task.squares = warp_sum_of(this->parts, [&](int64_t i) { return sums[i].squares; });
        const double size = warp_sum_of(this->parts, [&](int64_t i) { return sums[i].magnitude; });
        task.cancels = std::is_same_v<Sum, float> && task.squares < size / kMaxCancellation;
      } else if (this->kIsRedo) {
        return;
      }
      if (lane() != 0) return;
      this->tasks[slot].squares = task.squares;
      if (!this->kIsRedo) this->tasks[slot].cancels = task.cancels;
    });
  }
};

// A tile of places holds rows of at most two tall tasks: those of its first and last places.
template <class T, class Sum>
struct ApplyMoments : MomentsPass<T, Sum> {
  static constexpr size_t kSharedBytes = sizeof(Stages<Sum>);

  CAMELS_ANYWHERE int col_tiles() const { return int(ceil_div(this->gradient.width, kTile)); }

  CAMELS_ANYWHERE int blocks() const {
    return this->slots == 0 ? 0 : int(ceil_div(this->gradient.rows, kTile)) * col_tiles();
  }

  __device__ void run(int block) const {
    const ReplayRows<T>& rows = this->rows;
    const Range tile = Range{0, rows.packed.rows}.part(block / col_tiles(), kTile);
    const Range cols = Range{0, this->gradient.width}.part(block % col_tiles(), kTile);
    const int64_t last_begin = rows.sorted[tile.end - 1].group.begin;
    for (int64_t begin = tile.begin;; begin = last_begin) {
      const Range group = rows.sorted[begin].group;
      if (this->handles(group)) apply(group, {begin, least(group.end, tile.end)}, cols);
      if (begin >= last_begin) return;
    }
  }

  __device__ void apply(Range group, Range places, Range cols) const {
    const ReplayRows<T>& rows = this->rows;
    const int64_t first = this->slots_of(group).begin;
    if (!this->kIsRedo && this->tasks[first].cancels) return;
    const RowMajor<Sum> weights = this->matrix(first);
    const Patch<Sum> patch = multiply<Sum>(
        along_depth(places,
                    [&](int i, int64_t k) { return load(rows.at_place(places.begin + i) + k); }),
        across_depth(cols,
                     [&](int j, int64_t k) { return load(weights[k] + 2 * (cols.begin + j)); }),
        {0, this->packed_width()});
    patch.for_each(places, cols, [&](int64_t place, int64_t col, Quad<Sum> quad) {
      store_up_to(cols.end - col, this->gradient[rows.sorted[place].row] + col, convert<T>(quad));
    });
  }
};

template <class T, class Sum>
void enqueue_moments_pass(const MomentsPass<T, Sum>& pass, const Device& device) {
  launch("accumulate_moments", device, AccumulateMoments<T, Sum>{pass});
  launch("reduce_moments", device, ReduceMoments<T, Sum>{pass});
  launch("judge_moments", device, JudgeMoments<T, Sum>{pass});
  launch("apply_moments", device, ApplyMoments<T, Sum>{pass});
}

// The redo is always launched. Where no task cancels, its blocks leave at once.
template <class T>
void enqueue_moments(const Moments<T>& moments, const Device& device) {
  enqueue_moments_pass(MomentsPass<T, T>{moments}, device);
  if constexpr (std::is_same_v<T, float>) {
    enqueue_moments_pass(MomentsPass<T, double>{moments}, device);
  }
}

}  // namespace camels::cuda
