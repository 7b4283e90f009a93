// The launches of each operator. At the paper's size a loss takes three, with the manifold and
// orthogonality terms side by side in each:
//
//   prepare   unit rows, the rows' order by task, and the basis
//   products  the terms' squares, and the directions of their gradients
//   finish    the loss, and the gradients' last step
//
// Larger inputs spread these over more launches, and the anchor term adds its own.
#pragma once

#include "anchor.cuh"
#include "basis.cuh"
#include "manifold.cuh"
#include "projection.cuh"
#include "scale.cuh"

namespace camels::cuda {

template <class T>
struct WriteLoss {
  static constexpr size_t kSharedBytes = 0;

  ManifoldTerm<T> manifold;
  ProjectionTerm<T> projection;
  T* loss;
  T* terms;  // optional

  CAMELS_ANYWHERE int blocks() const { return 1; }

  __device__ void run(int) const {
    if (warp() != 0) return;
    const double drift = manifold.value(), overlap = projection.value();
    if (lane() != 0) return;
    *loss = static_cast<T>(manifold.weight * drift + projection.weight * overlap);
    if (terms == nullptr) return;
    terms[kManifoldTerm] = static_cast<T>(drift);
    terms[kOrthogonalityTerm] = static_cast<T>(overlap);
    terms[kAnchorTerm] = 0;
  }
};

// `zero_replay` and `zero_current` clear the gradient of a term that is off.
template <class T>
void enqueue_terms(const WriteLoss<T>& loss, const Fill<T>& zero_replay,
                   const Fill<T>& zero_current, const Device& device) {
  enqueue_products(loss.manifold.pairs, loss.projection.coordinates, device);
  enqueue_moments(loss.manifold.moments, device);
  launch("finish", device, loss, FinishManifold<T>{loss.manifold},
         FinishProjection<T>{loss.projection}, zero_replay, zero_current);
}

template <class T>
auto preparation(const ManifoldInputs<T>& replay, const ProjectionTerm<T>& projection) {
  return side_by_side(replay.sort, replay.pack, projection.normalise);
}

template <class T>
void enqueue_manifold_and_orthogonality(const LossProblem& problem, const Device& device) {
  WriteLoss<T> loss{{}, {}, static_cast<T*>(problem.loss), static_cast<T*>(problem.terms)};
  Fill<T> zero_replay, zero_current;
  ManifoldInputs<T> replay;
  if (problem.has_manifold()) replay = {problem, device};
  if (problem.has_orthogonality()) {
    const Matrix& reference = problem.reference;
    loss.projection = {problem.current, std::min(reference.rows, reference.cols),
                       problem.lambda_orth, problem.grad_current, device};
    enqueue_basis(reference, loss.projection.directions(), preparation(replay, loss.projection),
                  device);
  } else {
    launch("prepare", device, preparation(replay, loss.projection));
    zero_current.matrix = gradient_matrix<T>(problem.grad_current, problem.current);
  }
  if (problem.has_manifold()) {
    loss.manifold = plan_manifold(problem, replay, device);
  } else {
    zero_replay.matrix = gradient_matrix<T>(problem.grad_replay, problem.replay);
  }
  enqueue_terms(loss, zero_replay, zero_current, device);
}

template <class T>
void enqueue(const LossProblem& problem, const Device& device) {
  const bool anchor_alone =
      problem.has_anchor() && !problem.has_manifold() && !problem.has_orthogonality();
  if (!anchor_alone) enqueue_manifold_and_orthogonality<T>(problem, device);
  if (problem.has_anchor()) enqueue_anchor<T>(problem, anchor_alone, device);
}

template <class T>
void enqueue(const ProjectionProblem& problem, const Device& device) {
  WriteLoss<T> loss{{}, {}, static_cast<T*>(problem.loss), nullptr};
  Fill<T> zero;
  if (problem.is_empty()) {
    zero.matrix = gradient_matrix<T>(problem.grad, problem.z);
  } else {
    loss.projection = {problem.z, problem.directions.rows, /*weight=*/1, problem.grad, device};
    launch("prepare", device, loss.projection.normalise,
           CopyDirections<T>{problem.directions, loss.projection.directions()});
  }
  enqueue_terms(loss, {}, zero, device);
}

template <class T>
void enqueue(const BasisProblem& problem, const Device& device) {
  if (problem.max_rank() == 0) return;
  const RowMajor<T> directions{static_cast<T*>(problem.directions), problem.max_rank(),
                               problem.reference.cols};
  // With an idle preparation beside it, the basis runs in the same kernels as for a loss.
  enqueue_basis(problem.reference, directions, preparation<T>({}, {}), device);
}

template <class T>
void enqueue(const ScaleProblem& problem, const Device& device) {
  const T* scale = static_cast<const T*>(problem.scale);
  launch("scale", device, ScaleGradient<T>{problem.parts[0], scale},
         ScaleGradient<T>{problem.parts[1], scale});
}

}  // namespace camels::cuda
