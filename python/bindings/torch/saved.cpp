#include "saved.hpp"

#include <utility>

#include "settings.hpp"

namespace remate::python {

void TorchSaved::keep(const TorchTensor& seen, Check check) {
  const nb::object& tensor = seen.object;
  place = seen.place;
  if (!entry || entry->is_weight) {
    // A node's own output would keep the node alive.
    const bool may_be_output = !entry && seen.needs_gradient && !seen.is_parameter;
    tensor_ = may_be_output ? tensor.attr("detach"_name)() : tensor;
  }
  if (check == Check::never) return;
  version_ = version_of(tensor);
  if (tensor_) {
    watch_ = watch_on(tensor_, version_);
  } else if (check == Check::always || !entry->is_made) {
    watch_ = probe_on(tensor, version_);
  } else {
    reference_ = weak_reference(base_of(tensor));
  }
}

void TorchSaved::arm() {
  if (!reference_) return;
  const nb::object tensor = referent_of(std::exchange(reference_, {}));
  if (!tensor.is_none()) watch_ = probe_on(tensor, version_);
}

void TorchSaved::give_up_tensor() {
  const With plainly(torch().no_function_modes);
  tape->attach(*this, TorchTensor(tensor_));
  if (entry->is_weight) return;
  if (watch_) watch_ = probe_on(tensor_, version_);
  tensor_.reset();
}

nb::object TorchSaved::unpack() {
  const With plainly(torch().no_function_modes);
  if (stand_in) return as_torch(stand_in).tensor_at(place);
  if (watch_ && watch_->has_changed()) {
    const nb::object error = torch().native.attr("modified_in_place")(tuple_of(place.shape));
    PyErr_SetObject(error.type().ptr(), error.ptr());
    throw nb::python_error();
  }
  tape->check_usable();
  const auto stage = tape->replay ? tape->replay->stage_of(*this) : std::nullopt;
  if (stage && tape->replay->has_work_before(*stage)) {
    // A hook of the user's may read a saved tensor long before its node runs.
    const nb::object running = torch().current_node();
    if (!running.is_none() && nb::cast<tape::NodeNumber>(running.attr("_sequence_nr"_name)()) <=
                                  tape->replay->node_of(*stage)) {
      const Repeating repeating;
      tape->replay->reach(*stage);
    }
  }
  if (tensor_) return tensor_;
  std::optional<Repeating> repeating;
  if (!entry->cell->buffer) repeating.emplace();
  const tape::BufferPtr buffer = tape->unpack(*this);
  std::optional<With> unobserved;
  if (nb::cast<int>(torch().dispatch_mode_count()) > 0) {
    unobserved.emplace(torch().no_dispatch_modes);
  }
  return as_torch(buffer).tensor_at(place);
}

}  // namespace remate::python
