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
      switch (part.type) {
        case Float::f16:
          return write_narrow<Half>(start, count, quad);
        case Float::bf16:
          return write_narrow<BFloat16>(start, count, quad);
        case Float::f32:
          return store_up_to(count, static_cast<float*>(part.scaled) + start, convert<float>(quad));
        default:
          store_up_to(count, static_cast<double*>(part.scaled) + start, convert<double>(quad));
      }
    });
  }

  template <class Narrow>
  __device__ void write_narrow(int64_t start, int64_t count, Quad<T> quad) const {
    Narrow* out = static_cast<Narrow*>(part.scaled) + start;
    CAMELS_UNROLLED
    for (int i = 0; i < kQuad; ++i) {
      if (i < count) out[i] = Narrow(static_cast<float>(quad[i]));
    }
  }
};

}  // namespace camels::cuda
