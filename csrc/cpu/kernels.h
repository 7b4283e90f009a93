// The CPU back end: one kernel source, compiled once for each instruction set.
#pragma once

#include <cstdint>
#include <vector>

#include "../problem.h"

#if defined(__x86_64__)
#define CAMELS_X86 1
#endif

namespace camels::cpu {

// The host's threads. `run` calls `work(context)` up to `workers` times, concurrently where it
// can, and returns when all calls have.
struct ThreadPool {
  int64_t threads = 1;
  void (*run)(int64_t workers, void (*work)(void*), void* context) = nullptr;
};

// Results never depend on the number of threads.
struct Kernels {
  const char* isa;
  void (*camels_loss)(const LossProblem&, const ThreadPool&);
  void (*projection_loss)(const ProjectionProblem&, const ThreadPool&);
  void (*span_basis)(const BasisProblem&, const ThreadPool&);
  void (*scale_gradients)(const ScaleProblem&, const ThreadPool&);

  void run(const LossProblem& problem, const ThreadPool& pool) const { camels_loss(problem, pool); }
  void run(const ProjectionProblem& problem, const ThreadPool& pool) const {
    projection_loss(problem, pool);
  }
  void run(const BasisProblem& problem, const ThreadPool& pool) const { span_basis(problem, pool); }
  void run(const ScaleProblem& problem, const ThreadPool& pool) const {
    scale_gradients(problem, pool);
  }
};

// The builds that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace camels::cpu
