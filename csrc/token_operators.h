// The torch side of the operators on tokens, as operators.h is of those on rows.
#pragma once

#include "operators.h"
#include "token_problem.h"

namespace camels {

inline Tokens tokens(const Placement& place, const Tensor& tensor, const char* name) {
  place.check(tensor, name);
  STD_TORCH_CHECK(tensor.dim() == 3, name, " must have three dimensions");
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const Float type = float_type(tensor.scalar_type());
  return {{tensor.const_data_ptr(), type, sizes[1], sizes[2], strides[1], strides[2]},
          sizes[0],
          strides[0]};
}

inline Tokens tokens_like(const Placement& place, const Tensor& tensor, const char* name,
                          const Tokens& z) {
  const Tokens own = tokens(place, tensor, name);
  STD_TORCH_CHECK(
      own.samples == z.samples && own.length() == z.length() && own.width() == z.width(), name,
      " must have the shape of z");
  return own;
}

inline TokenValues token_values(const Placement& place, const Tensor& tensor, const char* name,
                                const Tokens& z, ScalarType type) {
  place.check(tensor, name);
  STD_TORCH_CHECK(tensor.scalar_type() == type && tensor.dim() == 2 &&
                      tensor.size(0) == z.samples && tensor.size(1) == z.length(),
                  name, " must hold one value of its type for each token of z");
  return {tensor.const_data_ptr(), tensor.stride(0), tensor.stride(1)};
}

inline ScalarType compute_scalar_type(const TokenProblem& problem) {
  return problem.compute == Float::f64 ? ScalarType::Double : ScalarType::Float;
}

template <class Problem>
Problem token_problem(const Placement& place, const Tensor& z, const std::optional<Tensor>& mask) {
  Problem problem;
  problem.z = tokens(place, z, "z");
  problem.compute = compute_type(problem.z.rows.type);
  if (mask) problem.mask = token_values(place, *mask, "mask", problem.z, ScalarType::Bool);
  return problem;
}

// Allocates the gradient, and points `problem` at it and at its weights.
template <class Problem>
Tensor ask_for_gradient(Problem& problem, const Placement& place, const Tensor& weights) {
  const Tokens& z = problem.z;
  problem.weights = token_values(place, weights, "weights", z, compute_scalar_type(problem));
  Tensor grad = place.empty({z.samples, z.length(), z.width()}, z.rows.type);
  problem.grad = grad.mutable_data_ptr();
  return grad;
}

inline AnchorProblem anchor_problem(const Placement& place, const Tensor& z, const Tensor& z_ref,
                                    const std::optional<Tensor>& mask,
                                    const std::optional<Tensor>& center,
                                    const std::optional<Tensor>& inverse_scale) {
  auto problem = token_problem<AnchorProblem>(place, z, mask);
  problem.reference = tokens_like(place, z_ref, "z_ref", problem.z);
  STD_TORCH_CHECK(center.has_value() == inverse_scale.has_value(),
                  "center and inverse_scale must be given together");
  if (!center) return problem;
  const auto columns = [&](const Tensor& tensor, const char* name) {
    place.check(tensor, name);
    STD_TORCH_CHECK(tensor.scalar_type() == compute_scalar_type(problem) && tensor.dim() == 1 &&
                        tensor.size(0) == problem.z.width() && tensor.is_contiguous(),
                    name, " must be a contiguous vector of z's width and the loss's type");
    return tensor.const_data_ptr();
  };
  problem.center = columns(*center, "center");
  problem.inverse_scale = columns(*inverse_scale, "inverse_scale");
  return problem;
}

template <class Backend>
Tensor anchor_distances_op(const Tensor& z, const Tensor& z_ref, const std::optional<Tensor>& mask,
                           const std::optional<Tensor>& center,
                           const std::optional<Tensor>& inverse_scale) {
  const Placement place(z, Backend::why_allocation_failed);
  AnchorProblem problem = anchor_problem(place, z, z_ref, mask, center, inverse_scale);
  Tensor distances = place.empty({problem.z.samples, problem.z.length()}, problem.compute);
  problem.distances = distances.mutable_data_ptr();
  Backend::run(problem, place);
  return distances;
}

template <class Backend>
Tensor anchor_gradient_op(const Tensor& z, const Tensor& z_ref, const std::optional<Tensor>& mask,
                          const std::optional<Tensor>& center,
                          const std::optional<Tensor>& inverse_scale, const Tensor& weights) {
  const Placement place(z, Backend::why_allocation_failed);
  AnchorProblem problem = anchor_problem(place, z, z_ref, mask, center, inverse_scale);
  Tensor grad = ask_for_gradient(problem, place, weights);
  Backend::run(problem, place);
  return grad;
}

template <class Backend>
std::tuple<Tensor, Tensor> fused_gram_sums_op(const Tensor& z, const Tensor& z_ref,
                                              const std::optional<Tensor>& mask, bool per_pair,
                                              double gain, bool want_directions) {
  const Placement place(z, Backend::why_allocation_failed);
  auto problem = token_problem<GramProblem>(place, z, mask);
  problem.reference = tokens_like(place, z_ref, "z_ref", problem.z);
  problem.per_pair = per_pair;
  problem.gain = gain;
  const int64_t samples = problem.z.samples;
  Tensor sums = place.empty({samples, 1}, problem.compute);
  Tensor directions = place.empty(
      {want_directions ? samples : 0, problem.z.length(), problem.z.width()}, problem.compute);
  problem.sums = sums.mutable_data_ptr();
  if (want_directions) problem.directions = directions.mutable_data_ptr();
  Backend::run(problem, place);
  return {sums, directions};
}

template <class Backend>
Tensor bfloat16_errors_op(const Tensor& z, const Tensor& z_ref, const std::optional<Tensor>& mask) {
  const Placement place(z, Backend::why_allocation_failed);
  auto problem = token_problem<TrialProblem>(place, z, mask);
  problem.reference = tokens(place, z_ref, "z_ref");
  STD_TORCH_CHECK(problem.reference.samples == problem.z.samples &&
                      problem.reference.length() == problem.z.length(),
                  "z_ref must have a token for each of z's");
  Tensor errors = place.empty({problem.z.samples}, Float::f32);
  problem.errors = static_cast<float*>(errors.mutable_data_ptr());
  Backend::run(problem, place);
  return errors;
}

template <class Backend>
Tensor unit_factors_op(const Tensor& z, const std::optional<Tensor>& z_ref,
                       const std::optional<Tensor>& mask, double gain, ScalarType type) {
  const Placement place(z, Backend::why_allocation_failed);
  auto problem = token_problem<FactorProblem>(place, z, mask);
  problem.has_reference = z_ref.has_value();
  if (z_ref) problem.reference = tokens_like(place, *z_ref, "z_ref", problem.z);
  problem.gain = gain;
  problem.type = float_type(type);
  problem.compute = compute_type(problem.type);
  Tensor factors = place.empty(
      {z_ref ? 3 : 1, problem.z.samples, problem.z.length(), problem.z.width()}, problem.type);
  problem.factors = factors.mutable_data_ptr();
  Backend::run(problem, place);
  return factors;
}

template <class Backend>
Tensor unit_gradient_op(const Tensor& z, const std::optional<Tensor>& mask,
                        const Tensor& directions, const Tensor& weights) {
  const Placement place(z, Backend::why_allocation_failed);
  auto problem = token_problem<UnitGradientProblem>(place, z, mask);
  problem.directions = tokens_like(place, directions, "directions", problem.z);
  Tensor grad = ask_for_gradient(problem, place, weights);
  Backend::run(problem, place);
  return grad;
}

template <class Backend>
std::tuple<Tensor, Tensor> gram_change_op(const Tensor& first, const Tensor& second,
                                          double first_weight, double second_weight,
                                          bool zero_diagonal, ScalarType type) {
  const Placement place(first, Backend::why_allocation_failed);
  ChangeProblem problem;
  problem.first = tokens(place, first, "first");
  problem.second = tokens(place, second, "second");
  const int64_t samples = problem.first.samples;
  const int64_t rows = problem.first.length(), cols = problem.first.width();
  STD_TORCH_CHECK(problem.second.samples == samples && problem.second.length() == cols &&
                      problem.second.width() == rows,
                  "second must have the shape of first's transpose");
  problem.first_weight = first_weight;
  problem.second_weight = second_weight;
  problem.zero_diagonal = zero_diagonal;
  problem.type = float_type(type);
  problem.compute = compute_type(problem.type);

  Tensor change = place.empty({samples, rows, cols}, problem.type);
  Tensor squares =
      place.empty({samples, problem.patches_down() * problem.patches_across()}, problem.compute);
  problem.change = change.mutable_data_ptr();
  problem.squares = squares.mutable_data_ptr();
  Backend::run(problem, place);
  return {change, squares};
}

template <class Backend, class Library>
void register_token_operators(Library& library) {
  library.impl("anchor_distances", TORCH_BOX(&anchor_distances_op<Backend>));
  library.impl("anchor_gradient", TORCH_BOX(&anchor_gradient_op<Backend>));
  library.impl("unit_factors", TORCH_BOX(&unit_factors_op<Backend>));
  library.impl("unit_gradient", TORCH_BOX(&unit_gradient_op<Backend>));
  library.impl("gram_change", TORCH_BOX(&gram_change_op<Backend>));
}

}  // namespace camels
