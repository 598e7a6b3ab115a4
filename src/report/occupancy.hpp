// What fills the memory at each step of a schedule: by tensor, by role and by layer.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "schedule/simulate.hpp"

namespace remate {

// In the order in which a plot stacks them. docs/reports.md says how a tensor gets its role.
enum class Role : std::uint8_t { weights, optimizer_state, gradients, activations, workspace };

inline constexpr std::size_t role_count = 5;
inline constexpr std::array<std::string_view, role_count> role_names{
    "weights", "optimizer state", "gradients", "activations", "workspace"};

// What the front ends call each tensor of the batch.
inline constexpr std::string_view batch_tensor_name = "input";

// Whether a resident tensor of this name stands for the batch, or for what has come of it.
bool is_made_of_batch(std::string_view name);

using RoleBytes = std::array<Bytes, role_count>;

// The op's layer or, if it states none, its name up to the last slash.
std::string_view layer_of(const Op& op);

Bytes output_bytes(const Graph& graph, const Op& op);

struct TensorUse {
  Role role = Role::weights;
  std::string_view layer;  // its producer's or, if it is resident, its first reader's
};

// The bytes that a tensor holds over a range of steps. Bytes that an output takes over count as the
// output's.
struct Holding {
  TensorId tensor = 0;
  Step first = 0;
  Step last = 0;
  Bytes bytes = 0;

  bool covers(Step step) const { return first <= step && step <= last; }
};

struct Occupancy {
  Simulation simulation;
  std::vector<TensorUse> uses;
  std::vector<Holding> holdings;   // with the op's workspace, they add up to each step's memory
  std::vector<RoleBytes> by_role;  // at each step
  std::vector<bool> is_repeat;     // at each step
};

// The graph and the steps must be valid.
Occupancy find_occupancy(const Graph& graph, std::span<const OpId> steps,
                         const Offloading& offloading = {});

}  // namespace remate
