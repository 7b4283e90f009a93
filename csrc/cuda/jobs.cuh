// Jobs, and the one kernel that runs them.
//
// A job is a struct of named arguments, with a count of `blocks()` and a `run(block)` for each.
// Jobs that do not depend on each other share a launch. The number of blocks follows from the
// shapes and not from the card, and so does the order of every sum.
#pragma once

#include <cmath>
#include <cstdint>

#include "../half.h"
#include "kernels.h"
#include "platform.cuh"

namespace camels::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
// What every architecture grants a block without being asked.
constexpr size_t kMaxSharedBytes = 48 * 1024;
// About one block for each multiprocessor of a large card.
constexpr int64_t kFullCard = 128;
// For jobs that stride over their work.
constexpr int64_t kMaxBlocks = 8 * kFullCard;

CAMELS_ANYWHERE constexpr int64_t least(int64_t a, int64_t b) {
  return a < b ? a : b;
}

CAMELS_ANYWHERE constexpr int64_t ceil_div(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}

CAMELS_ANYWHERE constexpr int64_t round_up(int64_t count, int64_t step) {
  return ceil_div(count, step) * step;
}

CAMELS_ANYWHERE int blocks_for(int64_t items, int64_t per_block, int64_t most = kMaxBlocks) {
  return static_cast<int>(least(ceil_div(items, per_block), most));
}

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  CAMELS_ANYWHERE int64_t size() const { return end - begin; }
  CAMELS_ANYWHERE bool contains(int64_t item) const { return item >= begin && item < end; }

  // The index-th part of `length` items. Past the end, its size is not positive.
  CAMELS_ANYWHERE Range part(int64_t index, int64_t length) const {
    return {begin + index * length, least(begin + (index + 1) * length, end)};
  }
};

__device__ inline int lane() {
  return threadIdx.x % kWarp;
}

__device__ inline int warp() {
  return threadIdx.x / kWarp;
}

// Shares `count` items out over the warps of `blocks` blocks.
template <class Body>
__device__ void for_each_by_warp(int64_t count, int block, int blocks, const Body& body) {
  CAMELS_NOT_UNROLLED
  for (int64_t i = block * kWarps + warp(); i < count; i += blocks * kWarps) body(i);
}

template <class Body>
__device__ void for_each_by_thread(int64_t count, int block, int blocks, const Body& body) {
  CAMELS_NOT_UNROLLED
  for (int64_t i = block * kThreads + threadIdx.x; i < count; i += blocks * kThreads) body(i);
}

// Every lane gets the same bits: each step adds the same two values in both lanes of a pair.
template <class T>
__device__ T warp_sum(T value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

__device__ inline double warp_max(double value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = fmax(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The sum of value(i) for i < count, in every lane.
template <class Value>
__device__ double warp_sum_of(int64_t count, const Value& value) {
  double sum = 0;
  CAMELS_NOT_UNROLLED
  for (int64_t i = lane(); i < count; i += kWarp) sum += value(i);
  return warp_sum(sum);
}

constexpr size_t kBlockSumBytes = kWarps * sizeof(double);

// Every thread gets the sum. It uses the start of shared memory, and leaves that free again.
__device__ inline double block_sum(double value) {
  double* warp_sums = static_cast<double*>(shared_memory());
  value = warp_sum(value);
  if (lane() == 0) warp_sums[warp()] = value;
  __syncthreads();
  double sum = 0;
  for (int i = 0; i < kWarps; ++i) sum += warp_sums[i];
  __syncthreads();
  return sum;
}

template <class First, class Second>
struct SideBySide {
  static constexpr size_t kSharedBytes = std::max(First::kSharedBytes, Second::kSharedBytes);

  First first;
  Second second;

  CAMELS_ANYWHERE int blocks() const { return first.blocks() + second.blocks(); }

  __device__ void run(int block) const {
    if (block < first.blocks()) return first.run(block);
    second.run(block - first.blocks());
  }
};

// Blocks tend to start in order, so the longest job should come first.
template <class First, class... Rest>
auto side_by_side(const First& first, const Rest&... rest) {
  if constexpr (sizeof...(Rest) == 0) {
    return first;
  } else {
    return SideBySide<First, decltype(side_by_side(rest...))>{first, side_by_side(rest...)};
  }
}

template <class Job>
__global__ void __launch_bounds__(kThreads, 2) job_kernel(const Job job) {
  job.run(blockIdx.x);
}

template <class... Jobs>
void launch(const char* name, const Device& device, const Jobs&... jobs) {
  auto job = side_by_side(jobs...);
  using Job = decltype(job);
  static_assert(Job::kSharedBytes <= kMaxSharedBytes);
  if (job.blocks() == 0) return;
  launch_kernel(name, job_kernel<Job>, job.blocks(), kThreads, Job::kSharedBytes, device.stream,
                job);
}

// For a job too small to be worth a launch. Afterwards, all of the block sees what it wrote.
template <class Job>
__device__ void run_in_this_block(const Job& job) {
  for (int block = 0; block < job.blocks(); ++block) {
    job.run(block);
    __syncthreads();
  }
}

}  // namespace camels::cuda
