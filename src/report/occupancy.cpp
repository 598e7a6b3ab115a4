#include "report/occupancy.hpp"

#include <algorithm>
#include <array>

#include "graph/structure.hpp"

namespace remate {
namespace {

Role role_of_output(Phase phase) {
  if (phase == Phase::update) return Role::workspace;
  return phase == Phase::backward ? Role::gradients : Role::activations;
}

// The front ends give these names to memory whose use the ops do not show.
Role role_of_resident(std::string_view name, bool only_for_update) {
  if (is_made_of_batch(name)) return Role::activations;
  if (name == "bookkeeping" || name == "the allocator's rounding" || name == "reserve" ||
      name == "buffers for a replay") {
    return Role::workspace;
  }
  if (name == "earlier gradients") return Role::gradients;
  return name == "optimizer state" || only_for_update ? Role::optimizer_state : Role::weights;
}

std::vector<TensorUse> tensor_uses(const Graph& graph) {
  const std::vector<OpId> producer = producers(graph);
  const std::vector<std::vector<OpId>> read_by = readers(graph);
  std::vector<TensorUse> uses;
  for (TensorId id = 0; id < std::ssize(graph.tensors); ++id) {
    if (producer[id] != no_op) {
      const Op& op = graph.ops[producer[id]];
      uses.push_back({role_of_output(op.phase), layer_of(op)});
      continue;
    }
    const bool is_read = !read_by[id].empty();
    const bool only_for_update = is_read && std::ranges::all_of(read_by[id], [&](OpId reader) {
                                   return graph.ops[reader].phase == Phase::update;
                                 });
    uses.push_back({role_of_resident(graph.tensors[id].name, only_for_update),
                    is_read ? layer_of(graph.ops[read_by[id].front()]) : ""});
  }
  return uses;
}

std::vector<Holding> find_holdings(const Graph& graph, std::span<const OpId> steps,
                                   const Simulation& simulation) {
  const Step end = std::ssize(steps);
  std::vector<Holding> holdings;
  std::vector<std::vector<Absence>> absences(graph.tensors.size());
  for (const Absence& each : simulation.absences) absences[each.tensor].push_back(each);
  const auto add = [&](const Holding& holding) {
    if (holding.bytes > 0 && holding.first <= holding.last) holdings.push_back(holding);
  };
  const auto hold = [&](Holding holding) {
    for (const Absence& absence : absences[holding.tensor]) {
      if (absence.end <= holding.first || absence.first > holding.last) continue;
      add({holding.tensor, holding.first, absence.first - 1, holding.bytes});
      holding.first = absence.end;
    }
    add(holding);
  };
  const std::vector<OpId> producer = producers(graph);
  for (TensorId id = 0; id < std::ssize(graph.tensors); ++id) {
    if (producer[id] == no_op) hold({id, 0, end - 1, graph.tensors[id].bytes});
  }
  for (const Copy& copy : simulation.copies) {
    const Bytes bytes = graph.tensors[copy.tensor].bytes;
    Bytes taken = 0;
    if (copy.last < end) {
      for (const auto [output, input] : graph.ops[steps[copy.last]].reuses) {
        if (input == copy.tensor) taken = std::min(bytes, graph.tensors[output].bytes);
      }
    }
    hold(
        {copy.tensor, copy.first, taken > 0 ? copy.last - 1 : std::min(copy.last, end - 1), bytes});
    if (taken > 0) hold({copy.tensor, copy.last, copy.last, bytes - taken});
  }
  return holdings;
}

}  // namespace

bool is_made_of_batch(std::string_view name) {
  constexpr std::array<std::string_view, 8> names{batch_tensor_name,
                                                  "earlier passes",
                                                  "outputs",
                                                  "output gradients",
                                                  "retained gradients",
                                                  "tensors that cannot be recomputed",
                                                  "batches fetched ahead",
                                                  "tensors for a later backward"};
  return std::ranges::find(names, name) != names.end();
}

std::string_view layer_of(const Op& op) {
  if (!op.layer.empty()) return op.layer;
  const std::size_t slash = op.name.rfind('/');
  return std::string_view(op.name).substr(0, slash == std::string::npos ? 0 : slash);
}

Bytes output_bytes(const Graph& graph, const Op& op) {
  Bytes bytes = 0;
  for (const TensorId output : op.outputs) bytes += graph.tensors[output].bytes;
  return bytes;
}

Occupancy find_occupancy(const Graph& graph, std::span<const OpId> steps,
                         const Offloading& offloading) {
  Occupancy result{.simulation = simulate(graph, steps, offloading), .uses = tensor_uses(graph)};
  result.holdings = find_holdings(graph, steps, result.simulation);

  std::vector<RoleBytes> change(steps.size() + 1);
  for (const Holding& holding : result.holdings) {
    const auto role = static_cast<std::size_t>(result.uses[holding.tensor].role);
    change[holding.first][role] += holding.bytes;
    change[holding.last + 1][role] -= holding.bytes;
  }
  RoleBytes held{};
  std::vector<bool> has_run(graph.ops.size());
  for (std::size_t step = 0; step < steps.size(); ++step) {
    for (std::size_t role = 0; role < role_count; ++role) held[role] += change[step][role];
    result.by_role.emplace_back(held).back() += graph.ops[steps[step]].workspace;
    result.is_repeat.push_back(has_run[steps[step]]);
    has_run[steps[step]] = true;
  }
  return result;
}

}  // namespace remate
