// What a front end says about a training step, in the order that the framework runs it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "remate/graph.hpp"

namespace remate {

using ValueId = std::int32_t;  // a framework's tensor: a storage or a view of one
using NodeId = std::int32_t;   // a framework's op, views included

// How an allocator turns a request into a block.
enum class Rounding : std::uint8_t { none, cuda };

// The most memory that an allocation can take. PyTorch's CUDA allocator rounds up to 512 bytes, and
// for a request above 1 MiB it may hand out a block that is up to 1 MiB too large.
constexpr Bytes block_bytes(Bytes bytes, Rounding rounding) {
  constexpr Bytes unit = 512, large = 1 << 20;
  if (rounding == Rounding::none || bytes <= 0) return bytes;
  return (bytes + unit - 1) / unit * unit + (bytes > large ? large : 0);
}

struct ValueRecord {
  std::vector<std::int64_t> shape;
  Bytes bytes = 0;                 // the storage's size, or for a view that of its own elements
  std::optional<ValueId> view_of;  // the input whose storage it shares
};

enum class Effect : std::uint8_t {
  none,
  random,   // draws from a generator that can be rewound: keeps its order, may repeat
  first,    // only its first run has an effect, ordered by `after`; it may repeat
  ordered,  // runs once, in order with the other ordered and random nodes
  outside,  // the caller's code, which keeps its inputs: the program is cut here
};

struct NodeRecord {
  std::string name;
  std::string kind;
  std::string layer;
  Phase phase = Phase::unspecified;
  std::vector<ValueId> inputs;
  std::vector<ValueRecord> outputs;
  std::vector<ValueId> writes;  // inputs that it changes in place
  std::vector<NodeId> after;
  Effect effect = Effect::none;
  std::optional<double> seconds;  // estimated if not measured
  Bytes workspace = 0;
  // Inputs that the kernel overwrites with its first output if nothing else holds them.
  std::vector<ValueId> reusable;
  // A loop or conditional. Its seconds are summed from its ops', which may be estimates.
  bool is_block = false;
};

}  // namespace remate
