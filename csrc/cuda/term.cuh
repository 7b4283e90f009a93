// Both loss terms, which have one form: with C = left right', the term is the sum of C's squares,
// and its gradient for the unit rows lies along C times the leading D columns of `right`.
//
//   orthogonality  left = Z       right = Q
//   manifold       left = [E R]   right = [Z E]   with E = Z - R, and C masked by task
//
// EZ' + RE' is ZZ' - RR', with a rounding error that shrinks with E. C exists one tile at a time.
// The anchor term, the mean of E's squared rows, rides with the manifold term.
#pragma once

#include "grouping.cuh"

namespace camels::cuda {

struct Sums {
  double squares;
  double pairs;
  double anchor;
};

// Unweighted.
struct Values {
  double term = 0;
  double anchor = 0;
};

template <class T>
struct Term {
  int64_t rows = 0;
  int64_t cols = 0;
  T* gradient = nullptr;
  int blocks = 0;  // none for a term that is off; the fields below are then unset

  T* unit = nullptr;  // Z, at the start of rows that are `stride` apart
  double* inverse = nullptr;
  const T* left = nullptr;
  const T* right = nullptr;
  int64_t right_rows = 0;
  int64_t stride = 0;
  int64_t depth = 0;
  const Member* sorted = nullptr;  // the manifold term's rows, in order of task
  bool per_pair = false;
  double divisor = 1;  // unless per_pair
  double weight = 0;   // with none, C is not formed
  double anchor_weight = 0;
  double gradient_factor = 0;
  Sums* sums = nullptr;  // one for each block
};

constexpr int kTile = 32;
constexpr int kChunk = 64;
// The block is a square of threads, and a thread owns entries this far apart.
constexpr int kSide = 16;
constexpr int kOwned = kTile / kSide;
static_assert(kSide * kSide == kThreads);

// The odd row lengths spread a column over the banks.
template <class T>
struct Tiles {
  Sums warp_sums[kThreads / kWarp];
  T left[kTile][kChunk + 1];
  T right[kTile][kChunk + 1];
  T products[kTile][kTile + 1];
};
static_assert(sizeof(Tiles<double>) <= kMaxSharedBytes);

// Up to kTile places, in the order of `sorted` where there is one.
struct Range {
  int64_t begin;
  int count;
};

template <class T>
__device__ int64_t row_at(const Term<T>& term, int64_t place) {
  return term.sorted == nullptr ? place : term.sorted[place].row;
}

// Copies `width` columns of the range's rows, and zeroes the rest of the tile.
template <class T>
__device__ void load_tile(const Term<T>& term, const T* from, Range range, int width,
                          T (*tile)[kChunk + 1]) {
  const int k = threadIdx.x % kChunk;
  for (int i = threadIdx.x / kChunk; i < kTile; i += kThreads / kChunk) {
    const bool inside = i < range.count && k < width;
    tile[i][k] = inside ? from[row_at(term, range.begin + i) * term.stride + k] : 0;
  }
}

// Leaves a tile of C in `tiles.products`, and adds this thread's entries to `sums`.
template <class T>
__device__ void multiply_tile(const Term<T>& term, Range mine, Range others, Tiles<T>& tiles,
                              Sums& sums) {
  const int y = threadIdx.x / kSide, x = threadIdx.x % kSide;
  T products[kOwned][kOwned] = {};
  for (int64_t start = 0; start < term.depth; start += kChunk) {
    const int width = static_cast<int>(least(kChunk, term.depth - start));
    load_tile(term, term.left + start, mine, width, tiles.left);
    load_tile(term, term.right + start, others, width, tiles.right);
    __syncthreads();  // both tiles are loaded
    for (int k = 0; k < width; ++k) {
      for (int p = 0; p < kOwned; ++p) {
        for (int q = 0; q < kOwned; ++q) {
          products[p][q] += tiles.left[y + p * kSide][k] * tiles.right[x + q * kSide][k];
        }
      }
    }
    __syncthreads();  // and may be replaced
  }
  T squares = 0;
  int pairs = 0;
  for (int p = 0; p < kOwned; ++p) {
    for (int q = 0; q < kOwned; ++q) {
      const int i = y + p * kSide, j = x + q * kSide;
      const int64_t a = mine.begin + i, b = others.begin + j;
      const bool counts = i < mine.count && j < others.count &&
                          (term.sorted == nullptr || term.sorted[a].task == term.sorted[b].task);
      // Times zero, not skipped: the diagonal is where a row with no partner shows its NaN.
      const T product = counts ? products[p][q] * (term.per_pair && a == b ? 0 : 1) : 0;
      tiles.products[i][j] = product;
      squares += product * product;
      pairs += counts && a != b;
    }
  }
  sums.squares += squares;
  sums.pairs += pairs;
}

// Adds the tile of C times its rows of `right` to the gradient. An entry always has the same owner.
template <class T>
__device__ void accumulate_gradient(const Term<T>& term, Range mine, Range others, bool first,
                                    Tiles<T>& tiles) {
  constexpr int kColumns = kChunk / kSide;
  const int y = threadIdx.x / kSide, x = threadIdx.x % kSide;
  for (int64_t start = 0; start < term.cols; start += kChunk) {
    const int width = static_cast<int>(least(kChunk, term.cols - start));
    load_tile(term, term.right + start, others, width, tiles.right);
    __syncthreads();  // the products and the rows are there
    T sums[kOwned][kColumns] = {};
    for (int j = 0; j < others.count; ++j) {
      for (int p = 0; p < kOwned; ++p) {
        for (int q = 0; q < kColumns; ++q) {
          sums[p][q] += tiles.products[y + p * kSide][j] * tiles.right[j][x + q * kSide];
        }
      }
    }
    for (int p = 0; p < kOwned; ++p) {
      if (y + p * kSide >= mine.count) continue;
      T* out = term.gradient + row_at(term, mine.begin + y + p * kSide) * term.cols + start;
      for (int q = 0; q < kColumns; ++q) {
        const int k = x + q * kSide;
        if (k < width) out[k] = first ? sums[p][q] : out[k] + sums[p][q];
      }
    }
    __syncthreads();  // the rows may be replaced
  }
}

// Adds this thread's share of E's squares in some rows, whatever their order.
template <class T>
__device__ void add_anchor_squares(const Term<T>& term, Range rows, Sums& sums) {
  for (int i = threadIdx.x / kWarp; i < rows.count; i += kThreads / kWarp) {
    const T* change = term.left + (rows.begin + i) * term.stride;
    T squares = 0;
    for (int64_t k = lane(); k < term.cols; k += kWarp) squares += change[k] * change[k];
    sums.anchor += squares;
  }
}

template <class T>
__device__ void compute_term(const Term<T>& term, int block) {
  Tiles<T>& tiles = *static_cast<Tiles<T>*>(shared_memory());
  Sums sums{0, 0, 0};
  for (int64_t top = int64_t{block} * kTile; top < term.rows; top += int64_t{term.blocks} * kTile) {
    const Range mine{top, static_cast<int>(least(kTile, term.rows - top))};
    if (term.anchor_weight != 0) add_anchor_squares(term, mine, sums);
    if (term.weight == 0) continue;
    int64_t begin = 0, end = term.right_rows;
    if (term.sorted != nullptr) {  // only the tasks of these rows
      const int64_t last = top + mine.count - 1;
      begin = find_task(term.sorted, 0, top, term.sorted[top].task, false);
      end = find_task(term.sorted, last, end, term.sorted[last].task, true);
    }
    for (int64_t start = begin; start < end; start += kTile) {
      const Range others{start, static_cast<int>(least(kTile, end - start))};
      multiply_tile(term, mine, others, tiles, sums);
      if (term.gradient != nullptr) accumulate_gradient(term, mine, others, start == begin, tiles);
    }
  }
  sums = {warp_sum(sums.squares), warp_sum(sums.pairs), warp_sum(sums.anchor)};
  if (lane() == 0) tiles.warp_sums[threadIdx.x / kWarp] = sums;
  __syncthreads();  // every warp's sums are there
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kThreads / kWarp; ++warp) {
    sums.squares += tiles.warp_sums[warp].squares;
    sums.pairs += tiles.warp_sums[warp].pairs;
    sums.anchor += tiles.warp_sums[warp].anchor;
  }
  term.sums[block] = sums;
}

