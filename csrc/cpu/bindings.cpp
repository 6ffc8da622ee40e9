// moe_ops._cpu. Its functions take the operators' checked records, and read their fields by name.
//
// Layouts are read on every call, so there is no plan that could go stale. That takes a few microseconds.
#include <pybind11/pybind11.h>

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>
#endif

#include <algorithm>

#include "core/python.h"
#include "layer.h"

namespace moe::cpu {
namespace {

namespace py = pybind11;

struct InstructionSet {
  std::string_view name;
  const Kernels& (*kernels)();
};

// Those that this CPU runs, best first.
const std::vector<InstructionSet>& instruction_sets() {
  static const auto sets = [] {
    std::vector<InstructionSet> found;
#ifdef MOE_X86
    // Every CPU with AVX2 and FMA has F16C, which not every compiler can ask about.
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (has_avx2 && has_avx512) found.push_back({"avx512", avx512_kernels});
    if (has_avx2) found.push_back({"avx2", avx2_kernels});
#endif
    found.push_back({"portable", portable_kernels});
    return found;
  }();
  return sets;
}

Context read_context(std::string_view isa, int threads, py::handle call, DType dtype) {
  const bool batch_invariant = MOE_ATTRIBUTE(call, "batch_invariant").cast<bool>();
  for (const InstructionSet& set : instruction_sets()) {
    if (set.name == isa) return {set.kernels(), threads, batch_invariant, dtype};
  }
  throw std::invalid_argument("this CPU has no instruction set '" + std::string(isa) + "'");
}

struct ElementType {
  PyObject* object;  // torch's dtypes are singletons that never die
  DType dtype;
  int bytes;
};

ElementType read_element_type(py::handle dtype) {
  static std::vector<ElementType> known;  // under the GIL
  for (const ElementType& type : known) {
    if (type.object == dtype.ptr()) return type;
  }
  return known.emplace_back(ElementType{dtype.ptr(), python::dtype_named(dtype), dtype.attr("itemsize").cast<int>()});
}

Tensor read_tensor(py::handle object) {
  Tensor tensor;
  if (object.is_none()) return tensor;
  const ElementType type = read_element_type(MOE_ATTRIBUTE(object, "dtype"));
  const py::object shape = MOE_ATTRIBUTE(object, "shape");
  const py::object strides = MOE_ATTRIBUTE(object, "stride")();
  tensor.data = python::address_of(object);
  tensor.dtype = type.dtype;
  tensor.element_bytes = type.bytes;
  for (Py_ssize_t axis = 0; axis < std::min(PyTuple_GET_SIZE(shape.ptr()), std::ssize(tensor.shape)); ++axis) {
    tensor.shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), axis));
    tensor.stride[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), axis)) * type.bytes;
  }
  return tensor;
}

#define MOE_TENSOR(record, name) read_tensor(MOE_ATTRIBUTE(record, name))

// Packed values do not tell `k`, because their rows are padded.
Weight read_weight(py::handle weight, int64_t k) {
  const py::object format = MOE_ATTRIBUTE(weight, "format");
  const CodeType codes = code_type(MOE_ATTRIBUTE(format, "kind").cast<std::string_view>());
  const int64_t group_size = MOE_ATTRIBUTE(format, "group_size").cast<int64_t>();
  const Tensor values = MOE_TENSOR(weight, "values");
  return {.kind = codes.kind,
          .is_packed = codes.bits == 4,
          .n = values.shape[1],
          .k = k,
          .group_size = group_size ? std::min(group_size, k) : k,
          .block_rows = MOE_ATTRIBUTE(format, "block_rows").cast<int64_t>(),
          .values = values,
          .bias = MOE_TENSOR(weight, "bias"),
          .scale = MOE_TENSOR(weight, "scale"),
          .zp = MOE_TENSOR(weight, "zp"),
          .global_scale = MOE_TENSOR(weight, "global_scale"),
          .perm = MOE_TENSOR(weight, "perm")};
}

// A matrix [N, K] and its bias [N], as a stack of one expert.
Weight as_weight(const Tensor& matrix, Tensor bias = {}) {
  const int64_t n = matrix.shape[0];
  const int64_t k = matrix.shape[1];
  const Tensor values{
      matrix.data, matrix.dtype, matrix.element_bytes, {1, n, k}, {0, matrix.stride[0], matrix.stride[1]}};
  bias.stride[1] = bias.stride[0];
  return {.kind = Kind::kDense, .n = n, .k = k, .group_size = k, .values = values, .bias = bias};
}

Mlp read_mlp(py::handle w1, py::handle w2, py::handle activation, int64_t hidden) {
  Mlp mlp{.w1 = read_weight(w1, hidden), .activation = python::read_activation(activation)};
  mlp.w2 = read_weight(w2, mlp.activation.is_gated ? mlp.w1.n / 2 : mlp.w1.n);
  return mlp;
}

Experts read_experts(py::handle call, double rows_per_expert) {
  const Tensor x = MOE_TENSOR(call, "hidden_states");
  const py::object activation = MOE_ATTRIBUTE(call, "activation");
  return {.x = x,
          .mlp = read_mlp(MOE_ATTRIBUTE(call, "w1"), MOE_ATTRIBUTE(call, "w2"), activation, x.shape[1]),
          .topk_weights = MOE_TENSOR(call, "topk_weights"),
          .topk_ids = MOE_TENSOR(call, "topk_ids"),
          .expert_map = MOE_TENSOR(call, "expert_map"),
          .weight_on_input = MOE_ATTRIBUTE(call, "weight_on_input").cast<bool>(),
          .rows_per_expert = rows_per_expert};
}

