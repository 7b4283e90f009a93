// The CUDA back end. Its calls only enqueue work: none waits for the device or reads from it, and
// what they launch depends on the shapes alone, so they can be captured in a CUDA graph.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "../token_problem.h"

namespace camels::cuda {

struct Device {
  void* stream;
  // Scratch, aligned to 16 bytes, that stays valid for all that the call enqueues.
  std::function<void*(size_t bytes)> allocate;

  template <class T>
  T* scratch(int64_t count) const {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
};

void run(const LossProblem& problem, const Device& device);
void run(const ProjectionProblem& problem, const Device& device);
void run(const BasisProblem& problem, const Device& device);
void run(const ScaleProblem& problem, const Device& device);
void run(const AnchorProblem& problem, const Device& device);
void run(const FactorProblem& problem, const Device& device);
void run(const ChangeProblem& problem, const Device& device);
void run(const UnitGradientProblem& problem, const Device& device);

// Allocations also fail once a kernel has faulted, and a smaller batch is no cure for that.
std::string why_allocation_failed(int device_index);

}  // namespace camels::cuda
