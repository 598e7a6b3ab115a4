// Choosing which tensors to free and recompute, or to move out and back.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "remate/budget.hpp"
#include "remate/errors.hpp"
#include "remate/graph.hpp"

namespace remate {

// Stores and loads run beside the ops, and a tensor takes memory from its load to its free.
struct Move {
  enum class Kind : std::uint8_t { store, free, load };

  Kind kind = Kind::store;
  TensorId tensor = 0;
  std::int64_t step = 0;  // the move precedes this index in Plan::steps, or follows the last

  bool operator==(const Move&) const = default;
};

struct Offloading {
  std::vector<Move> moves;
  std::vector<TensorId> away;  // the resident tensors that are out when the step begins and ends

  bool empty() const { return moves.empty() && away.empty(); }
  bool operator==(const Offloading&) const = default;
};

struct Plan {
  std::vector<OpId> steps;  // with repeats; every op runs at least once
  Bytes budget_bytes = 0;   // 0 where a plan file states none
  Bytes peak_bytes = 0;
  double cost = 0;
  double overhead = 0;        // cost / plain cost - 1
  double overhead_bound = 0;  // no valid plan within the budget has a lower overhead
  std::string solver;
  std::string graph_fingerprint;
  Bytes resident_bytes = 0;
  Bytes plain_peak_bytes = 0;
  std::optional<double> gap;  // from milp: the share of the cost that a staged plan may yet save
  Offloading offloading;
  Bytes stored_bytes = 0;  // per step, counting only tensors that have changed
  Bytes loaded_bytes = 0;

  bool operator==(const Plan&) const = default;
};

struct Progress {
  double fraction = 0;                  // of the work, from 0 to 1
  std::optional<double> best_overhead;  // once a plan fits
};

// Where Chen's rules may put a checkpoint.
enum class Candidates : std::uint8_t { articulation, linear };

// docs/solvers.md describes each solver. An option that the solver does not take is an error.
struct PlanOptions {
  std::string solver = "auto";
  std::optional<double> time_limit;  // seconds; once a plan fits, it cuts the search short
  int threads = 0;                   // 0: all cores
  std::uint64_t seed = 0;
  bool prove = false;                    // tighten overhead_bound with an integer program
  std::optional<Candidates> candidates;  // chen-sqrt and chen-greedy; articulation by default
  std::optional<Bytes> segment_bytes;    // chen-greedy; by default it sweeps
  std::optional<int> snapshots;          // revolve; by default it sweeps
  std::vector<std::string> keep;         // keep: names of tensors or ops
  std::optional<double> threshold;       // lp-rounding; by default it sweeps
  bool random_rounding = false;          // lp-rounding
  // Called on the caller's thread, several times a second. Throw from it to stop planning.
  std::function<void(const Progress&)> on_progress;
};

// Throws BudgetError if it finds no plan within the budget, and InputError for bad arguments.
Plan plan(const Graph& graph, const Budget& budget, const PlanOptions& options = {});

// Replays the plan and returns it with the figures found. Throws InvalidPlan if it breaks a rule
// or exceeds its budget or stated peak, and InputError if it was made for another graph.
Plan verify(const Graph& graph, const Plan& plan);

// Reads a plan file, gzipped or not. "-" is standard input.
Plan load_plan(const std::filesystem::path& path);

// Replaces the file atomically. A name that ends in ".gz" is gzipped.
void save_plan(const Plan& plan, const std::filesystem::path& path);

}  // namespace remate
