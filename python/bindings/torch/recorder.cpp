// The handlers that PyTorch calls for each op, function, module and saved tensor of a step.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "calls.hpp"
#include "runtime/heap.hpp"
#include "saved.hpp"

namespace remate::python {
namespace {

using namespace nb::literals;

// A model's modules, by their addresses.
struct Layers {
  struct Module {
    std::shared_ptr<const tape::Layer> layer;
    bool needs_python = false;
  };

  std::unordered_map<PyObject*, Module> modules;
};

// Whether a Python frame is still running. The only test is to clear it, which fails if it is.
bool is_running(nb::handle frame) {
  if (frame.is_none()) return true;
  PyObject* const result = PyObject_CallMethodNoArgs(frame.ptr(), ("clear"_name).ptr());
  Py_XDECREF(result);
  PyErr_Clear();
  return result == nullptr;
}

tape::NodeNumber latest_node() {
  return nb::cast<tape::NodeNumber>(torch().next_node_number()) - 1;
}

// Tunes the heap during forward, before there is a plan. The tape's own small blocks split the
// holes that tensors leave, so the heap could grow by all that a pass makes.
void fit_heap_early(Bytes made_bytes) {
  static Bytes next_check = 32 << 20;
  if (made_bytes < next_check || is_heap_left_alone()) return;
  next_check = made_bytes + made_bytes / 4;
  fit_heap_to(made_bytes / 2);
}

Bytes first_input_bytes(nb::handle args) {
  if (PyTuple_GET_SIZE(args.ptr()) == 0) return 0;
  const nb::handle first = PyTuple_GET_ITEM(args.ptr(), 0);
  if (!is_usual(first)) return 0;
  const Plainly plainly(first);
  return quick_bytes_of(first).value_or(0);
}

class TorchRecorder {
 public:
  TorchRecorder(nb::handle tape, nb::handle pass, const Layers& layers, const std::string& layer,
                nb::handle device)
      : tape_(nb::cast<BoundTape&>(tape).core),
        core_(tape_, nb::cast<BoundPass&>(pass).core,
              std::make_shared<tape::Layer>(tape::Layer{layer})),
        tape_object_(nb::borrow(tape)),
        pass_object_(nb::borrow(pass)),
        layers_object_(nb::find(layers)),
        layers_(&layers),
        device_{nb::borrow(device)},
        first_node_(latest_node() + 1) {}

  const nb::object& owner() {
    if (core_.owner->is_finished) {  // backward was called inside forward
      pass_object_ = tape_object_.attr("add_pass")();
      core_.owner = nb::cast<BoundPass&>(pass_object_).core;
    }
    return pass_object_;
  }

  nb::object run(nb::handle op_object, nb::handle args, nb::handle kwargs) {
    const TorchOp& op = TorchOp::of(op_object);
    if (op.is_ignored) return call_with(op.function, args, kwargs);
    owner();
    const tape::NodeNumber node = latest_node();
    if (node >= first_node_ || !is_true(torch().has_forward_gradients())) core_.note_node(node);
    if (op.only_views || op.adopts) {
      std::vector<TorchTensor> parts;
      const bool is_plain = TorchTensor::add_parts(PyTuple_GET_ITEM(args.ptr(), 0), parts);
      if (op.adopts && is_plain) {
        const nb::object storage = as_torch(parts.front().hold()).storage();
        core_.adopt(parts.front(), !is_true(storage.attr("resizable")()));
      }
      for (const TorchTensor& part : parts) core_.view(op, part);
      return call_with(op.function, args, kwargs);
    }
    TorchInvocation invocation(op, args, kwargs, device_, pass_object_);
    core_.record(invocation);
    if (device_.is_cpu) fit_heap_early(tape_->activity.made_bytes);
    return invocation.result;
  }

  template <bool IsOfStep>
  nb::object count(nb::handle op_object, nb::handle args, nb::handle kwargs) {
    const TorchOp& op = TorchOp::of(op_object);
    if (op.is_ignored || op.only_views) return call_with(op.function, args, kwargs);
    TorchInvocation invocation(op, args, kwargs, device_, owner());
    core_.count(invocation, IsOfStep);
    return invocation.result;
  }

