// Just enough of CUDA to compile csrc/cuda with a host compiler and execute it: one fibre for each
// thread, one block at a time. Only one host thread may use it at once.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cuda/kernels.h"

namespace host {

enum class Order { forward, reverse, random };

struct Launch {
  std::string kernel;
  int blocks, threads;
  size_t shared_bytes;
  // Counted as it runs, and summed over its blocks.
  int64_t barriers = 0;
  int64_t multiply_adds = 0;
  int busy_blocks = 0;  // those with a multiply-add
};

extern int64_t multiply_adds;
// What the device reports as its fault, unless this is empty.
extern std::string fault;

// Filled with 0xff, which reads as NaN or as -1. A write just outside it is caught.
class PoisonedMemory {
 public:
  explicit PoisonedMemory(size_t bytes);
  void* data() const;
  void check_guards() const;

 private:
  size_t bytes_;
  std::unique_ptr<unsigned char[]> block_;
};

// Runs each launch as it is enqueued. Throws std::runtime_error for what a GPU would not survive.
class Stream {
 public:
  Stream(Order order, unsigned seed) : order(order), seed(seed) {}

  template <class Problem>
  void run(const Problem& problem) {
    std::vector<PoisonedMemory> scratch;
    camels::cuda::run(problem, {this, [&](size_t bytes) {
                                  scratch_bytes += bytes;
                                  return scratch.emplace_back(bytes).data();
                                }});
    for (const PoisonedMemory& memory : scratch) memory.check_guards();
  }

  void execute(Launch launch, const std::function<void()>& kernel);

  const Order order;
  const unsigned seed;
  std::vector<Launch> launches;
  size_t scratch_bytes = 0;
};

void* block_shared_memory();
void wait_for_block(int line);
uint64_t exchange_in_warp(unsigned mask, uint64_t value, int distance, int line);

}  // namespace host

#define __global__
#define __device__
#define __launch_bounds__(...)
#define CAMELS_UNROLLED
#define CAMELS_UNROLLED_BY_FOUR
#define CAMELS_NOT_UNROLLED
#define CAMELS_OUT_OF_LINE
#define __syncthreads() host::wait_for_block(__LINE__)
#define __syncwarp() host::exchange_in_warp(0xffffffff, 0, 0, __LINE__)

struct Dimension {
  unsigned x;
};
extern Dimension threadIdx, blockIdx, blockDim, gridDim;

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = host::exchange_in_warp(mask, bits, distance, line);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline double rsqrt(double value) {
  return 1 / std::sqrt(value);
}

namespace camels::cuda {

inline void* shared_memory() {
  return host::block_shared_memory();
}

template <class T>
T multiply_add(T a, T b, T c) {
  ++host::multiply_adds;
  return a * b + c;
}

template <class T>
T rounded_product(T a, T b) {
  return a * b;
}

inline const char* device_fault(int) {
  return host::fault.empty() ? nullptr : host::fault.c_str();
}

template <class Arguments>
void launch_kernel(const char* name, void (*kernel)(Arguments), int blocks, int threads,
                   size_t shared_bytes, void* stream, const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096, "more than a kernel may be passed");
  static_cast<host::Stream*>(stream)->execute({name, blocks, threads, shared_bytes},
                                              [&] { kernel(arguments); });
}

}  // namespace camels::cuda
