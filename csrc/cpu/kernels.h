// The CPU back end: one kernel source, compiled once for each instruction set.
#pragma once

#include <cstdint>
#include <vector>

#include "../token_problem.h"

#if defined(__x86_64__)
#define CAMELS_X86 1
#endif

namespace camels::cpu {

// out = left right. All three have one type, and a stride of 1 in one of their dimensions.
struct Product {
  Matrix left;
  Matrix right;
  void* out;
  int64_t out_stride;
};

// out += leftᵀ diag(weights) right, all in float64. Null weights are ones. With `upper_only`, what
// lies below the diagonal is left alone.
struct HeadProblem {
  Matrix left;
  Matrix right;
  const double* weights;
  bool upper_only;
  double* out;
  int64_t row_stride;
  int64_t col_stride;
};

// The host's threads. `run` calls `work(context)` up to `workers` times, concurrently where it
// can, and returns when all calls have. `multiply`, if there is one, is the host's own matrix
// product, which uses them all and so is called from outside `run`.
struct ThreadPool {
  int64_t threads = 1;
  void (*run)(int64_t workers, void (*work)(void*), void* context) = nullptr;
  void (*multiply)(const Product&) = nullptr;
  int64_t multiply_from = 256;  // the shortest side of a matrix that is worth handing over
};

// Results depend on the number of threads only where those of the pool's `multiply` do.
struct Kernels {
  const char* isa;
  void (*camels_loss)(const LossProblem&, const ThreadPool&);
  void (*projection_loss)(const ProjectionProblem&, const ThreadPool&);
  void (*span_basis)(const BasisProblem&, const ThreadPool&);
  void (*scale_gradients)(const ScaleProblem&, const ThreadPool&);
  void (*anchor_tokens)(const AnchorProblem&, const ThreadPool&);
  void (*fused_gram_sums)(const GramProblem&, const ThreadPool&);
  void (*bfloat16_errors)(const TrialProblem&, const ThreadPool&);
  void (*unit_factors)(const FactorProblem&, const ThreadPool&);
  void (*gram_change)(const ChangeProblem&, const ThreadPool&);
  void (*unit_gradient)(const UnitGradientProblem&, const ThreadPool&);
  void (*add_products)(const HeadProblem&, const ThreadPool&);

  void run(const LossProblem& problem, const ThreadPool& pool) const { camels_loss(problem, pool); }
  void run(const ProjectionProblem& problem, const ThreadPool& pool) const {
    projection_loss(problem, pool);
  }
  void run(const BasisProblem& problem, const ThreadPool& pool) const { span_basis(problem, pool); }
  void run(const ScaleProblem& problem, const ThreadPool& pool) const {
    scale_gradients(problem, pool);
  }
  void run(const AnchorProblem& problem, const ThreadPool& pool) const {
    anchor_tokens(problem, pool);
  }
  void run(const GramProblem& problem, const ThreadPool& pool) const {
    fused_gram_sums(problem, pool);
  }
  void run(const TrialProblem& problem, const ThreadPool& pool) const {
    bfloat16_errors(problem, pool);
  }
  void run(const FactorProblem& problem, const ThreadPool& pool) const {
    unit_factors(problem, pool);
  }
  void run(const ChangeProblem& problem, const ThreadPool& pool) const {
    gram_change(problem, pool);
  }
  void run(const UnitGradientProblem& problem, const ThreadPool& pool) const {
    unit_gradient(problem, pool);
  }
};

// The builds that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

// Whether this processor is one on which the kernels' own tiles outrun torch's matrix product even
// on large matrices. On AMD's with AVX-512, torch's MKL keeps to narrower vectors.
bool own_products_are_faster();

}  // namespace camels::cpu
