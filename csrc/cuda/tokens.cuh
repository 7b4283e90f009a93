// Sharing tokens between warps.
#pragma once

#include "rows.cuh"

namespace camels::cuda {

struct TokenPlace {
  int64_t index;  // among the tokens of all samples
  int64_t sample;
  int64_t token;
};

// Calls `body(place)` for each token of this block, with a warp for each.
template <class Body>
__device__ void for_each_token(const Tokens& z, int block, int blocks, const Body& body) {
  for_each_by_warp(z.count(), block, blocks, [&](int64_t index) {
    body(TokenPlace{index, index / z.length(), index % z.length()});
  });
}

// Contiguous rows of any float type.
struct OutputRows {
  void* data;
  Float type;
  int64_t cols;

  template <class T>
  __device__ void write(int64_t row, int64_t col, Quad<T> quad) const {
    write_quad(data, type, row * cols + col, cols - col, quad);
  }

  // For a whole warp.
  __device__ void clear(int64_t row) const {
    for_each_quad(cols, [&](int64_t col) { write(row, col, Quad<float>{}); });
  }
};

}  // namespace camels::cuda
