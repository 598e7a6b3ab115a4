// Turns a plan into straight-line instructions that a front end follows one by one.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "capture/builder.hpp"

namespace remate {

// A variable of the program. Each is set once. The residents are the first ones, in their order.
using Slot = std::int32_t;

struct Instruction {
  enum class Kind : std::uint8_t {
    run,             // call the node; also how a view is rebuilt
    copy,            // clone a storage that the next run changes while the old one is still needed
    save_random,     // the state of the node's generator
    restore_random,  // set the node's generator to a saved state
    free,            // drop the inputs
    cut,             // hand the inputs to the caller, and resume with the outputs
  };

  Kind kind = Kind::run;
  NodeId node = no_node;
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
  bool repeat = false;  // the node has run before
  // A reusable input that dies here. The plan counts on the first output taking its place.
  std::optional<Slot> spent;
  std::int64_t step = 0;  // its step in the plan; results are rebuilt after the last step
};

struct Program {
  std::vector<Instruction> instructions;
  std::vector<Slot> results;
  std::vector<Bytes> held_bytes;  // as each step begins
};

// Throws InvalidPlan unless the steps are a valid plan for the capture's graph.
Program lower(const Capture& capture, std::span<const OpId> steps);

}  // namespace remate
