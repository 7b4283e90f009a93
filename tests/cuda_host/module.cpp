// The host runner for Python. It takes tensors by their attributes, and so needs no torch header.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>

#include "host_runtime.h"

namespace py = pybind11;
using namespace camels;

namespace {

void* address(py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  return reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>());
}

Float type_of(py::handle tensor) {
  static const std::map<std::string, Float> types = {{"torch.float16", Float::f16},
                                                     {"torch.bfloat16", Float::bf16},
                                                     {"torch.float32", Float::f32},
                                                     {"torch.float64", Float::f64}};
  return types.at(py::str(tensor.attr("dtype")));
}

Matrix matrix(py::handle tensor) {
  if (tensor.is_none()) return {};
  const auto [rows, cols] = tensor.attr("shape").cast<std::pair<int64_t, int64_t>>();
  const auto [down, across] = tensor.attr("stride")().cast<std::pair<int64_t, int64_t>>();
  return {address(tensor), type_of(tensor), rows, cols, down, across};
}

TaskIds task_ids(py::handle ids) {
  if (ids.is_none()) return {};
  return {address(ids), ids.attr("element_size")().cast<int>(),
          ids.attr("stride")(0).cast<int64_t>()};
}

ScaleProblem::Part part(py::handle saved, py::handle scaled) {
  return {address(saved), address(scaled), type_of(scaled), saved.attr("numel")().cast<int64_t>()};
}

Tokens tokens(py::handle tensor) {
  if (tensor.is_none()) return {};
  const auto shape = tensor.attr("shape").cast<std::array<int64_t, 3>>();
  const auto strides = tensor.attr("stride")().cast<std::array<int64_t, 3>>();
  return {{address(tensor), type_of(tensor), shape[1], shape[2], strides[1], strides[2]},
          shape[0],
          strides[0]};
}

TokenValues token_values(py::handle tensor) {
  if (tensor.is_none()) return {};
  const auto [down, across] = tensor.attr("stride")().cast<std::pair<int64_t, int64_t>>();
  return {address(tensor), down, across};
}

Float compute_type(py::handle tensor) {
  return type_of(tensor) == Float::f64 ? Float::f64 : Float::f32;
}

}  // namespace

// Each method takes its operator's arguments, then its outputs. An empty tensor's address is null.
PYBIND11_MODULE(cuda_host, module) {
  using Tensor = py::handle;
  py::enum_<host::Order>(module, "Order")
      .value("forward", host::Order::forward)
      .value("reverse", host::Order::reverse)
      .value("random", host::Order::random);
  py::class_<host::Launch>(module, "Launch")
      .def_readonly("kernel", &host::Launch::kernel)
      .def_readonly("blocks", &host::Launch::blocks)
      .def_readonly("shared_bytes", &host::Launch::shared_bytes)
      .def_readonly("barriers", &host::Launch::barriers)
      .def_readonly("multiply_adds", &host::Launch::multiply_adds)
      .def_readonly("busy_blocks", &host::Launch::busy_blocks);
  module.def(
      "why_allocation_failed",
      [](const std::string& fault) {
        host::fault = fault;
        return cuda::why_allocation_failed(0);
      },
      py::arg("fault"));
  py::class_<host::Stream>(module, "Stream")
      .def(py::init<host::Order, unsigned>())
      .def_readonly("launches", &host::Stream::launches)
      .def_readonly("scratch_bytes", &host::Stream::scratch_bytes)
      .def("camels_loss",
           [](host::Stream& stream, Tensor current, Tensor replay, Tensor reference, Tensor ids,
              double lambda_man, double lambda_orth, double lambda_anchor, bool per_pair, bool,
              bool, Tensor loss, Tensor terms, Tensor grad_current, Tensor grad_replay) {
             stream.run(LossProblem{matrix(current), matrix(replay), matrix(reference),
                                    task_ids(ids), lambda_man, lambda_orth, lambda_anchor, per_pair,
                                    type_of(loss), address(loss), address(terms),
                                    address(grad_current), address(grad_replay)});
           })
      .def("projection_loss",
           [](host::Stream& stream, Tensor z, Tensor basis, bool, Tensor loss, Tensor grad) {
             stream.run(ProjectionProblem{matrix(z), matrix(basis).transposed(), type_of(loss),
                                          address(loss), address(grad)});
           })
      .def("span_basis",
           [](host::Stream& stream, Tensor reference, Tensor directions) {
             stream.run(BasisProblem{matrix(reference), type_of(directions), address(directions)});
           })
      .def("scale_gradients",
           [](host::Stream& stream, Tensor scale, Tensor first, py::handle, Tensor second,
              py::handle, Tensor first_out, Tensor second_out) {
             stream.run(ScaleProblem{address(scale),
                                     type_of(scale),
                                     {part(first, first_out), part(second, second_out)}});
           })
      .def("anchor_distances",
           [](host::Stream& stream, Tensor z, Tensor reference, Tensor mask, Tensor center,
              Tensor inverse_scale, Tensor distances) {
             stream.run(AnchorProblem{{tokens(z), token_values(mask), compute_type(z)},
                                      tokens(reference),
                                      address(center),
                                      address(inverse_scale),
                                      address(distances),
                                      {},
                                      nullptr});
           })
      .def("anchor_gradient",
           [](host::Stream& stream, Tensor z, Tensor reference, Tensor mask, Tensor center,
              Tensor inverse_scale, Tensor weights, Tensor grad) {
             stream.run(AnchorProblem{{tokens(z), token_values(mask), compute_type(z)},
                                      tokens(reference),
                                      address(center),
                                      address(inverse_scale),
                                      nullptr,
                                      token_values(weights),
                                      address(grad)});
           })
      .def("unit_factors",
           [](host::Stream& stream, Tensor z, Tensor reference, Tensor mask, double gain,
              py::handle, Tensor factors) {
             stream.run(FactorProblem{{tokens(z), token_values(mask), compute_type(factors)},
                                      !reference.is_none(),
                                      tokens(reference),
                                      gain,
                                      type_of(factors),
                                      address(factors)});
           })
      .def("unit_gradient",
           [](host::Stream& stream, Tensor z, Tensor mask, Tensor directions, Tensor weights,
              Tensor grad) {
             stream.run(UnitGradientProblem{{tokens(z), token_values(mask), compute_type(z)},
                                            tokens(directions),
                                            token_values(weights),
                                            address(grad)});
           })
      .def("gram_change",
           [](host::Stream& stream, Tensor first, Tensor second, double first_weight,
              double second_weight, bool zero_diagonal, py::handle, Tensor change, Tensor squares) {
             stream.run(ChangeProblem{tokens(first), tokens(second), first_weight, second_weight,
                                      zero_diagonal, type_of(squares), type_of(change),
                                      address(change), address(squares)});
           });
}
