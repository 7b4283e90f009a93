// Sorting the replay rows by task on the device: short runs by counting, then merges of runs.
#pragma once

#include "jobs.cuh"

namespace camels::cuda {

// What stands at one place of the sorted order. Within a task, the rows ascend.
struct Member {
  uint64_t task;
  int64_t row;
  Range group;  // the places of its task, so far as the runs are merged
};

__device__ inline uint64_t task_of(const TaskIds& ids, int64_t row) {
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

// A block sorts one run: each thread counts the rows that come before its own.
struct SortRuns {
  static constexpr size_t kSharedBytes = kThreads * sizeof(uint64_t);

  TaskIds ids;
  int64_t rows = 0;
  Member* members = nullptr;

  CAMELS_ANYWHERE int blocks() const { return int(ceil_div(rows, kThreads)); }

  __device__ void run(int block) const {
    const Range places = Range{0, rows}.part(block, kThreads);
    const int own = threadIdx.x, count = static_cast<int>(places.size());
    const int64_t row = places.begin + own;
    if (ids.data == nullptr) {
      if (own < count) members[row] = {0, row, {0, rows}};
      return;
    }
    uint64_t* tasks = static_cast<uint64_t*>(shared_memory());
    if (own < count) tasks[own] = task_of(ids, row);
    __syncthreads();
    if (own >= count) return;
    const uint64_t task = tasks[own];
    int lower = 0, equal = 0, earlier = 0;
    for (int other = 0; other < count; ++other) {
      lower += tasks[other] < task;
      equal += tasks[other] == task;
      earlier += tasks[other] == task && other < own;
    }
    const int64_t begin = places.begin + lower;
    members[begin + earlier] = {task, row, {begin, begin + equal}};
  }
};

// A row's place among some merged runs follows from where its task stands in each of them.
struct MergeRuns {
  static constexpr size_t kSharedBytes = 0;
  static constexpr int kWays = 4;

  const Member* from;
  Member* to;
  int64_t rows;
  int64_t run_length;

  CAMELS_ANYWHERE int blocks() const { return blocks_for(rows, kThreads); }

  // Where a sorted run has the task's rows, or would have them.
  __device__ Range find_group(Range run, uint64_t task) const {
    int64_t low = run.begin, high = run.end;
    while (low < high) {
      const int64_t middle = low + (high - low) / 2;
      if (from[middle].task < task) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low < run.end && from[low].task == task ? from[low].group : Range{low, low};
  }

  __device__ void run(int block) const {
    for_each_by_thread(rows, block, blocks(), [&](int64_t place) {
      const Member member = from[place];
      const Range merged = Range{0, rows}.part(place / (kWays * run_length), kWays * run_length);
      int64_t begin = merged.begin, equal = 0, earlier = place - member.group.begin;
      for (int way = 0; way * run_length < merged.size(); ++way) {
        const Range run = merged.part(way, run_length);
        const Range group = run.contains(place) ? member.group : find_group(run, member.task);
        begin += group.begin - run.begin;
        equal += group.size();
        if (run.end <= place) earlier += group.size();
      }
      to[begin + earlier] = {member.task, member.row, {begin, begin + equal}};
    });
  }
};

// Follows the launch of `runs`, and returns the sorted order.
inline const Member* enqueue_merges(const SortRuns& runs, const Device& device) {
  if (runs.ids.data == nullptr || runs.rows <= kThreads) return runs.members;
  Member *from = runs.members, *to = device.scratch<Member>(runs.rows);
  for (int64_t length = kThreads; length < runs.rows; length *= MergeRuns::kWays) {
    launch("merge", device, MergeRuns{from, to, runs.rows, length});
    std::swap(from, to);
  }
  return from;
}

}  // namespace camels::cuda
