// A graph as planners read it: only produced tensors, each edge once, and every rule about order
// as a precedence between two ops.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "remate/graph.hpp"

namespace remate {

using Steps = std::vector<OpId>;

struct Input {
  TensorId tensor = 0;
  Bytes reused = 0;  // the bytes that an output takes over if this is the copy's last read
};

// One end of a rule that an earlier op runs before a later op's first run.
struct Precedence {
  enum class Kind : std::uint8_t {
    first_run,  // only the earlier op's first run must come before
    every_run,  // all its runs must come before: it reads what the later op overwrites
    courtesy,   // two writes to one tensor: the format lets them swap, but planners do not
  };

  OpId op = 0;
  Kind kind = Kind::first_run;
};

struct Problem {
  struct Op {
    double cost = 0;  // as a share of the plain cost
    Bytes output_bytes = 0;
    Bytes workspace = 0;
    bool runs_once = false;
    std::vector<Input> inputs;
    std::vector<TensorId> outputs;
    std::vector<Precedence> earlier;
    std::vector<Precedence> later;
  };

  struct Tensor {
    Bytes bytes = 0;  // 0 if it is resident
    OpId producer = 0;
    bool is_output = false;
    std::vector<OpId> readers;
  };

  std::vector<Op> ops;
  std::vector<Tensor> tensors;
  Bytes resident_bytes = 0;

  OpId op_count() const { return static_cast<OpId>(ops.size()); }
  TensorId tensor_count() const { return static_cast<TensorId>(tensors.size()); }
};

// The graph must be valid.
Problem make_problem(const Graph& graph);

// The same problem with costs that follow from sizes alone.
Problem with_structural_costs(Problem problem);

// The least memory that a run of the op takes, resident tensors included.
Bytes least_memory(const Problem& problem, OpId op);

// The memory of the op that needs most: no plan has a lower peak.
Bytes largest_op_memory(const Problem& problem);

// The memory at each step of a valid schedule, resident tensors included.
std::vector<Bytes> memory_by_step(const Problem& problem, std::span<const OpId> steps);

}  // namespace remate
