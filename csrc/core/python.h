// Reads the Python side's records (`Weight`, `Activation`) and tensors into core's structs, field by name. Tensors are
// only asked for their addresses, shapes and types, so no extension links against torch.
#pragma once
#include <pybind11/pybind11.h>

#include <string>

#include "core/activations.h"
#include "core/formats.h"

// An attribute, by a name that is interned once. A launch reads dozens, and making each name anew would double its
// time.
#define MOE_ATTRIBUTE(object, name)                          \
  ::moe::python::attribute(object, [] {                      \
    static PyObject* key = PyUnicode_InternFromString(name); \
    return key;                                              \
  }())

namespace moe::python {

namespace py = pybind11;

inline py::object attribute(py::handle object, PyObject* name) {
  PyObject* value = PyObject_GetAttr(object.ptr(), name);
  if (!value) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(value);
}

// Null for None.
template <class Value = char>
Value* address_of(py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  static PyObject* name = PyUnicode_InternFromString("data_ptr");
  const auto number = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), name));
  if (!number) throw py::error_already_set();
  return static_cast<Value*>(PyLong_AsVoidPtr(number.ptr()));
}

inline DType dtype_named(py::handle dtype) {
  const std::string name = py::str(dtype);
  if (name == "torch.bfloat16") return DType::kBf16;
  if (name == "torch.float16") return DType::kFp16;
  if (name == "torch.float32") return DType::kFp32;
  if (name == "torch.float64") return DType::kFp64;
  return DType::kOther;
}

inline DType dtype_of(py::handle tensor) {
  return tensor.is_none() ? DType::kOther : dtype_named(tensor.attr("dtype"));
}

inline int64_t size_of(py::handle tensor, int axis) { return tensor.attr("size")(axis).cast<int64_t>(); }

inline int alignment_of(py::handle tensor) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(address_of(tensor)) | 16;
  return bits & -bits;
}

inline Activation read_activation(py::handle activation) {
  const py::object formula = MOE_ATTRIBUTE(activation, "formula");
  return {
      .function = function_named(MOE_ATTRIBUTE(formula, "function").cast<std::string>()),
      .is_gated = MOE_ATTRIBUTE(formula, "is_gated").cast<bool>(),
      .interleaved = MOE_ATTRIBUTE(formula, "interleaved").cast<bool>(),
      .alpha = MOE_ATTRIBUTE(formula, "alpha").cast<float>(),
      .gate_limit = MOE_ATTRIBUTE(formula, "gate_limit").cast<float>(),
      .limit = MOE_ATTRIBUTE(formula, "limit").cast<float>(),
      .shift = MOE_ATTRIBUTE(formula, "up_offset").cast<float>(),
  };
}

// Packed values do not tell `k`, because their rows are padded.
inline WeightSpec read_weight_spec(py::handle weight, int k) {
  const py::object format = weight.attr("format");
  const py::object values = weight.attr("values");
  const py::object perm = weight.attr("perm");
  const int64_t element_bytes = values.attr("element_size")().cast<int64_t>();
  auto stride = [&](int axis) { return values.attr("stride")(axis).cast<int64_t>() * element_bytes; };

  WeightSpec spec{};
  spec.codes = code_type(format.attr("kind").cast<std::string>());
  spec.num_experts = size_of(values, 0);
  spec.n = size_of(values, 1);
  spec.k = k;
  spec.group_size = format.attr("group_size").cast<int>();
  spec.block_rows = format.attr("block_rows").cast<int>();
  spec.input_scaling = scaling_named(format.attr("activations").cast<std::string>());
  spec.scale_dtype = dtype_of(weight.attr("scale"));
  spec.bias_dtype = dtype_of(weight.attr("bias"));
  spec.expert_stride = stride(0);
  spec.row_stride = stride(1);
  spec.column_stride = stride(-1);
  if (spec.codes.bits == 4 && size_of(values, 2) > 1 && stride(2) != 4 * stride(3)) spec.column_stride = 0;
  spec.alignment = alignment_of(values);
  spec.has_zeros = !weight.attr("zp").is_none();
  spec.has_bias = !weight.attr("bias").is_none();
  spec.perm_parts = perm.is_none() ? 0 : size_of(perm, 1);

  auto is_dense = [&](const char* name, int alignment) {
    const py::object tensor = weight.attr(name);
    return tensor.is_none() || (tensor.attr("is_contiguous")().cast<bool>() && alignment_of(tensor) >= alignment);
  };
  spec.has_dense_terms = is_dense("scale", spec.block_rows ? 1 : 16) && is_dense("zp", 16) &&
                         is_dense("global_scale", 1) && is_dense("bias", 1);
  return spec;
}

inline WeightData read_weight_data(py::handle weight) {
  return {
      .values = address_of(MOE_ATTRIBUTE(weight, "values")),
      .scale = address_of(MOE_ATTRIBUTE(weight, "scale")),
      .zp = address_of(MOE_ATTRIBUTE(weight, "zp")),
      .global_scale = address_of<float>(MOE_ATTRIBUTE(weight, "global_scale")),
      .perm = address_of<int32_t>(MOE_ATTRIBUTE(weight, "perm")),
      .input_scale = address_of<float>(MOE_ATTRIBUTE(weight, "input_scale")),
      .bias = address_of(MOE_ATTRIBUTE(weight, "bias")),
  };
}

}  // namespace moe::python
