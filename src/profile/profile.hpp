// A step's measured time and memory, by op, by layer and by phase.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "remate/plan.hpp"

namespace remate {

// A record names one of the first four phases. An op's repeats count as "recomputed".
inline constexpr std::array<std::string_view, 5> profile_phases{"forward", "loss", "backward",
                                                                "update", "recomputed"};

// One run of an op, as a front end measured it. A name that comes again is a repeat.
struct OpRecord {
  std::string name;  // as in the graph
  std::string kind;
  std::string layer;
  std::string phase;
  std::vector<double> seconds;  // one for each timed step
  Bytes output_bytes = 0;
  Bytes workspace = 0;
  Bytes memory_bytes = 0;  // the step's whole memory at its highest in this run; 0 if not read
};

// An op, a layer, a phase or the whole step. Times are for one step.
struct ProfileRow {
  std::string name;
  std::size_t runs = 0;
  double seconds = 0;    // the mean
  double deviation = 0;  // the sample standard deviation
  std::array<double, profile_phases.size()> phase_seconds{};
  Bytes output_bytes = 0;  // repeats add none
  Bytes workspace = 0;     // the largest
};

struct Profile {
  std::string name;
  std::optional<std::int64_t> batch_size;
  std::vector<OpRecord> records;  // in the order of running
  std::vector<bool> is_repeat;
  ProfileRow total;
  std::vector<ProfileRow> ops;  // ops and layers are in order of first appearance
  std::vector<ProfileRow> layers;
  std::vector<ProfileRow> phases;  // those that occur

  std::optional<double> samples_per_second() const;
  Bytes peak_bytes() const;  // 0 if memory was not read
};

// Throws InputError for a bad record.
Profile make_profile(std::string name, std::vector<OpRecord> records,
                     std::optional<std::int64_t> batch_size);

// A planned step's records, from each timed run's seconds for every step of the plan, and the
// memory read at every step. Output sizes and workspace are the graph's. Throws InputError if a
// list has another length than the plan.
std::vector<OpRecord> plan_records(const Graph& graph, const Plan& plan,
                                   const std::vector<std::vector<double>>& runs,
                                   const std::vector<Bytes>& memory_bytes);

struct Ranking {
  std::size_t count = 10;
  bool by_memory = false;  // outputs and workspace
  double min_seconds = 0;
  Bytes min_bytes = 0;
};

std::vector<ProfileRow> top_rows(std::vector<ProfileRow> rows, const Ranking& ranking);

// Sets each profiled op's cost to its median time, and scales the others by the same overall ratio.
// Throws InputError if the profile has under half of the graph's ops.
Graph with_measured_costs(Graph graph, const Profile& profile);

}  // namespace remate
