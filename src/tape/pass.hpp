// A forward pass, and what autograd has saved of it.
#pragma once

#include <map>
#include <optional>

#include "tape/cells.hpp"

namespace remate::tape {

struct Entry;
class Tape;
class Saved;

// Autograd numbers its nodes as forward makes them.
using NodeNumber = std::int64_t;

// What the forward of a custom autograd function took.
struct FunctionUse {
  Bytes level_before = 0;
  Bytes peak_bytes = 0;
  Bytes made_bytes = 0;
};

// A visit is one op call in forward, noted so that offloading can move tensors just before it.
struct Visit {
  std::int64_t clock = 0;
  std::optional<std::int64_t> call;  // the Call's number, if the call may be repeated
  std::shared_ptr<const Layer> layer;
  std::vector<StorageId> weights;
  double seconds = 0;
};

struct Level {
  std::int64_t clock = 0;
  Bytes bytes = 0;  // the most held at that clock, beside the kept cells
};

// A pass is one call of the model, with the ops on its outputs that follow, such as the loss.
struct Pass {
  struct Copy {
    BufferPtr original;
    CellPtr before;
  };

  void note_node(NodeNumber node, const std::shared_ptr<const Layer>& layer) {
    if (nodes.empty() || nodes.back().first != node) nodes.emplace_back(node, layer);
  }

  bool is_finished = false;  // a backward has run on this pass
  std::int64_t step = 0;
  Bytes gradient_bytes = 0;  // the gradients that existed while the pass ran
  std::vector<Level> levels;
  Bytes peak_bytes = 0;       // the most that was held, with the kept cells
  std::vector<Saved*> saved;  // null where autograd has let go
  std::vector<std::pair<NodeNumber, std::shared_ptr<const Layer>>> nodes;
  std::map<NodeNumber, FunctionUse> functions;
  // The weights that each custom function read. Its backward may read them without saving them.
  std::map<NodeNumber, std::vector<StorageId>> weights;
  // The model's buffers before this pass wrote to them, so that a refusal can undo the writes.
  std::map<StorageId, Copy> copies;
};
using PassPtr = std::shared_ptr<Pass>;

// What autograd keeps in place of a tensor. It refers to the entry and not to one cell, so it shows
// later writes: some kernels fill a tensor that was saved just before they ran.
class Saved : public Interface {
 public:
  Saved() = default;
  Saved(const Saved&) = delete;
  Saved& operator=(const Saved&) = delete;
  ~Saved() override;

  // Begins to watch the tensor's version. That is slow, so it waits until a write is possible.
  virtual void arm() = 0;
  // Called when recording starts mid-step. Hands the real tensor to Tape::attach.
  virtual void give_up_tensor() = 0;

  std::shared_ptr<Tape> tape;
  PassPtr owner;
  std::size_t slot = 0;          // the position in `owner->saved`
  std::shared_ptr<Entry> entry;  // null while the tape is not recording
  std::int64_t number = 0;
  NodeNumber node = 0;  // autograd's newest node when the tensor was saved
  BufferPtr stand_in;   // what the tensor unpacks to while its node is probed
};

}  // namespace remate::tape
