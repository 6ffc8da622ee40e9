// The Python module. A struct arrives as a tuple of its fields, and a pointer as an integer.
#include <pybind11/pybind11.h>

#include <type_traits>
#include <utility>

#include "cuda/api.h"

namespace py = pybind11;

namespace {

// Converts to whichever type the field or the parameter that it initialises has.
struct Value {
  py::handle object;
  template <class T>
  operator T() const;
};

template <class T, class... Fields>
constexpr auto count_fields(int, Fields... fields) -> decltype(T{fields..., Value{}}, size_t{});
template <class T, class... Fields>
constexpr size_t count_fields(long, Fields...) {
  return sizeof...(Fields);
}
template <class T, class... Fields>
constexpr auto count_fields(int, Fields... fields) -> decltype(T{fields..., Value{}}, size_t{}) {
  return count_fields<T>(0, fields..., Value{});
}

template <class T, size_t... kIndex>
T from_tuple(PyObject* tuple, std::index_sequence<kIndex...>) {
  if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) != sizeof...(kIndex))
    throw py::type_error("the extension was built from other sources than this moe_ops: build it again");
  return T{Value{PyTuple_GET_ITEM(tuple, kIndex)}...};
}

template <class T>
Value::operator T() const {
  if constexpr (std::is_pointer_v<T>) return reinterpret_cast<T>(object.cast<uintptr_t>());
  else if constexpr (std::is_enum_v<T>) return static_cast<T>(object.cast<int>());
  else if constexpr (std::is_arithmetic_v<T>) return object.cast<T>();
  else return from_tuple<T>(object.ptr(), std::make_index_sequence<count_fields<T>(0)>());
}

template <class>
using Handle = py::handle;

template <class... Parameters>
auto from_values(void (*launcher)(Parameters...)) {
  return [launcher](Handle<Parameters>... arguments) { launcher(Value{arguments}.operator Parameters()...); };
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("compiled_architecture", &moe::compiled_architecture);
  module.def("sort", from_values(moe::sort));
  module.def("list_batches", from_values(moe::list_batches));
  module.def("clear_padding", from_values(moe::clear_padding));
  module.def("combine", from_values(moe::combine));
  module.def("stream_direct", from_values(moe::stream_direct));
  module.def("stream_grouped", from_values(moe::stream_grouped));
#ifdef MOE_HOPPER
  module.def("prepare", from_values(moe::prepare));
  module.def("hopper_project", from_values(moe::hopper_project));
  module.def("sum_outer_products", from_values(moe::sum_outer_products));
#endif
}