  void allow(Bytes peak_bytes, nb::handle inputs) {
    const With plainly(torch().no_function_modes);
    owner();
    std::vector<TorchTensor> parts;
    for (const nb::handle tensor : inputs) TorchTensor::add_parts(tensor, parts);
    std::vector<const tape::Tensor*> tensors(parts.size());
    std::ranges::transform(parts, tensors.begin(), [](const TorchTensor& part) { return &part; });
    core_.allow(peak_bytes, tensors);
  }

  void take_results(nb::handle tensors) {
    const With plainly(torch().no_function_modes);
    std::vector<TorchTensor> parts;
    for (const nb::handle tensor : tensors) TorchTensor::add_parts(tensor, parts);
    for (const TorchTensor& part : parts) core_.take_result(part);
    core_.note_node(latest_node());
  }

  nb::object pack(nb::handle tensor, bool checks_version) {
    // A graph inside a custom Function has its backward there too, so it is not planned.
    if (!is_true(torch().has_forward_gradients())) return tensor.attr("detach"_name)();
    std::optional<Bytes> bytes = tape_->is_recording() ? std::nullopt : quick_bytes_of(tensor);
    const std::optional<TorchTensor> seen = bytes ? std::nullopt : TorchTensor::if_plain(tensor);
    if (!bytes && !seen) return tensor.attr("detach"_name)();
    nb::object packed = nb::inst_alloc(saved_type_);
    auto& saved = *new (nb::inst_ptr<TorchSaved>(packed)) TorchSaved;
    nb::inst_mark_ready(packed);
    saved.tape_object = tape_object_;
    saved.pass_object = owner();
    const tape::NodeNumber node = latest_node();
    if (seen && tape_->is_recording()) {
      tape_->save(saved, *seen, core_.owner, node);
      // The slow watch on the version can wait inside the model, where each write is seen, if the
      // path is known and so has been checked before.
      const bool may_wait = !frame.is_none() && tape_->calls.is_on_a_route();
      using enum TorchSaved::Check;
      saved.follow(*seen, !checks_version ? never : may_wait ? when_needed : always);
      return packed;
    }
    core_.note_node(node);
    const bool had_strayed = tape_->has_strayed();
    tape_->note_saved(saved, seen ? seen->bytes : bytes.value_or(0), core_.owner, node);
    saved.keep(tensor);
    if (!had_strayed && tape_->has_strayed() && !on_stray.is_none()) on_stray();
    return packed;
  }

  nb::object unpack(TorchSaved& saved) {
    if (saved.tape != tape_ || !tape_->is_recording() || tape_->replay) return saved.unpack();
    owner();
    return saved.recall(core_);
  }

  // Notes that a module begins. Returns false if the Python hook has more to do for it.
  bool enter(nb::handle module, nb::handle args, bool is_outermost) {
    if (!is_running(frame)) return false;
    const auto found = layers_->modules.find(module.ptr());
    if (found == layers_->modules.end()) return false;
    const std::size_t depth = core_.depth();
    core_.enter(found->second.layer, first_input_bytes(args));
    // Only Python can tell whether an interrupt has left a recorder with no frame behind.
    const bool is_done =
        !is_outermost && !frame.is_none() && !found->second.needs_python && !tape_->has_strayed();
    open_.push_back({module.ptr(), depth, is_done});
    return is_done;
  }

  bool leave(nb::handle module) {
    const auto found = std::ranges::find(open_.rbegin(), open_.rend(), module.ptr(), &Open::module);
    if (found == open_.rend()) return false;
    const Open left = *found;
    open_.erase(found.base() - 1, open_.end());
    core_.leave_to(left.depth);
    return left.is_done;
  }

  tape::Tape& tape() const { return *tape_; }
  const nb::object& tape_object() const { return tape_object_; }

  // The Python frame of the model's call. Ctrl-C may end that call without running any hook.
  nb::object frame = nb::none();
  nb::object on_stray = nb::none();

 private:
  struct Open {
    PyObject* module = nullptr;
    std::size_t depth = 0;
    bool is_done = false;
  };

