// A training step as ops over tensors. docs/formats.md defines each field.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace remate {

using Bytes = std::int64_t;
using OpId = std::int32_t;      // an index into Graph::ops
using TensorId = std::int32_t;  // an index into Graph::tensors

enum class Phase : std::uint8_t { unspecified, forward, backward, update };
enum class CostUnit : std::uint8_t { seconds, relative };

// One storage. If no op produces it, it is resident throughout the step.
struct Tensor {
  std::string name;
  Bytes bytes = 0;
  bool movable = false;  // a plan may store it elsewhere, and load it again

  bool operator==(const Tensor&) const = default;
};

// Where an op is the last reader of `input`, `output` takes over its bytes.
struct Reuse {
  TensorId output = 0;
  TensorId input = 0;

  bool operator==(const Reuse&) const = default;
};

struct Op {
  std::string name;
  double cost = 0;
  std::vector<TensorId> inputs;
  std::vector<TensorId> outputs;
  std::string kind;
  std::string layer;
  Phase phase = Phase::unspecified;
  Bytes workspace = 0;               // held only while it runs
  bool recomputable = true;          // false: it runs exactly once
  std::vector<OpId> after;           // ops that must have run before it
  std::vector<TensorId> overwrites;  // resident tensors that it changes
  bool barrier = false;              // no op's first run crosses it
  std::vector<Reuse> reuses;

  bool runs_once() const { return !recomputable || barrier || !overwrites.empty(); }
  bool operator==(const Op&) const = default;
};

// The speed of moves to and from where movable tensors are stored, in bytes per unit of cost.
struct Bandwidth {
  double load = 0;
  double store = 0;
  double release = 0;    // a store of a tensor that has not changed since its last one
  double latency = 0;    // the cost of starting a store or a load, during which no op runs
  double copy_cost = 0;  // a further such cost, per byte of a produced tensor's first store

  bool operator==(const Bandwidth&) const = default;
};

struct Graph {
  std::string name;
  CostUnit cost_unit = CostUnit::seconds;
  std::vector<Tensor> tensors;
  std::vector<Op> ops;  // in a valid order: the plain schedule
  std::vector<TensorId> outputs;
  std::optional<Bandwidth> bandwidth;  // without it nothing moves

  bool operator==(const Graph&) const = default;
};

// Throws InputError at the graph's first fault.
void validate(const Graph& graph);

// Identifies a graph by all that decides whether a plan is valid and its peak: no names or costs.
std::string fingerprint(const Graph& graph);

// Reads and validates a graph file, gzipped or not. "-" is standard input.
Graph load_graph(const std::filesystem::path& path);

// Replaces the file atomically. A name that ends in ".gz" is gzipped.
void save_graph(const Graph& graph, const std::filesystem::path& path);

}  // namespace remate
