// Declares the operators and binds the CPU kernels to them, on PyTorch's stable ABI.
#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <string>

#include "cpu/kernels.h"
#include "operators.h"

namespace camels {
namespace {

std::atomic<const cpu::Kernels*>& active_kernels() {
  static std::atomic<const cpu::Kernels*> active{cpu::supported_kernels().front()};
  return active;
}

cpu::ThreadPool torch_pool() {
  return {torch::stable::get_num_threads(),
          [](int64_t workers, void (*work)(void*), void* context) {
            torch::stable::parallel_for(0, workers, 1, [&](int64_t, int64_t) { work(context); });
          }};
}

struct CpuBackend {
  static std::string why_allocation_failed(int) { return "out of memory."; }

  template <class Problem>
  static void run(const Problem& problem, const Placement&) {
    active_kernels().load()->run(problem, torch_pool());
  }
};

// Switches to the named build if this processor can run it. Returns the name of the one in use.
std::string select_cpu_isa(const std::string& name) {
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    if (name == kernels->isa) active_kernels() = kernels;
  }
  return active_kernels().load()->isa;
}

}  // namespace

STABLE_TORCH_LIBRARY(camels_ext, library) {
  library.def(
      "camels_loss(Tensor? z_current, Tensor? z_replay, Tensor z_ref, Tensor? task_ids, "
      "float lambda_man, float lambda_orth, float lambda_anchor, bool per_pair, "
      "bool want_current, bool want_replay) "
      "-> (Tensor loss, Tensor terms, Tensor grad_current, Tensor grad_replay)");
  library.def(
      "projection_loss(Tensor z, Tensor basis, bool want_grad) -> (Tensor loss, Tensor grad)");
  library.def("span_basis(Tensor z_ref) -> Tensor");
  library.def(
      "scale_gradients(Tensor scale, Tensor first, ScalarType first_type, Tensor second, "
      "ScalarType second_type) -> (Tensor, Tensor)");
  library.def("select_cpu_isa(str name) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(camels_ext, CPU, library) {
  register_operators<CpuBackend>(library);
}

STABLE_TORCH_LIBRARY_IMPL(camels_ext, CompositeExplicitAutograd, library) {
  library.impl("select_cpu_isa", TORCH_BOX(&select_cpu_isa));
}

}  // namespace camels
