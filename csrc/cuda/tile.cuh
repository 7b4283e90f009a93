// One 64 x 64 tile of a matrix product for each block, and 4 x 4 of it in each thread's registers.
#pragma once

#include "quad.cuh"

namespace camels::cuda {

constexpr int kTile = 64;
// The terms of the sum that are staged at once: a quad of each factor for each thread.
constexpr int kStage = 16;
static_assert(kTile * kStage == kQuad * kThreads && kTile * kTile == kQuad * kQuad * kThreads);

// The factors come as lines, one for each row or column of the tile. `read` is asked only for quads
// that start within `lines` and within the depth, and must pad the rest of a quad with zeros.

// read(line, k) gives terms k to k + 3 of one line.
template <class Read>
struct AlongDepth {
  int lines;
  Read read;

  __device__ static int line() { return threadIdx.x / (kStage / kQuad); }
  __device__ static int term() { return threadIdx.x % (kStage / kQuad) * kQuad; }

  template <class T, int Width>
  __device__ static void stage(T (*staged)[Width], Quad<T> quad) {
    CAMELS_UNROLLED
    for (int i = 0; i < kQuad; ++i) staged[term() + i][line()] = quad[i];
  }
};

// read(line, k) gives term k of four neighbouring lines.
template <class Read>
struct AcrossDepth {
  int lines;
  Read read;

  __device__ static int line() { return threadIdx.x % (kTile / kQuad) * kQuad; }
  __device__ static int term() { return threadIdx.x / (kTile / kQuad); }

  template <class T, int Width>
  __device__ static void stage(T (*staged)[Width], Quad<T> quad) {
    store(staged[term()] + line(), quad);
  }
};

template <class Read>
__device__ AlongDepth<Read> along_depth(Range lines, const Read& read) {
  return {static_cast<int>(lines.size()), read};
}

template <class Read>
__device__ AcrossDepth<Read> across_depth(Range lines, const Read& read) {
  return {static_cast<int>(lines.size()), read};
}

// A thread's share of a tile.
template <class T>
struct Patch {
  Quad<T> rows[kQuad] = {};

  __device__ static int top() { return threadIdx.x / (kTile / kQuad) * kQuad; }
  __device__ static int left() { return threadIdx.x % (kTile / kQuad) * kQuad; }

  // Calls body(row, col, quad) for the quads that start within the tile of those rows and columns.
  template <class Body>
  __device__ void for_each(Range tile_rows, Range tile_cols, const Body& body) const {
    if (left() >= tile_cols.size()) return;
    CAMELS_UNROLLED
    for (int i = 0; i < kQuad; ++i) {
      if (top() + i >= tile_rows.size()) continue;
      body(tile_rows.begin + top() + i, tile_cols.begin + left(), rows[i]);
    }
  }
};

// Two stages, so that one barrier serves each. The extra quad spreads a line over the banks.
template <class T>
struct Stages {
  T left[2][kStage][kTile + kQuad];
  T right[2][kStage][kTile + kQuad];
};

// The sum over k in `depth` of left(i, k) right(j, k). It leaves shared memory free again.
template <class T, class Left, class Right>
__device__ Patch<T> multiply(const Left& left, const Right& right, Range depth) {
  Stages<T>& stages = *static_cast<Stages<T>*>(shared_memory());
  const auto fetch = [&](const auto& factor, int64_t start) {
    const int64_t k = start + factor.term();
    if (factor.line() >= factor.lines || k >= depth.end) return Quad<T>{};
    return convert<T>(factor.read(factor.line(), k));
  };
  Patch<T> patch;
  const bool is_inside = patch.top() < left.lines && patch.left() < right.lines;
  Quad<T> next_left = fetch(left, depth.begin), next_right = fetch(right, depth.begin);
  int side = 0;
  for (int64_t start = depth.begin; start < depth.end; start += kStage, side ^= 1) {
    left.stage(stages.left[side], next_left);
    right.stage(stages.right[side], next_right);
    __syncthreads();
    // These loads are in flight during the arithmetic.
    next_left = fetch(left, start + kStage);
    next_right = fetch(right, start + kStage);
    if (!is_inside) continue;
    CAMELS_UNROLLED
    for (int k = 0; k < kStage; ++k) {
      const Quad<T> down = load(stages.left[side][k] + patch.top());
      const Quad<T> across = load(stages.right[side][k] + patch.left());
      CAMELS_UNROLLED
      for (int i = 0; i < kQuad; ++i) patch.rows[i] = add_scaled(patch.rows[i], down[i], across);
    }
  }
  __syncthreads();
  return patch;
}

// A product with few tiles fills the card by cutting its depth into slices, which are added later.
struct Slices {
  int count = 1;
  int64_t length = 0;

  Slices() = default;

  Slices(int64_t depth, int64_t tiles) {
    constexpr int64_t kShortest = 4 * kStage, kMost = 16;
    const int64_t wanted = std::clamp<int64_t>(kFullCard / tiles, 1, kMost);
    length = std::max(round_up(ceil_div(depth, wanted), kStage), kShortest);
    count = static_cast<int>(ceil_div(depth, length));
  }
};

// The tiles on and above the diagonal of a symmetric matrix.
struct UpperTile {
  Range rows, cols;

  CAMELS_ANYWHERE static int count(int64_t size) {
    const int64_t side = ceil_div(size, kTile);
    return static_cast<int>(side * (side + 1) / 2);
  }

  __device__ UpperTile(int64_t size, int index) {
    int col = 0;
    while (index > col) index -= ++col;
    rows = Range{0, size}.part(index, kTile);
    cols = Range{0, size}.part(col, kTile);
  }

  // Writes the tile and its mirror image, in a square matrix whose size is whole quads.
  template <class T>
  __device__ void write(const Patch<T>& patch, RowMajor<T> matrix) const {
    const auto put = [&](int64_t row, int64_t col, Quad<T> quad) {
      store(matrix[row] + col, quad);
    };
    patch.for_each(rows, cols, put);
    const int64_t top = rows.begin + patch.top(), left = cols.begin + patch.left();
    if (rows.begin == cols.begin || left >= cols.end) return;
    CAMELS_UNROLLED
    for (int j = 0; j < kQuad; ++j) {
      put(left + j, top, make_quad([&](int i) { return patch.rows[i][j]; }));
    }
  }
};

}  // namespace camels::cuda
