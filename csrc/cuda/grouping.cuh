// Sorting the replay rows by task on the device: short runs by counting, then merges of runs.
#pragma once

#include "warp.cuh"

namespace camels::cuda {

constexpr int64_t kRun = 2048;

struct Member {
  uint64_t task;
  int64_t row;
};

__device__ inline uint64_t task_of(const TaskIds& ids, int64_t row) {
  if (ids.data == nullptr) return 0;
  const int64_t offset = row * ids.stride;
  switch (ids.bytes) {
    case 1:
      return static_cast<const uint8_t*>(ids.data)[offset];
    case 2:
      return static_cast<const uint16_t*>(ids.data)[offset];
    case 4:
      return static_cast<const uint32_t*>(ids.data)[offset];
    default:
      return static_cast<const uint64_t*>(ids.data)[offset];
  }
}

// A warp finds one row's place in its run, by counting the rows that come before it.
__device__ inline void place_in_run(const TaskIds& ids, int64_t rows, int64_t row, Member* sorted) {
  const int64_t begin = row / kRun * kRun, end = least(begin + kRun, rows);
  const uint64_t task = task_of(ids, row);
  int before = 0;
  for (int64_t other = begin + lane(); other < end; other += kWarp) {
    const uint64_t other_task = task_of(ids, other);
    before += other_task < task || (other_task == task && other < row);
  }
  before = warp_sum(before);
  if (lane() == 0) sorted[begin + before] = {task, row};
}

// The first place in [begin, end) that is not before the task's rows, or with `past`, after them.
__device__ inline int64_t find_task(const Member* sorted, int64_t begin, int64_t end, uint64_t task,
                                    bool past) {
  while (begin < end) {
    const int64_t middle = begin + (end - begin) / 2;
    if (sorted[middle].task < task || (past && sorted[middle].task == task)) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

struct Merge {
  const Member* from;
  Member* to;
  int64_t rows;
  int64_t run;
};

// A row's place in a merged pair of runs is its place in its own plus its place in the other.
static __global__ void __launch_bounds__(kThreads, 2) merge_kernel(Merge merge) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < merge.rows; i += threads) {
    const int64_t own = i / merge.run, other = least((own ^ 1) * merge.run, merge.rows);
    const Member member = merge.from[i];
    const int64_t place =
        find_task(merge.from, other, least(other + merge.run, merge.rows), member.task, own % 2);
    merge.to[own / 2 * 2 * merge.run + i % merge.run + place - other] = member;
  }
}

inline const Member* enqueue_merges(Member* runs, int64_t rows, const Device& device) {
  if (rows <= kRun) return runs;
  Member* spare = device.scratch<Member>(rows);
  for (int64_t run = kRun; run < rows; run *= 2) {
    launch("merge", merge_kernel, blocks_for(rows, kThreads), kThreads, 0, device.stream,
           Merge{runs, spare, rows, run});
    std::swap(runs, spare);
  }
  return runs;
}

}  // namespace camels::cuda
