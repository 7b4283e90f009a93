// The entry points of the CUDA back end for rows.
#include "operators.cuh"

namespace camels::cuda {
namespace {

template <class Problem>
void run_in_compute_type(const Problem& problem, const Device& device) {
  if (problem.compute == Float::f64) return enqueue<double>(problem, device);
  enqueue<float>(problem, device);
}

}  // namespace

void run(const LossProblem& problem, const Device& device) {
  run_in_compute_type(problem, device);
}

void run(const ProjectionProblem& problem, const Device& device) {
  run_in_compute_type(problem, device);
}

void run(const BasisProblem& problem, const Device& device) {
  run_in_compute_type(problem, device);
}

void run(const ScaleProblem& problem, const Device& device) {
  run_in_compute_type(problem, device);
}

std::string why_allocation_failed(int device_index) {
  const char* fault = device_fault(device_index);
  if (fault == nullptr) return "CUDA out of memory.";
  return std::string("CUDA error: ") + fault +
         ". An earlier kernel may be the cause, which CUDA_LAUNCH_BLOCKING=1 would show.";
}

}  // namespace camels::cuda
