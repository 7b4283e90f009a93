// The torch side of the operators: checks tensors, allocates outputs and hands a Backend the
// problem. The Python layer gives users their errors; the checks here keep direct calls in bounds.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <initializer_list>
#include <optional>
#include <string>
#include <tuple>

#include "problem.h"

namespace camels {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

inline Float float_type(ScalarType type) {
  switch (type) {
    case ScalarType::Half:
      return Float::f16;
    case ScalarType::BFloat16:
      return Float::bf16;
    case ScalarType::Float:
      return Float::f32;
    default:
      STD_TORCH_CHECK(type == ScalarType::Double, "expected a floating-point tensor");
      return Float::f64;
  }
}

inline Float compute_type(Float a, Float b = Float::f32) {
  return a == Float::f64 || b == Float::f64 ? Float::f64 : Float::f32;
}

// The device of one call, which all of its tensors share.
class Placement {
 public:
  // The stable ABI drops the allocator's exception, so the back end has to name the cause. Where
  // that is a lack of memory, it uses the words that retry handlers look for.
  using ExplainFailure = std::string (*)(int device_index);

  Placement(const Tensor& tensor, ExplainFailure why_allocation_failed)
      : type_(device_type(tensor)),
        index_(tensor.get_device_index()),
        why_allocation_failed_(why_allocation_failed) {}

  int32_t index() const { return index_; }

  void check(const Tensor& tensor, const char* name) const {
    STD_TORCH_CHECK(device_type(tensor) == type_ && tensor.get_device_index() == index_, name,
                    " is on another device");
  }

  Matrix matrix(const Tensor& tensor, const char* name) const {
    check(tensor, name);
    STD_TORCH_CHECK(tensor.dim() == 2, name, " must have two dimensions");
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    return {tensor.const_data_ptr(),
            float_type(tensor.scalar_type()),
            sizes[0],
            sizes[1],
            strides[0],
            strides[1]};
  }

  TaskIds task_ids(const Tensor& tensor, int64_t rows) const {
    check(tensor, "task_ids");
    const auto bytes = static_cast<int>(tensor.element_size());
    STD_TORCH_CHECK(tensor.dim() == 1 && tensor.size(0) == rows && bytes <= 8,
                    "task_ids must hold one integer for each row of z_ref");
    return {tensor.const_data_ptr(), bytes, tensor.stride(0)};
  }

  // A contiguous tensor of at most four dimensions.
  Tensor empty(std::initializer_list<int64_t> sizes, int32_t dtype) const {
    int64_t strides[4] = {}, stride = 1;
    for (size_t dim = sizes.size(); dim-- > 0;) {
      strides[dim] = stride;
      stride *= std::max<int64_t>(sizes.begin()[dim], 1);
    }
    AtenTensorHandle handle;
    const auto error = aoti_torch_empty_strided(static_cast<int64_t>(sizes.size()), sizes.begin(),
                                                strides, dtype, type_, index_, &handle);
    STD_TORCH_CHECK(error == AOTI_TORCH_SUCCESS,
                    "camels_ext could not allocate a tensor: ", why_allocation_failed_(index_));
    return Tensor(handle);
  }

  Tensor empty(std::initializer_list<int64_t> sizes, Float type) const {
    const int32_t dtypes[] = {aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                              aoti_torch_dtype_float32(), aoti_torch_dtype_float64()};
    Tensor tensor = empty(sizes, dtypes[static_cast<int>(type)]);
    int64_t bytes = bytes_of(type);
    for (const int64_t size : sizes) bytes *= size;
    if (type_ == aoti_torch_device_type_cpu()) prefer_huge_pages(tensor, bytes);
    return tensor;
  }

  // A gradient that is not wanted has no rows, and leaves `data` null.
  Tensor gradient(const Matrix& like, bool wanted, Float type, void*& data) const {
    Tensor tensor = empty({wanted ? like.rows : 0, like.cols}, type);
    if (wanted) data = tensor.mutable_data_ptr();
    return tensor;
  }