// Each warp adds up the blocks' sums for itself, then finishes some rows of the gradient: the part
// along the row drops out, and the weights go in.
template <class T>
__device__ Values finish_term(const Term<T>& term, Warps warps) {
  if (warps.index > 0 && (warps.index >= term.rows || term.gradient == nullptr)) return {};
  Sums sums{0, 0, 0};
  for (int block = lane(); block < term.blocks; block += kWarp) {
    sums.squares += term.sums[block].squares;
    sums.pairs += term.sums[block].pairs;
    sums.anchor += term.sums[block].anchor;
  }
  const double squares = warp_sum(sums.squares), anchor = warp_sum(sums.anchor);
  const double divisor = term.per_pair ? fmax(warp_sum(sums.pairs), 1.0) : term.divisor;
  const double poison = squares + anchor < INFINITY ? 1 : NAN;
  const double weight = poison * term.weight * term.gradient_factor / divisor;

  for (int64_t row = warps.index; term.gradient != nullptr && row < term.rows; row += warps.count) {
    T* gradient = term.gradient + row * term.cols;
    if (term.blocks == 0) {
      for (int64_t k = lane(); k < term.cols; k += kWarp) gradient[k] = 0;
      continue;
    }
    const T *unit = term.unit + row * term.stride, *change = unit + term.cols;
    const T factor = static_cast<T>(weight * term.inverse[row]);
    const T pull = static_cast<T>(poison * 2 * term.anchor_weight / term.rows * term.inverse[row]);
    T radial = 0;
    for (int64_t k = lane(); k < term.cols; k += kWarp) {
      gradient[k] = (term.weight == 0 ? 0 : factor * gradient[k]) +
                    (term.anchor_weight == 0 ? 0 : pull * change[k]);
      radial += gradient[k] * unit[k];
    }
    radial = warp_sum(radial);
    for (int64_t k = lane(); k < term.cols; k += kWarp) gradient[k] -= radial * unit[k];
  }
  return {term.weight == 0 ? 0 : poison * squares / divisor,
          term.anchor_weight == 0 ? 0 : poison * anchor / term.rows};
}

}  // namespace camels::cuda
