// The kernels of the backward pass, which need no plan. They take dense, aligned tensors.
#include "cuda/run.h"
#include "python/plans.h"

namespace moe::python {
namespace {

Stream stream_of(uintptr_t handle) { return {reinterpret_cast<cudaStream_t>(handle), false}; }

SortedRows sorted_rows(py::handle offsets, py::handle order, int num_rows, int top_k) {
  return {
      .experts = int(size_of(offsets, 0)) - 1,
      .num_rows = num_rows,
      .top_k = top_k,
      .offsets = address_of<int>(offsets),
      .order = address_of<int>(order),
  };
}

Dgrad read_dgrad(py::handle grad, py::handle weights, py::handle offsets, py::handle order, py::handle out,
                 py::handle work_counter) {
  const int num_rows = size_of(out, 0);
  return {
      .dtype = dtype_of(grad),
      .rows = sorted_rows(offsets, order, num_rows, num_rows / size_of(grad, 0)),
      .n = int(size_of(weights, 2)),
      .k = int(size_of(weights, 1)),
      .grad = address_of(grad),
      .weights = address_of(weights),
      .work_counter = address_of<int>(work_counter),
      .out = address_of(out),
  };
}

void launch_dgrad(py::handle grad, py::handle weights, py::handle offsets, py::handle out, py::handle work_counter,
                  int num_sms, uintptr_t stream) {
  hopper_dgrad(read_dgrad(grad, weights, offsets, py::none(), out, work_counter), num_sms, stream_of(stream));
}

void launch_dgrad_through_activation(py::handle grad, py::handle weights, py::handle order, py::handle activation,
                                     py::handle saved, py::handle router_weights, py::handle h, py::handle dots,
                                     py::handle offsets, py::handle out, py::handle work_counter, int num_sms,
                                     uintptr_t stream) {
  Dgrad dgrad = read_dgrad(grad, weights, offsets, order, out, work_counter);
  dgrad.activation_grad = {
      .activation = fit(read_activation(activation)),
      .saved = address_of(saved),
      .weights = address_of<float>(router_weights),
      .h = address_of(h),
      .dots = address_of<float>(dots),
  };
  hopper_dgrad(dgrad, num_sms, stream_of(stream));
}

void launch_wgrad(py::handle a, py::handle b, py::handle order, int top_k, bool transposes, py::handle offsets,
                  py::handle out, py::handle work_counter, int num_sms, uintptr_t stream) {
  const Wgrad wgrad{
      .dtype = dtype_of(a),
      .rows = sorted_rows(offsets, order, size_of(b, 0), top_k),
      .a_columns = int(size_of(a, 1)),
      .b_columns = int(size_of(b, 1)),
      .transposes = transposes,
      .a = address_of(a),
      .b = address_of(b),
      .work_counter = address_of<int>(work_counter),
      .out = address_of(out),
  };
  hopper_wgrad(wgrad, num_sms, stream_of(stream));
}

}  // namespace

void bind_backward(py::module_& module) {
  using namespace py::literals;
  auto define = [&](const char* name, auto function, auto... first) {
    module.def(name, function, py::kw_only(), first..., "offsets"_a, "out"_a, "work_counter"_a, "num_sms"_a,
               "stream"_a);
  };
  module.attr("ACTIVATION_GRAD_BLOCK_N") = sm90::kActivationGradBlockN;
  define("dgrad", &launch_dgrad, "grad"_a, "weights"_a);
  define("dgrad_through_activation", &launch_dgrad_through_activation, "grad"_a, "weights"_a, "order"_a, "activation"_a,
         "saved"_a, "router_weights"_a, "h"_a, "dots"_a);
  define("wgrad", &launch_wgrad, "a"_a, "b"_a, "order"_a, "top_k"_a, "transposes"_a);
}

}  // namespace moe::python
