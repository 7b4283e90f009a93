// Declares the operators and binds the CPU kernels to them, on PyTorch's stable ABI.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <string>

#include "cpu/kernels.h"
#include "token_operators.h"

namespace camels {
namespace {

std::atomic<const cpu::Kernels*>& active_kernels() {
  static std::atomic<const cpu::Kernels*> active{cpu::supported_kernels().front()};
  return active;
}

std::atomic<bool>& uses_own_products() {
  static std::atomic<bool> own{cpu::own_products_are_faster()};
  return own;
}

// A tensor over memory that it does not own.
Tensor borrow(const Matrix& matrix) {
  return torch::stable::from_blob(
      const_cast<void*>(matrix.data), {matrix.rows, matrix.cols},
      {matrix.row_stride, matrix.col_stride},
      torch::stable::Device(torch::headeronly::DeviceType::CPU),
      matrix.type == Float::f64 ? ScalarType::Double : ScalarType::Float);
}

// This goes straight to torch's CPU kernel, so autocast cannot lower it.
void torch_multiply(const cpu::Product& product) {
  const Matrix &left = product.left, &right = product.right;
  const Tensor out = borrow({product.out, left.type, left.rows, right.cols, product.out_stride, 1});
  TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_mm_out(out.get(), borrow(left).get(), borrow(right).get()));
}

cpu::ThreadPool torch_pool() {
  return {torch::stable::get_num_threads(),
          [](int64_t workers, void (*work)(void*), void* context) {
            torch::stable::parallel_for(0, workers, 1, [&](int64_t, int64_t) { work(context); });
          },
          uses_own_products() ? nullptr : torch_multiply};
}

struct CpuBackend {
  static std::string why_allocation_failed(int) { return "out of memory."; }

  template <class Problem>
  static void run(const Problem& problem, const Placement&) {
    active_kernels().load()->run(problem, torch_pool());
  }
};

void add_products_op(Tensor out, const Tensor& left, const Tensor& right,
                     const std::optional<Tensor>& weights, bool upper_only) {
  const Placement place(out, CpuBackend::why_allocation_failed);
  const Matrix to = place.matrix(out, "out");
  const Matrix first = place.matrix(left, "left"), second = place.matrix(right, "right");
  STD_TORCH_CHECK(to.type == Float::f64 && first.type == Float::f64 && second.type == Float::f64,
                  "out, left and right must be float64");
  STD_TORCH_CHECK(first.rows == second.rows && to.rows == first.cols && to.cols == second.cols,
                  "out must have the shape of left.T @ right");
  const double* scales = nullptr;
  if (weights) {
    place.check(*weights, "weights");
    STD_TORCH_CHECK(weights->scalar_type() == ScalarType::Double && weights->dim() == 1 &&
                        weights->size(0) == first.rows && weights->is_contiguous(),
                    "weights must hold one float64 for each row, and be contiguous");
    scales = static_cast<const double*>(weights->const_data_ptr());
  }
  double* sums = static_cast<double*>(out.mutable_data_ptr());
  active_kernels().load()->add_products(
      {first, second, scales, upper_only, sums, to.row_stride, to.col_stride}, torch_pool());
}

// Switches to the named build if this processor can run it. Returns the name of the one in use.
std::string select_cpu_isa(const std::string& name) {
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    if (name == kernels->isa) active_kernels() = kernels;
  }
  return active_kernels().load()->isa;
}

// Switches who multiplies large matrices of rows, "own" or "torch". Returns the one in use.
std::string select_cpu_products(const std::string& name) {
  if (name == "own" || name == "torch") uses_own_products() = name == "own";
  return uses_own_products() ? "own" : "torch";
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
  library.def(
      "anchor_distances(Tensor z, Tensor z_ref, Tensor? mask, Tensor? center, "
      "Tensor? inverse_scale) -> Tensor");
  library.def(
      "anchor_gradient(Tensor z, Tensor z_ref, Tensor? mask, Tensor? center, "
      "Tensor? inverse_scale, Tensor weights) -> Tensor");
  library.def(
      "fused_gram_sums(Tensor z, Tensor z_ref, Tensor? mask, bool per_pair, float gain, "
      "bool want_directions) -> (Tensor sums, Tensor directions)");
  library.def("bfloat16_errors(Tensor z, Tensor z_ref, Tensor? mask) -> Tensor");
  library.def(
      "unit_factors(Tensor z, Tensor? z_ref, Tensor? mask, float gain, ScalarType type) -> Tensor");
  library.def("unit_gradient(Tensor z, Tensor? mask, Tensor directions, Tensor weights) -> Tensor");
  library.def(
      "gram_change(Tensor first, Tensor second, float first_weight, float second_weight, "
      "bool zero_diagonal, ScalarType type) -> (Tensor change, Tensor squares)");
  library.def(
      "add_products(Tensor(a!) out, Tensor left, Tensor right, Tensor? weights, bool upper_only) "
      "-> ()");
  library.def("select_cpu_isa(str name) -> str");
  library.def("select_cpu_products(str name) -> str");
}

STABLE_TORCH_LIBRARY_IMPL(camels_ext, CPU, library) {
  register_operators<CpuBackend>(library);
  register_token_operators<CpuBackend>(library);
  library.impl("add_products", TORCH_BOX(&add_products_op));
  library.impl("bfloat16_errors", TORCH_BOX(&bfloat16_errors_op<CpuBackend>));
  library.impl("fused_gram_sums", TORCH_BOX(&fused_gram_sums_op<CpuBackend>));
}

STABLE_TORCH_LIBRARY_IMPL(camels_ext, CompositeExplicitAutograd, library) {
  library.impl("select_cpu_isa", TORCH_BOX(&select_cpu_isa));
  library.impl("select_cpu_products", TORCH_BOX(&select_cpu_products));
}

}  // namespace camels