  std::shared_ptr<tape::Tape> tape_;
  tape::Recorder core_;
  nb::object tape_object_, pass_object_, layers_object_;
  const Layers* layers_;
  nb::handle saved_type_ = nb::type<TorchSaved>();
  Device device_;
  tape::NodeNumber first_node_;
  std::vector<Open> open_;
};

TorchRecorder* current_recorder() {
  const nb::object recorder = torch().thread.attr("recorder"_name);
  return recorder.is_none() ? nullptr : nb::inst_ptr<TorchRecorder>(recorder);
}

template <bool ChecksVersion>
nb::object pack(nb::handle tensor) {
  const Plainly plainly(tensor);
  TorchRecorder* const recorder = current_recorder();
  return recorder != nullptr ? recorder->pack(tensor, ChecksVersion) : tensor.attr("detach"_name)();
}

nb::object unpack(nb::handle packed) {
  if (is_tensor(packed)) return nb::borrow(packed);
  auto& saved = nb::cast<TorchSaved&>(packed);
  TorchRecorder* const recorder = saved.tape->replay ? nullptr : current_recorder();
  return recorder != nullptr ? recorder->unpack(saved) : saved.unpack();
}

nb::object dispatch(nb::handle mode, nb::handle op, nb::handle /*types*/, nb::handle args,
                    nb::handle kwargs) {
  const With plainly(torch().no_function_modes);
  const nb::object held = mode.attr("recorder"_name);
  auto& recorder = *nb::inst_ptr<TorchRecorder>(held);
  if (!is_running(recorder.frame)) return call_with(op, args, kwargs);
  try {
    return recorder.run(op, args, kwargs);
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) recorder.tape_object().attr("abandon")();
    throw;
  }
}

// Whether the recorder and its hooks are already on, so that the function mode can pass a call
// straight through. That holds for most calls inside the model.
bool is_recording_plainly() {
  const TorchRecorder* const recorder = current_recorder();
  if (recorder == nullptr || !recorder->tape().is_recording() || !is_running(recorder->frame)) {
    return false;
  }
  const nb::object hooks = torch().top_hooks(nb::handle(Py_True));
  return !hooks.is_none() && torch().unpack.is(nb::object(hooks[1]));
}

}  // namespace

void bind_torch_recorder(nb::module_& module) {
  nb::class_<Layers>(module, "Layers")
      .def(nb::init<>())
      .def(
          "add",
          [](Layers& layers, nb::handle layer, const std::string& name, bool needs_python) {
            layers.modules[layer.ptr()] = {std::make_shared<tape::Layer>(tape::Layer{name}),
                                           needs_python};
          },
          "module"_a, "name"_a, "needs_python"_a);
  nb::class_<TorchRecorder>(module, "Recorder")
      .def(nb::init<nb::handle, nb::handle, const Layers&, const std::string&, nb::handle>(),
           "tape"_a, "owner"_a, "layers"_a, "layer"_a, "device"_a)
      .def_prop_ro("tape", &TorchRecorder::tape_object, nb::sig("def tape(self) -> typing.Any"))
      .def_prop_ro("owner", &TorchRecorder::owner, nb::sig("def owner(self) -> typing.Any"))
      .def_rw("frame", &TorchRecorder::frame, nb::arg().none(),
              nb::for_getter(nb::sig("def frame(self) -> typing.Any")))
      .def_rw("on_stray", &TorchRecorder::on_stray, nb::arg().none())
      .def("run", &TorchRecorder::run, "op"_a, "args"_a, "kwargs"_a)
      .def("count", &TorchRecorder::count<true>, "op"_a, "args"_a, "kwargs"_a)
      .def("tally", &TorchRecorder::count<false>, "op"_a, "args"_a, "kwargs"_a)
      .def("allow", &TorchRecorder::allow, "peak_bytes"_a, "inputs"_a = nb::tuple())
      .def("take_results", &TorchRecorder::take_results, "tensors"_a)
      .def("enter", &TorchRecorder::enter, "module"_a, "args"_a, "is_outermost"_a)
      .def("leave", &TorchRecorder::leave, "module"_a);
  module.def("pack", &pack<true>);
  module.def("pack_without_version", &pack<false>);
  module.def("unpack", &unpack);
  // Python installs the returned function as a method of the dispatch mode's class.
  module.def("dispatch_method", [] {
    return nb::cpp_function(&dispatch, nb::is_method(), "op"_a, "types"_a, "args"_a = nb::tuple(),
                            "kwargs"_a = nb::none());
  });
  module.def("is_recording_plainly", &is_recording_plainly);
}

}  // namespace remate::python
