#pragma once

#include <cstdint>
#include <vector>

#include "../problem.h"

namespace camels::cpu {

// Row numbers grouped by task: tasks in order of first appearance, rows ascending within each.
class TaskGroups {
 public:
  TaskGroups(const TaskIds& ids, int64_t rows);

  int64_t size() const { return static_cast<int64_t>(starts_.size()) - 1; }
  const int64_t* rows(int64_t group) const { return rows_.data() + starts_[group]; }
  int64_t count(int64_t group) const { return starts_[group + 1] - starts_[group]; }

 private:
  std::vector<int64_t> rows_;
  std::vector<int64_t> starts_;
};

}  // namespace camels::cpu
