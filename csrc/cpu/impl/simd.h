// Vectors, padded scratch matrices and loops over one padded row.
#pragma once

namespace camels::cpu::CAMELS_ISA {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
constexpr int64_t kCacheLine = 64;

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
  typedef T unaligned __attribute__((vector_size(Bytes), aligned(sizeof(T)), may_alias));
};

template <class T>
using Vec = typename VectorOf<T, CAMELS_VECTOR_BYTES>::type;

template <class T>
constexpr int64_t kLanes = CAMELS_VECTOR_BYTES / sizeof(T);

template <class T>
CAMELS_INLINE Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T, CAMELS_VECTOR_BYTES>::unaligned*>(from);
}

template <class T>
CAMELS_INLINE void store(T* to, Vec<T> value) {
  *reinterpret_cast<typename VectorOf<T, CAMELS_VECTOR_BYTES>::unaligned*>(to) = value;
}

template <class T>
CAMELS_INLINE Vec<T> absolute(Vec<T> value) {
  return value > -value ? value : -value;
}

// Rounds each lane to T.
template <class T>
CAMELS_INLINE void store_as(T* to, Vec<double> value) {
  using Rounded = VectorOf<T, kLanes<double> * sizeof(T)>;
  *reinterpret_cast<typename Rounded::unaligned*>(to) =
      __builtin_convertvector(value, typename Rounded::type);
}

template <class T, int Bytes = CAMELS_VECTOR_BYTES>
CAMELS_INLINE T sum_lanes(typename VectorOf<T, Bytes>::type value) {
  if constexpr (Bytes == 2 * sizeof(T)) {
    return value[0] + value[1];
  } else {
    const union {
      typename VectorOf<T, Bytes>::type whole;
      typename VectorOf<T, Bytes / 2>::type half[2];
    } parts{value};
    return sum_lanes<T, Bytes / 2>(parts.half[0] + parts.half[1]);
  }
}

constexpr int64_t ceil_div(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}

constexpr int64_t round_up(int64_t count, int64_t step) {
  return ceil_div(count, step) * step;
}

// Rows of scratch are zero-padded to this length, so that no loop over one has a tail.
template <class T>
constexpr int64_t padded(int64_t count) {
  return round_up(count, kCacheLine / sizeof(T));
}

template <class T>
struct Rows {
  T* data;
  int64_t stride;
};

// An uninitialised row-major scratch matrix.
template <class T>
class Panel {
 public:
  Panel(int64_t rows, int64_t cols)
      : width(padded<T>(cols)),
        // An odd number of lines, so that a column spreads over all of the cache's sets.
        stride((width / kLine | 1) * kLine),
        storage_(new T[rows * stride + kLine]) {
    const auto misalignment = reinterpret_cast<uintptr_t>(storage_.get()) % kCacheLine;
    data_ = storage_.get() + (kCacheLine - misalignment) / sizeof(T);
  }

  T* operator[](int64_t row) { return data_ + row * stride; }
  const T* operator[](int64_t row) const { return data_ + row * stride; }

  const int64_t width;
  const int64_t stride;

 private:
  static constexpr int64_t kLine = kCacheLine / sizeof(T);
  std::unique_ptr<T[]> storage_;
  T* data_;
};

template <class T>
CAMELS_INLINE T dot(const T* a, const T* b, int64_t width) {
  constexpr int64_t lanes = kLanes<T>;
  Vec<T> sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * lanes <= width; i += 4 * lanes) {
    CAMELS_UNROLL
    for (int v = 0; v < 4; ++v) sums[v] += load(a + i + v * lanes) * load(b + i + v * lanes);
  }
  for (; i < width; i += lanes) sums[0] += load(a + i) * load(b + i);
  return sum_lanes<T>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class T>
CAMELS_INLINE void add_scaled(T* to, T factor, const T* from, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes<T>) {
    store(to + i, load(to + i) + factor * load(from + i));
  }
}

template <class T>
CAMELS_INLINE void scale(T* to, T factor, const T* from, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes<T>) store(to + i, factor * load(from + i));
}

}  // namespace camels::cpu::CAMELS_ISA
