// Sharing tokens between the threads, and writing rows of any type.
#pragma once

#include "parallel.h"
#include "rows.h"

namespace camels::cpu::CAMELS_ISA {

struct TokenPlace {
  int64_t index;  // among the tokens of all samples
  int64_t sample;
  int64_t token;
};

// Calls `body(place, scratch)` for each token. Each thread has `scratch_rows` rows of z's width.
template <class T, class Body>
void for_each_token(const Tokens& z, int64_t scratch_rows, const ThreadPool& pool,
                    const Body& body) {
  constexpr int64_t kValuesPerItem = 1 << 16;
  const int64_t count = z.count(), step = ceil_div(kValuesPerItem, z.width() + 1);
  const double flops = scratch_rows * kElementFlops * count * z.width();
  run_workers(pool, ceil_div(count, step), flops, [&](WorkQueue& queue) {
    Panel<T> scratch(scratch_rows, z.width());
    for (int64_t item; queue.take(item);) {
      for (int64_t i = item * step; i < std::min(count, (item + 1) * step); ++i) {
        body(TokenPlace{i, i / z.length(), i % z.length()}, scratch);
      }
    }
  });
}

// Contiguous rows of any float type. The pointer may be null where they hold no value.
struct OutputRows {
  void* data;
  Float type;
  int64_t cols;

  // Writes value(k) in each column k.
  template <class Value>
  CAMELS_INLINE void write(int64_t row, const Value& value) const {
    const int64_t start = row * cols;
    switch (type) {
      case Float::f16:
        return convert(static_cast<Half*>(data) + start, cols, value);
      case Float::bf16:
        return convert(static_cast<BFloat16*>(data) + start, cols, value);
      case Float::f32:
        return convert(static_cast<float*>(data) + start, cols, value);
      case Float::f64:
        return convert(static_cast<double*>(data) + start, cols, value);
    }
  }

  void clear(int64_t row) const {
    const int64_t bytes = cols * bytes_of(type);
    std::fill_n(static_cast<char*>(data) + row * bytes, bytes, 0);
  }

 private:
  // `value` is a copy, so that the compiler knows that the writes leave what it captures alone.
  template <class Out, class Value>
  CAMELS_INLINE static void convert(Out* __restrict out, int64_t count, const Value value) {
    for (int64_t k = 0; k < count; ++k) out[k] = static_cast<Out>(value(k));
  }
};

}  // namespace camels::cpu::CAMELS_ISA