 private:
  // A large block often comes fresh from the system, and its first write would spend longer in
  // faults on small pages than the kernels spend on their work. This is only advice.
  static void prefer_huge_pages([[maybe_unused]] const Tensor& tensor,
                                [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
    constexpr uintptr_t kHugePage = 2 << 20;
    if (bytes < 4 << 20) return;
    const auto start = reinterpret_cast<uintptr_t>(tensor.mutable_data_ptr());
    const uintptr_t skipped = -start % kHugePage;
    madvise(reinterpret_cast<void*>(start + skipped), (bytes - skipped) / kHugePage * kHugePage,
            MADV_HUGEPAGE);
#endif
  }

  static int32_t device_type(const Tensor& tensor) {
    int32_t type = 0;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
    return type;
  }

  int32_t type_;
  int32_t index_;
  ExplainFailure why_allocation_failed_;
};

template <class Backend>
std::tuple<Tensor, Tensor, Tensor, Tensor> camels_loss_op(
    const std::optional<Tensor>& z_current, const std::optional<Tensor>& z_replay,
    const Tensor& z_ref, const std::optional<Tensor>& task_ids, double lambda_man,
    double lambda_orth, double lambda_anchor, bool per_pair, bool want_current, bool want_replay) {
  const Placement place(z_ref, Backend::why_allocation_failed);
  LossProblem problem;
  problem.reference = place.matrix(z_ref, "z_ref");
  const int64_t rows = problem.reference.rows, cols = problem.reference.cols;
  problem.current.cols = problem.replay.cols = cols;
  if (z_current) {
    problem.current = place.matrix(*z_current, "z_current");
    STD_TORCH_CHECK(problem.current.cols == cols, "z_current must be as wide as z_ref");
  }
  if (z_replay) {
    problem.replay = place.matrix(*z_replay, "z_replay");
    STD_TORCH_CHECK(problem.replay.rows == rows && problem.replay.cols == cols,
                    "z_replay must have the shape of z_ref");
  }
  if (task_ids) problem.task_ids = place.task_ids(*task_ids, rows);
  problem.lambda_man = lambda_man;
  problem.lambda_orth = lambda_orth;
  problem.lambda_anchor = lambda_anchor;
  problem.per_pair = per_pair;
  const Float compute = problem.compute = compute_type(problem.current.type, problem.replay.type);

  Tensor loss = place.empty({}, compute), terms = place.empty({3}, compute);
  Tensor grad_current =
      place.gradient(problem.current, want_current, compute, problem.grad_current);
  Tensor grad_replay = place.gradient(problem.replay, want_replay, compute, problem.grad_replay);
  problem.loss = loss.mutable_data_ptr();
  problem.terms = terms.mutable_data_ptr();
  Backend::run(problem, place);
  return {loss, terms, grad_current, grad_replay};
}

template <class Backend>
std::tuple<Tensor, Tensor> projection_loss_op(const Tensor& z, const Tensor& basis,
                                              bool want_grad) {
  const Placement place(z, Backend::why_allocation_failed);
  ProjectionProblem problem;
  problem.z = place.matrix(z, "z");
  problem.directions = place.matrix(basis, "basis").transposed();
  STD_TORCH_CHECK(problem.directions.cols == problem.z.cols,
                  "basis must have a row for each column of z");
  problem.compute = compute_type(problem.z.type);

  Tensor loss = place.empty({}, problem.compute);
  Tensor grad = place.gradient(problem.z, want_grad, problem.compute, problem.grad);
  problem.loss = loss.mutable_data_ptr();
  Backend::run(problem, place);
  return {loss, grad};
}

template <class Backend>
Tensor span_basis_op(const Tensor& z_ref) {
  const Placement place(z_ref, Backend::why_allocation_failed);
  BasisProblem problem;
  problem.reference = place.matrix(z_ref, "z_ref");
  problem.compute = compute_type(problem.reference.type);

  Tensor directions = place.empty({problem.max_rank(), problem.reference.cols}, problem.compute);
  problem.directions = directions.mutable_data_ptr();
  Backend::run(problem, place);
  return directions;
}

template <class Backend>
std::tuple<Tensor, Tensor> scale_gradients_op(const Tensor& scale, const Tensor& first,
                                              ScalarType first_type, const Tensor& second,
                                              ScalarType second_type) {
  const Placement place(scale, Backend::why_allocation_failed);
  ScaleProblem problem;
  problem.scale = scale.const_data_ptr();
  problem.compute = float_type(scale.scalar_type());
  STD_TORCH_CHECK(scale.numel() == 1 && problem.compute == compute_type(problem.compute),
                  "scale must be one float32 or float64");
  const auto describe = [&](ScaleProblem::Part& part, const Tensor& tensor, ScalarType type) {
    const Matrix saved = place.matrix(tensor, "a gradient");
    STD_TORCH_CHECK(saved.type == problem.compute && tensor.is_contiguous(),
                    "a gradient must be contiguous, and of the type of scale");
    part = {saved.data, nullptr, float_type(type), saved.rows * saved.cols};
    return place.gradient(saved, true, part.type, part.scaled);
  };
  std::tuple scaled{describe(problem.parts[0], first, first_type),
                    describe(problem.parts[1], second, second_type)};
  Backend::run(problem, place);
  return scaled;
}

template <class Backend, class Library>
void register_operators(Library& library) {
  library.impl("camels_loss", TORCH_BOX(&camels_loss_op<Backend>));
  library.impl("projection_loss", TORCH_BOX(&projection_loss_op<Backend>));
  library.impl("span_basis", TORCH_BOX(&span_basis_op<Backend>));
  library.impl("scale_gradients", TORCH_BOX(&scale_gradients_op<Backend>));
}

}  // namespace camels
