// The entry points of the CUDA back end for tokens. Each is one launch, and needs no scratch.
#include "anchor.cuh"
#include "gram.cuh"

namespace camels::cuda {
namespace {

template <template <class> class Job, class Problem>
void launch_in_compute_type(const char* name, const Problem& problem, const Device& device) {
  if (problem.compute == Float::f64) return launch(name, device, Job<double>{problem});
  launch(name, device, Job<float>{problem});
}

}  // namespace

void run(const AnchorProblem& problem, const Device& device) {
  launch_in_compute_type<AnchorTokens>("anchor_tokens", problem, device);
}

void run(const FactorProblem& problem, const Device& device) {
  launch_in_compute_type<UnitFactors>("unit_factors", problem, device);
}

void run(const ChangeProblem& problem, const Device& device) {
  launch_in_compute_type<GramChange>("gram_change", problem, device);
}

void run(const UnitGradientProblem& problem, const Device& device) {
  launch_in_compute_type<UnitGradient>("unit_gradient", problem, device);
}

}  // namespace camels::cuda
