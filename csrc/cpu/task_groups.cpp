#include "task_groups.h"

#include <numeric>
#include <unordered_map>

namespace camels::cpu {
namespace {

template <class Id>
std::vector<int64_t> number_tasks(const TaskIds& ids, int64_t rows) {
  std::vector<int64_t> group_of(rows);
  std::unordered_map<Id, int64_t> seen;
  for (int64_t row = 0; row < rows; ++row) {
    const Id id = static_cast<const Id*>(ids.data)[row * ids.stride];
    group_of[row] = seen.try_emplace(id, static_cast<int64_t>(seen.size())).first->second;
  }
  return group_of;
}

std::vector<int64_t> group_numbers(const TaskIds& ids, int64_t rows) {
  if (ids.data == nullptr) return std::vector<int64_t>(rows, 0);
  switch (ids.bytes) {
    case 1:
      return number_tasks<uint8_t>(ids, rows);
    case 2:
      return number_tasks<uint16_t>(ids, rows);
    case 4:
      return number_tasks<uint32_t>(ids, rows);
    default:
      return number_tasks<uint64_t>(ids, rows);
  }
}

}  // namespace

TaskGroups::TaskGroups(const TaskIds& ids, int64_t rows) : rows_(rows), starts_(1, 0) {
  const std::vector<int64_t> group_of = group_numbers(ids, rows);
  for (const int64_t group : group_of) {
    if (group == size()) starts_.push_back(0);
    ++starts_[group + 1];
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  std::vector<int64_t> next = starts_;
  for (int64_t row = 0; row < rows; ++row) rows_[next[group_of[row]]++] = row;
}

}  // namespace camels::cpu
