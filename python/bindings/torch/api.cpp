#include "api.hpp"

#include "../bindings.hpp"

namespace remate::python {
namespace {

// It is never freed, since tensors can outlive the interpreter.
const Torch* connected = nullptr;

}  // namespace

void connect_torch(nb::handle native) {
  connected = new Torch(native);
}

const Torch& torch() {
  return *connected;
}

void raise_later(std::unique_ptr<nb::python_error> error) {
  const auto restore = [](void* pending) {
    std::unique_ptr<nb::python_error>(static_cast<nb::python_error*>(pending))->restore();
    return -1;
  };
  Py_AddPendingCall(restore, error.release());
}

void bind_torch(nb::module_& module) {
  module.def("connect_torch", &connect_torch, nb::arg("native"));
  bind_torch_census(module);
  bind_torch_offload(module);
  bind_torch_tape(module);
  bind_torch_recorder(module);
}

}  // namespace remate::python
