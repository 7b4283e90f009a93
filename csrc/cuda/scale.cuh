// Backward: a saved gradient times the loss's own, rounded to the type of its input.
#pragma once

#include "rows.cuh"

namespace camels::cuda {

template <class T>
struct ScaleGradient {
  static constexpr size_t kSharedBytes = 0;

  ScaleProblem::Part part;
  const T* scale;

  CAMELS_ANYWHERE int blocks() const { return blocks_for(part.count, kQuad * kThreads); }

  __device__ void run(int block) const {
    const T factor = *scale;
    for_each_by_thread(ceil_div(part.count, kQuad), block, blocks(), [&](int64_t index) {
      const int64_t start = index * kQuad, count = part.count - start;
      const Quad<T> quad = factor * load_up_to(count, static_cast<const T*>(part.saved) + start);
      write_quad(part.scaled, part.type, start, count, quad);
    });
  }
};

}  // namespace camels::cuda
