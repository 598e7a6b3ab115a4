// The tape's scope and planning, which Python drives a few times in each step.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../bindings.hpp"
#include "census.hpp"
#include "saved.hpp"
#include "settings.hpp"
#include "tape/choice.hpp"
#include "tape/tiles.hpp"

namespace remate::python {
namespace {

using namespace nb::literals;
using tape::CellPtr;

struct BoundExperience {
  std::shared_ptr<tape::Experience> core = std::make_shared<tape::Experience>();
};

using StoredCost = std::tuple<tape::Key, double, Bytes, Bytes>;
using PythonPlanner = std::function<BoundPlan(tape::PlanRequest)>;

std::vector<TorchTensor> parts_of(nb::handle tensors) {
  const With plainly(torch().no_function_modes);
  std::vector<TorchTensor> parts;
  for (const nb::handle tensor : tensors) TorchTensor::add_parts(tensor, parts);
  return parts;
}

template <typename Test>
bool has_entry(BoundTape& tape, nb::handle tensors, const Test& test) {
  return std::ranges::any_of(parts_of(tensors), [&](const TorchTensor& part) {
    const tape::EntryPtr entry = tape.core->storages.find(part.storage);
    return entry && test(*entry);
  });
}

bool open_step(BoundTape& tape, nb::handle batch, std::int64_t key, Bytes budget_bytes,
               Bytes resident_bytes, Bytes gradient_bytes, bool must_record, bool accumulates) {
  tape::Situation situation{.key = static_cast<tape::Key>(key)};
  for (const TorchTensor& part : parts_of(batch)) {
    situation.key = tape::mix(situation.key, part.place.type + part.place.shape.size());
    situation.batch.insert(situation.batch.end(), part.place.shape.begin(), part.place.shape.end());
    situation.batch_bytes += part.bytes;
  }
  const auto next_node = nb::cast<tape::NodeNumber>(torch().next_node_number());
  return tape.core->open_step(std::move(situation), {budget_bytes, resident_bytes, gradient_bytes,
                                                     next_node, must_record, accumulates});
}

// Turns Python's BudgetError into the core's, which catches it to try another request.
tape::FindPlan from_python(const PythonPlanner& planner) {
  return [&planner](const tape::PlanRequest& request) -> Plan {
    try {
      return planner(request);
    } catch (const nb::python_error& error) {
      if (!error.matches(nb::module_::import_("remate._errors").attr("BudgetError"))) throw;
      throw BudgetError(nb::str(error.value()).c_str(),
                        nb::cast<Bytes>(error.value().attr("smallest_budget")));
    }
  };
}

// Returns the plan, and whether forward has gone over the budget.
std::pair<BoundPlan, bool> plan_backward(BoundTape& tape, const tape::StepGraph& source,
                                         const tape::Forward& forward, const PythonPlanner& planner,
                                         const tape::Lesson& lesson, Bytes unsplit_peak) {
  tape::Tape& core = *tape.core;
  tape::Choice choice =
      tape::choose(source, forward, core.storages.residents.is_sharded, from_python(planner));
  for (Plan* plan : {&choice.best.plan, &choice.usable.plan}) {
    plan->plain_peak_bytes = std::max(plan->plain_peak_bytes, unsplit_peak);
  }
  core.learn(choice.best, lesson);
  BoundPlan plan{core.with_host_time(choice.usable, lesson.tick), choice.usable.graph};
  core.prepare_backward(std::move(choice.usable.script));
  return {std::move(plan), choice.has_overshot};
}

// Gives saved tensors data so that their node can be probed. The `real` ones are recomputed, and
// any other whose cell is missing gets zeros.
void lend_stand_ins(const std::vector<TorchSaved*>& all, const std::vector<TorchSaved*>& real) {
  const Repeating repeating;
  std::vector<CellPtr> cells;
  cells.reserve(real.size());
  for (const TorchSaved* saved : real) cells.push_back(saved->entry->cell);
  const std::vector<tape::BufferPtr> made =
      tape::remake(cells, real.empty() ? nullptr : real.front()->tape->storages.offloader.get());
  std::unordered_map<const tape::Cell*, tape::BufferPtr> buffers;
  for (std::size_t at = 0; at < cells.size(); ++at) buffers[cells[at].get()] = made[at];
  for (TorchSaved* saved : all) {
    const tape::Cell& cell = *saved->entry->cell;
    tape::BufferPtr& buffer = buffers[&cell];
    if (!buffer && cell.is_at_hand()) buffer = cell.buffer;
    if (!buffer) {
      const nb::object& device = element_type(saved->place.type).device;
      buffer = std::make_shared<TorchBuffer>(torch().native.attr("zeros")(cell.bytes, device));
    }
    saved->stand_in = buffer;
  }
}

void bind_saved(nb::module_& module) {
  nb::class_<TorchSaved>(module, "Saved")
      .def_prop_ro("tape", [](const TorchSaved& self) { return self.tape_object; })
      .def_prop_ro("node", [](const TorchSaved& self) { return self.node; })
      .def_prop_ro("cell", [](const TorchSaved& self) { return self.entry->cell->number; })
      .def_prop_ro("missing_bytes",
                   [](const TorchSaved& self) {
                     const tape::Cell& cell = *self.entry->cell;
                     return cell.is_at_hand() ? 0 : cell.bytes;
                   })
      .def_prop_ro(
          "layout",
          [](const TorchSaved& self) {
            const ElementType& type = element_type(self.place.type);
            return torch().native.attr("Layout")(
                tuple_of(self.place.shape), tuple_of(self.place.strides), type.dtype, type.device);
          },
          nb::sig("def layout(self) -> typing.Any"))
      .def_prop_ro("is_last_use",
                   [](const TorchSaved& self) {
                     const std::optional<tape::Replay>& replay = self.tape->replay;
                     return replay && self.entry && replay->is_last_use(self, *self.entry->cell);
                   })
      .def("drop_stand_in", [](TorchSaved& self) { self.stand_in.reset(); });
  module.def(
      "graph_of", [](const BoundPlan& plan) { return plan.graph; }, "plan"_a);
  module.def("lend_stand_ins", &lend_stand_ins, "saved"_a, "real"_a);
}

void bind_pass(nb::module_& module) {
  nb::class_<tape::FunctionUse>(module, "FunctionUse")
      .def_ro("peak_bytes", &tape::FunctionUse::peak_bytes)
      .def_ro("made_bytes", &tape::FunctionUse::made_bytes);
  nb::class_<BoundPass>(module, "Pass")
      .def(
          "__init__",
          [](BoundPass* self, BoundTape& tape, Bytes gradient_bytes) {
            new (self) BoundPass{tape.core->add_pass(gradient_bytes)};
          },
          "tape"_a, "gradient_bytes"_a)
      .def_prop_rw(
          "is_finished", [](const BoundPass& self) { return self.core->is_finished; },
          [](BoundPass& self, bool is_finished) { self.core->is_finished = is_finished; })
      .def_prop_ro("step", [](const BoundPass& self) { return self.core->step; })
      .def_prop_ro("peak_bytes", [](const BoundPass& self) { return self.core->peak_bytes; })
      .def("functions", [](const BoundPass& self) { return self.core->functions; })
      .def("layers",
           [](const BoundPass& self) {
             std::map<tape::NodeNumber, std::string> names;
             for (const auto& [node, layer] : self.core->nodes) names.emplace(node, layer->name);
             return names;
           })
      .def("has_node",
           [](const BoundPass& self, tape::NodeNumber node) {
             const auto& nodes = self.core->nodes;
             return std::any_of(nodes.rbegin(), nodes.rend(),
                                [node](const auto& each) { return each.first == node; });
           })
      .def(
          "saved",
          [](const BoundPass& self) {
            std::vector<TorchSaved*> living;
            for (tape::Saved* saved : self.core->saved) {
              if (saved != nullptr) living.push_back(static_cast<TorchSaved*>(saved));
            }
            return living;
          },
          nb::rv_policy::none)
      .def("drop_copies", [](const BoundPass& self) { self.core->copies.clear(); })
      .def("restore_buffers", [](const BoundPass& self) {
        for (const auto& [id, copy] : self.core->copies) {
          as_torch(copy.original).storage().attr("copy_")(as_torch(copy.before->buffer).storage());
        }
      });
}

void bind_planning(nb::module_& module) {
  using Positions = std::vector<std::size_t>;
  nb::class_<tape::Backward>(module, "Backward")
      .def(nb::init<>())
      .def_rw("gradient_bytes", &tape::Backward::gradient_bytes)
      .def_rw("tangents", &tape::Backward::tangents)
      .def_rw("lasting", &tape::Backward::lasting)
      .def_rw("keeps_graph", &tape::Backward::keeps_graph)
      .def_rw("has_wild_guess", &tape::Backward::has_wild_guess)
      .def(
          "add_stage",
          [](tape::Backward& self, const std::string& name, const std::string& layer,
             tape::NodeNumber node, const std::vector<const TorchSaved*>& saved,
             const Positions& gradients, const Positions& made, double seconds, Bytes workspace,
             Bytes guess, bool unpacks_first, bool may_write, bool reuses_saved) {
            self.stages.push_back({name,
                                   layer,
                                   node,
                                   {saved.begin(), saved.end()},
                                   gradients,
                                   made,
                                   seconds,
                                   workspace,
                                   guess,
                                   unpacks_first,
                                   may_write,
                                   reuses_saved});
          },
          "name"_a, "layer"_a, "node"_a, "saved"_a, "gradients"_a, "made"_a, "seconds"_a,
          "workspace"_a, "guess"_a, "unpacks_first"_a, "may_write"_a, "reuses_saved"_a);
  nb::class_<tape::Frame>(module, "Frame")
      .def(nb::init<std::string, std::vector<std::pair<std::string, Bytes>>, Bytes, double, double,
                    Bytes>(),
           "name"_a, "residents"_a, "step_workspace"_a, "step_seconds"_a, "tick"_a,
           "unsplit_bytes"_a)
      .def(
          "use_offloader",
          [](tape::Frame& self, const tape::Offloader& offloader) {
            self.movables = offloader.movables();
          },
          "offloader"_a)
      .def(
          "suppose",
          [](tape::Frame& self, const tape::Movables& movables) {
            self.movables = std::make_shared<const tape::Movables>(movables);
          },
          "movables"_a);
  nb::class_<tape::PlanRequest>(module, "PlanRequest")
      .def_ro("graph", &tape::PlanRequest::graph)
      .def_ro("orders", &tape::PlanRequest::orders)
      .def_ro("revision", &tape::PlanRequest::revision)
      .def_ro("wants_smallest", &tape::PlanRequest::wants_smallest)
      .def_ro("own_budget", &tape::PlanRequest::own_budget);
  nb::class_<tape::Lesson>(module, "Lesson")
      .def(nb::init<std::int64_t, bool, double, bool>(), "surroundings"_a, "is_reusable"_a,
           "tick"_a, "has_erratic_node"_a);
  nb::class_<tape::Hazards>(module, "Hazards")
      .def_ro("has_erratic_call", &tape::Hazards::has_erratic_call)
      .def_ro("has_sizes_from_data", &tape::Hazards::has_sizes_from_data);
  nb::class_<tape::Forward>(module, "Forward")
      .def(
          "__init__",
          [](tape::Forward* self, const BoundTape& tape, const BoundPass& first,
             Bytes gradient_bytes, bool offloads) {
            new (self) tape::Forward(*tape.core, *first.core, gradient_bytes, offloads);
          },
          "tape"_a, "first"_a, "gradient_bytes"_a, "offloads"_a = false)
      .def(
          "copy",
          [](tape::Forward self, bool offloads) {
            self.set_offloads(offloads);
            return self;
          },
          "offloads"_a)
      .def_prop_ro("workspace", [](const tape::Forward& self) { return self.workspace(); });
  nb::class_<tape::StepGraph>(module, "StepGraph")
      .def(
          "__init__",
          [](tape::StepGraph* self, const BoundTape& tape, const tape::Backward& backward,
             const tape::Frame& frame, const tape::Forward& forward) {
            new (self) tape::StepGraph(*tape.core, backward, frame, forward.workspace());
          },
          "tape"_a, "backward"_a, "frame"_a, "forward"_a)
      .def("unsplit_peak", &tape::StepGraph::unsplit_peak)
      .def("sketch",
           [](const tape::StepGraph& self, const tape::Forward& forward) {
             return std::make_shared<Graph>(self.build({forward.workspace(self.saved())}));
           })
      .def("roomy_sketch", [](const tape::StepGraph& self, const tape::Forward& forward) {
        return std::make_shared<Graph>(self.build({forward.workspace()}));
      });
  module.def("enlarged", &tape::enlarged, "graph"_a, "state_bytes"_a, "workspaces"_a);
  nb::class_<tape::Holdings>(module, "Holdings")
      .def_ro("outside", &tape::Holdings::outside)
      .def_ro("batch", &tape::Holdings::batch)
      .def_ro("outputs", &tape::Holdings::outputs)
      .def_ro("pinned", &tape::Holdings::pinned)
      .def_ro("kept", &tape::Holdings::kept);
}

void bind_tiles(nb::module_& module) {
  using tape::TileRule;
  nb::class_<TileRule>(module, "TileRule")
      .def(nb::init<>())
      .def("open_step", &TileRule::open_step, "budget_bytes"_a, "resident_bytes"_a, "model_width"_a)
      .def("is_wide", &TileRule::is_wide, "width"_a)
      .def("splits_loss", &TileRule::splits_loss, "logit_bytes"_a, "made_bytes"_a)
      .def("count_tiles", &TileRule::count_tiles, "rows"_a, "width"_a, "bytes"_a, "is_head"_a);
  module.def("rows_in_a_loss_tile", &tape::rows_in_a_loss_tile, "rows"_a, "row_bytes"_a,
             "is_gpu"_a);
  module.def("head_gains_by_tiles", &tape::head_gains_by_tiles, "count"_a, "logit_bytes"_a,
             "loss_bytes"_a, "learning_bytes"_a);
  module.def("fills_vectors", &tape::fills_vectors, "elements"_a, "tile_elements"_a, "threads"_a);
}

void bind_experience(nb::module_& module) {
  nb::class_<BoundExperience>(module, "Experience")
      .def(nb::init<>())
      .def_prop_ro(
          "batch_bytes",
          [](const BoundExperience& self) {
            Bytes bytes = 0;
            for (const auto& each : self.core->leftovers) {
              if (!each.is_made && each.storage->is_alive()) bytes += each.bytes;
            }
            return bytes;
          },
          "Of the latest step's inputs, those that are still there.")
      .def(
          "set_offloader",
          [](BoundExperience& self, std::shared_ptr<tape::Offloader> offloader) {
            self.core->offloader = std::move(offloader);
          },
          "offloader"_a.none())
      .def("add_costs", [](BoundExperience& self, const std::vector<StoredCost>& costs) {
        for (const auto& [key, seconds, peak_bytes, workspace] : costs) {
          self.core->costs.add(key, {seconds, peak_bytes, workspace});
        }
      });
}

void bind_recording(nb::class_<BoundTape>& bound) {
  bound
      .def(
          "__init__",
          [](BoundTape* self, const BoundExperience& experience, Rounding rounding) {
            new (self) BoundTape{std::make_shared<tape::Tape>(experience.core)};
            self->core->storages.rounding = rounding;
          },
          "experience"_a, "rounding"_a)
      .def_prop_ro("step", [](const BoundTape& self) { return self.core->step(); })
      .def_prop_ro("first_node", [](const BoundTape& self) { return self.core->origin().node; })
      .def_prop_ro("made_bytes",
                   [](const BoundTape& self) { return self.core->activity.made_bytes; })
      .def_prop_ro("seconds",
                   [](const BoundTape& self) { return self.core->activity.kernel_seconds; })
      .def_prop_ro("hazards", [](const BoundTape& self) { return self.core->hazards; })
      .def_prop_ro("has_saved", [](const BoundTape& self) { return !self.core->saved().empty(); })
      .def_prop_rw(
          "is_resting", [](const BoundTape& self) { return self.core->storages.is_resting; },
          [](BoundTape& self, bool is_resting) { self.core->storages.is_resting = is_resting; })
      .def_prop_ro("is_abandoned", [](const BoundTape& self) { return self.core->is_abandoned; })
      .def_prop_ro("is_recording", [](const BoundTape& self) { return self.core->is_recording(); })
      .def_prop_ro("has_gap", [](const BoundTape& self) { return self.core->has_gap(); })
      .def_prop_ro("has_strayed", [](const BoundTape& self) { return self.core->has_strayed(); })
      .def("count_residents",
           [](BoundTape& self, const Census& census, nb::handle extra, bool is_sharded) {
             self.core->storages.residents = census.residents(extra, is_sharded);
           })
      .def("open_step", &open_step, "batch"_a, "key"_a, "budget_bytes"_a, "resident_bytes"_a,
           "gradient_bytes"_a, "must_record"_a, "accumulates"_a)
      .def("start_recording", [](BoundTape& self) { self.core->start_recording(); })
      .def("forget_past",
           [](BoundTape& self) {
             self.core->storages.forget_past();
             self.core->storages.settle();
           })
      .def("knows",
           [](BoundTape& self, nb::handle tensors) {
             return has_entry(self, tensors, [](const tape::Entry&) { return true; });
           })
      .def_prop_ro("level", [](const BoundTape& self) { return self.core->storages.level(); })
      .def("leave",
           [](BoundTape& self, nb::handle tensors) {
             for (const auto& part : parts_of(tensors)) self.core->leave(part);
           })
      .def("counted_bytes",
           [](BoundTape& self, nb::handle storage) -> Bytes {
             const tape::EntryPtr entry = self.core->storages.find(storage.ptr());
             return entry ? entry->counted_bytes() : 0;
           })
      .def("note_gradients", [](BoundTape& self, Bytes bytes) { self.core->note_gradients(bytes); })
      .def("note_peak",
           [](BoundTape& self, Bytes bytes) {
             Bytes& peak = self.core->experience->graphless_peak;
             peak = std::max(peak, bytes);
           })
      .def("has_made",
           [](BoundTape& self, nb::handle tensors) {
             return has_entry(self, tensors, [](const auto& entry) {
               return entry.is_made && !entry.is_unrelated;
             });
           })
      .def("has_learning_weight",
           [](BoundTape& self, nb::handle tensors) {
             return std::ranges::any_of(parts_of(tensors), [&](const TorchTensor& part) {
               return part.needs_gradient &&
                      self.core->storages.residents.weights.contains(part.storage);
             });
           })
      .def("meet",
           [](BoundTape& self, nb::handle tensors, const BoundPass& reader) {
             for (const auto& part : parts_of(tensors)) self.core->storages.meet(part, reader.core);
           })
      .def("watch",
           [](BoundTape& self, nb::handle tensors) {
             for (const auto& part : parts_of(tensors)) self.core->hand_over(part);
           })
      .def("end_call", [](BoundTape& self, const BoundPass& pass,
                          bool has_graph) { self.core->end_call(*pass.core, has_graph); })
      .def("expose",
           [](BoundTape& self, nb::handle tensors, bool is_lasting) {
             for (const auto& part : parts_of(tensors)) self.core->expose(part.storage, is_lasting);
           })
      .def("note_writes",
           [](BoundTape& self, nb::handle tensors) {
             for (const auto& part : parts_of(tensors)) self.core->note_write(part.storage);
           })
      .def("note_event", [](BoundTape& self, std::int64_t key) { self.core->calls.add_key(key); })
      .def("note_sizes_from_data",
           [](BoundTape& self) { self.core->hazards.has_sizes_from_data = true; })
      .def("cross_border", [](BoundTape& self) { self.core->cross_border(); })
      .def("stop", [](BoundTape& self) { self.core->abandon(); });
}

void bind_replay(nb::class_<BoundTape>& bound) {
  bound.def("close", [](BoundTape& self, std::int64_t key) { self.core->close(key); })
      .def("count_earlier_steps", [](BoundTape& self) { return self.core->count_earlier_steps(); })
      .def("holdings", [](const BoundTape& self) { return self.core->holdings(); })
      .def("make_room", [](BoundTape& self, Bytes size) { self.core->storages.make_room(size); })
      .def("make_all_room",
           [](BoundTape& self) { self.core->storages.make_room(tape::all_possible_room); })
      .def("resume",
           [](BoundTape& self) -> std::optional<BoundPlan> {
             const tape::RoutePtr route = self.core->resume();
             return route ? std::optional(BoundPlan{route->plan, route->graph}) : std::nullopt;
           })
      .def("plan_backward", &plan_backward, "source"_a, "forward"_a, "planner"_a, "lesson"_a,
           "unsplit_peak"_a)
      .def("costs",
           [](const BoundTape& self) {
             std::vector<StoredCost> stored;
             for (const auto& [key, cost] : self.core->measured_costs()) {
               stored.emplace_back(key, cost.seconds, cost.peak_bytes, cost.workspace);
             }
             return stored;
           })
      .def("begin_backward",
           [](BoundTape& self) {
             const Repeating repeating;
             self.core->begin_backward();
           })
      .def("hooked_stages",
           [](const BoundTape& self) {
             return self.core->replay ? self.core->replay->hooked_stages()
                                      : std::map<tape::NodeNumber, std::size_t>();
           })
      .def("reach",
           [](BoundTape& self, std::size_t stage, nb::handle /*gradients*/) {
             const Repeating repeating;
             if (self.core->replay) self.core->replay->reach(stage);
           })
      .def("end_backward", [](BoundTape& self) { self.core->end_backward(); });
}

}  // namespace

void bind_torch_tape(nb::module_& module) {
  bind_experience(module);
  bind_tiles(module);
  nb::class_<BoundTape> bound(module, "Tape");
  bind_saved(module);
  bind_pass(module);
  bind_planning(module);
  bind_recording(bound);
  bind_replay(bound);
}

}  // namespace remate::python
