#include "saved.hpp"

#include <utility>

#include "settings.hpp"

namespace remate::python {

void TorchSaved::follow(const TorchTensor& seen, Check check) {
  place = seen.place;
  if (entry->is_weight) tensor_ = seen.object;
  if (check == Check::never) return;
  version_ = version_of(seen.object);
  if (tensor_) return;
  if (check == Check::always || !entry->is_made) {
    watch_ = probe_on(seen.object, *version_);
  } else {
    reference_ = weak_reference(base_of(seen.object));
  }
}

void TorchSaved::keep(nb::handle tensor) {
  // Detach the tensor, since a node that held its own output would keep itself alive.
  const bool is_leaf = tensor.type().is(torch().parameter_type);
  tensor_ = is_leaf ? nb::borrow(tensor) : tensor.attr("detach"_name)();
  version_ = version_of(tensor);
}

void TorchSaved::arm() {
  if (!reference_ || !version_) return;
  const nb::object tensor = referent_of(std::exchange(reference_, {}));
  if (!tensor.is_none()) watch_ = probe_on(tensor, *version_);
}

void TorchSaved::give_up_tensor() {
  const Plainly plainly(tensor_);
  const TorchTensor seen(tensor_);
  place = seen.place;
  tape->attach(*this, seen);
  if (entry->is_weight) return;
  if (version_) watch_ = probe_on(tensor_, *version_);
  tensor_.reset();
}

void TorchSaved::check_version() const {
  if (tensor_ ? !version_ || version_of(tensor_) == *version_ : !watch_ || !watch_->has_changed()) {
    return;
  }
  const nb::object shape = tensor_ ? tensor_.attr("shape") : tuple_of(place.shape);
  const nb::object error = torch().native.attr("modified_in_place")(shape);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

void TorchSaved::reach_stage() const {
  if (!tape->replay) return;
  tape::Replay& replay = *tape->replay;
  const std::optional<std::size_t> stage = replay.stage_of(*this);
  if (!stage || !replay.has_work_before(*stage)) return;
  // A hook of the user's may read a saved tensor long before its node runs.
  const nb::object running = torch().current_node();
  if (running.is_none() ||
      nb::cast<tape::NodeNumber>(running.attr("_sequence_nr"_name)()) > replay.node_of(*stage)) {
    return;
  }
  const Repeating repeating;
  replay.reach(*stage);
}

nb::object TorchSaved::unpack() {
  const Plainly plainly(tensor_ ? tensor_ : element_type(place.type).prototype);
  if (stand_in) return as_torch(stand_in).tensor_at(place);
  check_version();
  tape->check_usable();
  reach_stage();
  if (tensor_) return tensor_;
  std::optional<Repeating> repeating;
  if (!entry->cell->buffer) repeating.emplace();
  const tape::BufferPtr buffer = tape->unpack(*this);
  std::optional<With> unobserved;
  if (nb::cast<int>(torch().dispatch_mode_count()) > 0)
    unobserved.emplace(torch().no_dispatch_modes);
  return as_torch(buffer).tensor_at(place);
}

nb::object TorchSaved::recall(tape::Recorder& recorder) {
  if (tensor_) return unpack();
  const Repeating repeating;
  check_version();
  tape->check_usable();
  const tape::BufferPtr buffer = recorder.recall(*this);
  if (!buffer) return unpack();
  nb::object tensor = as_torch(buffer).tensor_at(place);
  tape->storages.revive(entry, TorchTensor(tensor));
  return tensor;
}

}  // namespace remate::python
