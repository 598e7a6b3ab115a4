#include "census.hpp"

namespace remate::python {
namespace {

// A scripted module's tables are not dicts.
template <typename Visit>
void for_each_value(const nb::object& table, const Visit& visit) {
  if (!PyDict_Check(table.ptr())) {
    for (const nb::handle item : table.attr("items")()) {
      if (const nb::object value = item[1]; !value.is_none()) visit(value);
    }
    return;
  }
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(table.ptr(), &at, nullptr, &value) != 0;) {
    if (value != Py_None) visit(nb::handle(value));
  }
}

Bytes bytes_of(nb::handle tensor) {
  const std::optional<Bytes> bytes = quick_bytes_of(tensor);
  return bytes ? *bytes : nb::cast<Bytes>(torch().native.attr("bytes_of")(tensor));
}

void add_storages(nb::handle tensor, std::unordered_set<tape::StorageId>& ids) {
  const auto add = [&](nb::handle part) { ids.insert(part.attr("untyped_storage"_name)().ptr()); };
  if (quick_bytes_of(tensor)) return add(tensor);
  for (const nb::handle part : torch().native.attr("dense_parts")(tensor)) add(part);
}

tape::Key identity_of(nb::handle object) {
  return reinterpret_cast<std::uintptr_t>(object.ptr());
}

}  // namespace

Census::Census(nb::handle model) {
  using tape::mix;
  const With plainly(torch().no_function_modes);
  std::unordered_set<PyObject*> seen;
  const auto add_parameter = [&](nb::handle parameter) {
    if (!seen.insert(parameter.ptr()).second) return;
    parameters.push_back(nb::borrow(parameter));
    // A new parameter may have the address of an old one, but it has no hook of ours yet.
    const int flags = 4 * is_true(parameter.attr("is_cpu"_name)) +
                      2 * is_true(parameter.attr("requires_grad"_name)) +
                      nb::object(parameter.attr("_backward_hooks"_name)).is_none();
    structure = mix(mix(structure, identity_of(parameter) + flags), bytes_of(parameter));
    const nb::object gradient = parameter.attr("grad"_name);
    const Bytes size = gradient.is_none() ? 0 : bytes_of(gradient);
    gradients = mix(gradients, size);
    gradient_bytes += size;
  };
  std::vector<nb::object> waiting{nb::borrow(model)};
  while (!waiting.empty()) {
    const nb::object module = std::move(waiting.back());
    waiting.pop_back();
    const bool is_compiled = !nb::object(module.attr("_compiled_call_impl"_name)).is_none();
    structure = mix(mix(structure, identity_of(module) + is_compiled), identity_of(module.type()));
    modes = mix(modes, is_true(module.attr("training"_name)));
    const nb::object table = module.attr("_parameters"_name);
    for_each_value(table, [&](nb::handle each) {
      // `functional_call` swaps plain tensors in for parameters, and those count as inputs.
      if (!PyDict_Check(table.ptr()) || nb::isinstance(each, torch().parameter_type))
        add_parameter(each);
    });
    for_each_value(module.attr("_buffers"_name), [&](nb::handle buffer) {
      buffers.push_back(nb::borrow(buffer));
      structure = mix(structure, bytes_of(buffer));
    });
    for_each_value(module.attr("_modules"_name), [&](nb::handle child) {
      if (seen.insert(child.ptr()).second) waiting.push_back(nb::borrow(child));
    });
  }
}

tape::Residents Census::residents(nb::handle extra, bool is_sharded) const {
  const With plainly(torch().no_function_modes);
  tape::Residents found{.is_sharded = is_sharded};
  for (const nb::object& buffer : buffers) add_storages(buffer, found.buffers);
  for (const nb::object& parameter : parameters) add_storages(parameter, found.weights);
  for (const nb::handle weight : extra) add_storages(weight, found.weights);
  for (const tape::StorageId id : found.buffers) found.weights.erase(id);
  return found;
}

void bind_torch_census(nb::module_& module) {
  nb::class_<Census>(module, "Census")
      .def(nb::init<nb::handle>(), nb::arg("model"))
      .def_ro("structure", &Census::structure)
      .def_ro("modes", &Census::modes)
      .def_ro("gradients", &Census::gradients)
      .def_ro("gradient_bytes", &Census::gradient_bytes);
}

}  // namespace remate::python
