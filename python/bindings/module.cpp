// remate._core: the C++ core as Python sees it.
#include <nanobind/stl/string_view.h>

#include "bindings.hpp"
#include "remate/version.hpp"

NB_MODULE(_core, module) {  // NOLINT: the macro's own names and parameters
  using namespace remate::python;
  nb::set_leak_warnings(false);  // frameworks keep objects alive past the interpreter's end
  module.def("version", &remate::version);
  bind_errors(module);
  bind_graph(module);
  bind_plan(module);
  bind_profile(module);
  bind_batch(module);
  bind_capture(module);
  bind_estimate(module);
  bind_runtime(module);
  bind_torch(module);
}
