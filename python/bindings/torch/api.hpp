// PyTorch, reached through its Python objects, so that one build serves all its releases.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <optional>

#include "tape/framework.hpp"

namespace remate::python {

namespace nb = nanobind;

// The attributes of remate.torch._tape.native, which says what each one is.
struct Torch {
  explicit Torch(nb::handle module) : native(nb::borrow(module)) {}

  nb::object native;
  nb::object tensor_type = native.attr("Tensor");
  nb::object parameter_type = native.attr("Parameter");
  nb::object use_count = native.attr("use_count");
  nb::object next_node_number = native.attr("next_node_number");
  nb::object current_node = native.attr("current_node");
  nb::object has_forward_gradients = native.attr("has_forward_gradients");
  nb::object top_hooks = native.attr("top_hooks");
  nb::object dispatch_mode_count = native.attr("dispatch_mode_count");
  nb::object has_function_mode = native.attr("has_function_mode");
  nb::object no_function_modes = native.attr("no_function_modes");
  nb::object no_dispatch_modes = native.attr("no_dispatch_modes");
  nb::object no_modes_but_bottom = native.attr("no_modes_but_bottom");
  nb::object no_autocast = native.attr("no_autocast");
  nb::object unpack = nb::module_::import_("remate._core").attr("unpack");
  nb::object thread = native.attr("thread");
};

void connect_torch(nb::handle native);
const Torch& torch();

template <std::size_t Size>
struct Spelling {
  constexpr Spelling(const char (&letters)[Size]) { std::copy_n(letters, Size, text); }
  char text[Size];
};

// An interned name, which is several times faster to look up than a C string.
template <Spelling Name>
nb::handle operator""_name() {
  static PyObject* const name = PyUnicode_InternFromString(Name.text);
  return name;
}

inline bool is_true(nb::handle flag) {
  return flag.ptr() == Py_True;
}

inline bool is_tensor(nb::handle value) {
  return PyObject_TypeCheck(value.ptr(),
                            reinterpret_cast<PyTypeObject*>(torch().tensor_type.ptr()));
}

// Whether the tensor is exactly a Tensor or a Parameter. A subclass may have its own behaviour.
inline bool is_usual(nb::handle tensor) {
  return tensor.type().is(torch().tensor_type) || tensor.type().is(torch().parameter_type);
}

// Takes ownership of the result of a Python C API call, and throws if the call failed.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object call_with(nb::handle function, nb::handle args, nb::handle kwargs) {
  return checked(
      PyObject_Call(function.ptr(), args.ptr(), kwargs.is_none() ? nullptr : kwargs.ptr()));
}

// Raises the error at the interpreter's next instruction.
void raise_later(std::unique_ptr<nb::python_error> error);

// Makes a C API call that a destructor owes. If Ctrl-C cuts it short, it is made again, and the
// interrupt arrives afterwards.
template <typename Call>
void insist_on(const Call& call) {
  if (nb::steal(call()).is_valid()) return;
  auto error = std::make_unique<nb::python_error>();
  if (!nb::steal(call()).is_valid()) PyErr_Clear();
  raise_later(std::move(error));
}

// A `with` statement on one of PyTorch's guards.
class With {
 public:
  explicit With(nb::handle guard_type) : guard_(guard_type()) { guard_.attr("__enter__"_name)(); }
  With(const With&) = delete;
  With& operator=(const With&) = delete;
  ~With() {
    insist_on([this] {
      return PyObject_CallMethodObjArgs(guard_.ptr(), ("__exit__"_name).ptr(), Py_None, Py_None,
                                        Py_None, nullptr);
    });
  }

 private:
  nb::object guard_;
};

// While this guard lives, no function mode or subclass sees what is done to the tensor. It does
// nothing in the usual case, where there is neither.
class Plainly {
 public:
  explicit Plainly(nb::handle tensor) {
    if (!is_usual(tensor) || is_true(torch().has_function_mode())) {
      guard_.emplace(torch().no_function_modes);
    }
  }

 private:
  std::optional<With> guard_;
};

// While this guard lives, no function mode or dispatch mode sees any call.
struct Unobserved {
  With functions{torch().no_function_modes};
  With dispatch{torch().no_dispatch_modes};
};

// Like Unobserved, but a dry run's mode stays on. Use it for work that takes memory.
struct Unrecorded {
  With functions{torch().no_function_modes};
  With dispatch{torch().no_modes_but_bottom};
};

void bind_torch_census(nb::module_& module);
void bind_torch_offload(nb::module_& module);
void bind_torch_recorder(nb::module_& module);
void bind_torch_tape(nb::module_& module);

}  // namespace remate::python
