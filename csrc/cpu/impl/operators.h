// The operators of one build. The including file defines CAMELS_ISA and CAMELS_VECTOR_BYTES.
#pragma once

#include "anchor.h"
#include "bfloat16_trial.h"
#include "gram.h"
#include "head_products.h"
#include "manifold.h"
#include "projection.h"
#include "span.h"

#define CAMELS_QUOTE_EXPANDED(name) #name
#define CAMELS_QUOTE(name) CAMELS_QUOTE_EXPANDED(name)

namespace camels::cpu::CAMELS_ISA {

template <class T>
double orthogonality_term(const LossProblem& problem, const ThreadPool& pool) {
  const Matrix& z = problem.current;
  T* grad = static_cast<T*>(problem.grad_current);
  const Span<T> span = find_span<T>(problem.reference, pool);
  if (!span.finite) {
    fill_gradient(grad, z, kNaN);
    return kNaN;
  }
  if (span.rank == 0 || span.rank == z.cols) {
    return constant_projection_term<T>(z, span.rank == 0 ? 0 : 1, grad);
  }
  return projection_term(z, span.directions, span.rank, problem.lambda_orth, grad, pool);
}

template <class T>
void camels_loss_as(const LossProblem& problem, const ThreadPool& pool) {
  double manifold = 0, orthogonality = 0;
  if (problem.has_manifold()) {
    manifold = manifold_term<T>(problem, pool);
  } else {
    fill_gradient(static_cast<T*>(problem.grad_replay), problem.replay, 0);
  }
  const double anchor = problem.has_anchor() ? anchor_term<T>(problem, pool) : 0;
  if (problem.has_orthogonality()) {
    orthogonality = orthogonality_term<T>(problem, pool);
  } else {
    fill_gradient(static_cast<T*>(problem.grad_current), problem.current, 0);
  }
  *static_cast<T*>(problem.loss) =
      static_cast<T>(problem.lambda_man * manifold + problem.lambda_orth * orthogonality +
                     problem.lambda_anchor * anchor);
  T* terms = static_cast<T*>(problem.terms);
  terms[kManifoldTerm] = static_cast<T>(manifold);
  terms[kOrthogonalityTerm] = static_cast<T>(orthogonality);
  terms[kAnchorTerm] = static_cast<T>(anchor);
}

template <class T>
void projection_loss_as(const ProjectionProblem& problem, const ThreadPool& pool) {
  T* grad = static_cast<T*>(problem.grad);
  double loss = 0;
  if (problem.is_empty()) {
    fill_gradient(grad, problem.z, 0);
  } else {
    const Matrix& source = problem.directions;
    Panel<T> directions(source.rows, source.cols);
    for_ranges(pool, source.rows, 16, kElementFlops * source.rows * source.cols,
               [&](int64_t begin, int64_t end) {
                 for (int64_t k = begin; k < end; ++k) load_row(source, k, directions[k]);
               });
    loss = projection_term(problem.z, directions, source.rows, 1, grad, pool);
  }
  *static_cast<T*>(problem.loss) = static_cast<T>(loss);
}

template <class T>
void span_basis_as(const BasisProblem& problem, const ThreadPool& pool) {
  if (problem.max_rank() == 0) return;
  const int64_t cols = problem.reference.cols;
  const Span<T> span = find_span<T>(problem.reference, pool);
  T* out = static_cast<T*>(problem.directions);
  std::fill_n(out, problem.max_rank() * cols, static_cast<T>(span.finite ? 0 : kNaN));
  for (int64_t k = 0; k < span.rank; ++k) {
    for (int64_t i = 0; i < cols; ++i) {
      out[k * cols + i] = span.rank == cols ? i == k : span.directions[k][i];
    }
  }
}

template <class T, class Out>
void scale_part(const ScaleProblem::Part& part, T factor, const ThreadPool& pool) {
  for_ranges(pool, part.count, 1 << 15, kElementFlops * part.count,
             [&](int64_t begin, int64_t end) {
               const T* saved = static_cast<const T*>(part.saved);
               Out* __restrict scaled = static_cast<Out*>(part.scaled);
               const T scale = factor;
               for (int64_t i = begin; i < end; ++i) scaled[i] = static_cast<Out>(scale * saved[i]);
             });
}

template <class T>
void scale_gradients_as(const ScaleProblem& problem, const ThreadPool& pool) {
  constexpr std::array by_type = {scale_part<T, Half>, scale_part<T, BFloat16>,
                                  scale_part<T, float>, scale_part<T, double>};
  for (const ScaleProblem::Part& part : problem.parts) {
    by_type[static_cast<int>(part.type)](part, *static_cast<const T*>(problem.scale), pool);
  }
}

template <class Problem, auto AsFloat, auto AsDouble>
void in_compute_type(const Problem& problem, const ThreadPool& pool) {
  (problem.compute == Float::f64 ? AsDouble : AsFloat)(problem, pool);
}

extern const Kernels kKernels;
const Kernels kKernels = {
    CAMELS_QUOTE(CAMELS_ISA),
    in_compute_type<LossProblem, camels_loss_as<float>, camels_loss_as<double>>,
    in_compute_type<ProjectionProblem, projection_loss_as<float>, projection_loss_as<double>>,
    in_compute_type<BasisProblem, span_basis_as<float>, span_basis_as<double>>,
    in_compute_type<ScaleProblem, scale_gradients_as<float>, scale_gradients_as<double>>,
    in_compute_type<AnchorProblem, anchor_tokens_as<float>, anchor_tokens_as<double>>,
    in_compute_type<GramProblem, fused_gram_sums_as<float>, fused_gram_sums_as<double>>,
    bfloat16_errors,
    in_compute_type<FactorProblem, unit_factors_as<float>, unit_factors_as<double>>,
    in_compute_type<ChangeProblem, gram_change_as<float>, gram_change_as<double>>,
    in_compute_type<UnitGradientProblem, unit_gradient_as<float>, unit_gradient_as<double>>,
    add_products,
};

}  // namespace camels::cpu::CAMELS_ISA