Routing read_routing(py::handle routing, py::handle selection_bias) {
  const std::string scoring = MOE_ATTRIBUTE(routing, "scoring").cast<std::string>();
  if (scoring != "softmax" && scoring != "sigmoid") {
    throw std::invalid_argument("csrc/cpu/route.cpp has no scoring '" + scoring + "'");
  }
  return {.top_k = MOE_ATTRIBUTE(routing, "top_k").cast<int>(),
          .is_softmax = scoring == "softmax",
          .renormalize = MOE_ATTRIBUTE(routing, "renormalize").cast<bool>(),
          .num_groups = MOE_ATTRIBUTE(routing, "num_groups").cast<int>(),
          .top_groups = MOE_ATTRIBUTE(routing, "top_groups").cast<int>(),
          .scale = MOE_ATTRIBUTE(routing, "scale").cast<float>(),
          .selection_bias = read_tensor(selection_bias)};
}

Moe read_moe(py::handle call, double rows_per_expert) {
  Moe moe{.experts = read_experts(MOE_ATTRIBUTE(call, "experts"), rows_per_expert),
          .router = as_weight(MOE_TENSOR(call, "router"), MOE_TENSOR(call, "router_bias")),
          .routing = read_routing(MOE_ATTRIBUTE(call, "routing"), MOE_ATTRIBUTE(call, "selection_bias"))};
  if (const py::object w1 = MOE_ATTRIBUTE(call, "shared_w1"); !w1.is_none()) {
    moe.shared = read_mlp(w1, MOE_ATTRIBUTE(call, "shared_w2"), MOE_ATTRIBUTE(call, "shared_activation"), moe.router.k);
  }
  if (const Tensor gate = MOE_TENSOR(call, "shared_gate")) moe.shared_gate = as_weight(gate);
  return moe;
}

void run_experts(std::string_view isa, double rows_per_expert, int threads, py::handle call, py::handle out,
                 py::handle saved) {
  const Experts experts = read_experts(call, rows_per_expert);
  const Context context = read_context(isa, threads, call, experts.x.dtype);
  const Tensor outputs[] = {read_tensor(out), read_tensor(saved)};
  py::gil_scoped_release release;
  fused_experts(context, experts, outputs[0], outputs[1]);
}

void run_moe(std::string_view isa, double rows_per_expert, int threads, py::handle call, py::handle out,
             py::handle logits) {
  const Moe moe = read_moe(call, rows_per_expert);
  const Context context = read_context(isa, threads, MOE_ATTRIBUTE(call, "experts"), moe.experts.x.dtype);
  const Tensor outputs[] = {read_tensor(out), read_tensor(logits)};
  py::gil_scoped_release release;
  fused_moe(context, moe, outputs[0], outputs[1]);
}

void run_gemm(std::string_view isa, int threads, py::handle call, py::handle out) {
  const Tensor x = MOE_TENSOR(call, "x");
  const Context context = read_context(isa, threads, call, x.dtype);
  const Weight weight = read_weight(MOE_ATTRIBUTE(call, "weight"), x.shape[1]);
  const Tensor offsets = MOE_TENSOR(call, "offsets");
  const Tensor order = MOE_TENSOR(call, "order");
  const int64_t top_k = MOE_ATTRIBUTE(call, "top_k").cast<int64_t>();
  const Tensor output = read_tensor(out);
  py::gil_scoped_release release;
  grouped_gemm(context, x, weight, offsets, order, top_k, output);
}

const char* name_main_loop(std::string_view isa, py::handle call, py::handle dtype, py::handle weight, int64_t k,
                           double rows_per_expert) {
  const Context context = read_context(isa, 1, call, python::dtype_named(dtype));
  switch (choose_main_loop(context, read_weight(weight, k), rows_per_expert)) {
    case MainLoop::kFixedPoint: return "fixed-point";
    case MainLoop::kStreaming: return "streaming";
    case MainLoop::kBlocked: return "blocked";
    case MainLoop::kScalar: return "scalar";
    case MainLoop::kTransposed: return "transposed";
  }
  __builtin_unreachable();
}

py::list name_instruction_sets() {
  py::list names;
  for (const InstructionSet& set : instruction_sets()) names.append(set.name);
  return names;
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  using namespace pybind11::literals;
  module.def("instruction_sets", name_instruction_sets);
  module.def("main_loop", name_main_loop, "isa"_a, "call"_a, "dtype"_a, "weight"_a, "k"_a, "rows_per_expert"_a);
  module.def("fused_experts", run_experts, "isa"_a, "rows_per_expert"_a, "threads"_a, "call"_a, "out"_a, "saved"_a);
  module.def("fused_moe", run_moe, "isa"_a, "rows_per_expert"_a, "threads"_a, "call"_a, "out"_a, "logits"_a);
  module.def("grouped_gemm", run_gemm, "isa"_a, "threads"_a, "call"_a, "out"_a);
#ifdef _OPENMP
  module.attr("has_threads") = true;
  // A forked child has none of the team's threads, and libgomp would wait for them for ever. Dismissed before the fork,
  // the team starts anew in each process.
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
#else
  module.attr("has_threads") = false;
#endif
}

}  // namespace moe::cpu
