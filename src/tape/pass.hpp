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

// A call of forward, before which moves can be made.
struct Visit {
  std::int64_t clock = 0;
  std::optional<std::int64_t> call;  // its number, if it may be repeated
  std::shared_ptr<const Layer> layer;
  std::vector<StorageId> weights;
  double seconds = 0;
};

struct Level {
  std::int64_t clock = 0;
  Bytes bytes = 0;  // the most that was held then, beside the kept cells
};

// A call of the model and what follows from it.
struct Pass {
  struct Copy {
    BufferPtr original;
    CellPtr before;
  };

  void note_node(NodeNumber node, const std::shared_ptr<const Layer>& layer) {
    if (nodes.empty() || nodes.back().first != node) nodes.emplace_back(node, layer);
  }

  bool is_finished = false;  // it has had a backward
  std::int64_t step = 0;
  Bytes gradient_bytes = 0;  // of the gradients that were there while it ran
  std::vector<Level> levels;
  Bytes peak_bytes = 0;       // the most that was held, with the kept cells
  std::vector<Saved*> saved;  // null where autograd has let go
  std::vector<std::pair<NodeNumber, std::shared_ptr<const Layer>>> nodes;
  std::map<NodeNumber, FunctionUse> functions;
  // Those that each of them read. Its backward may read them too, without having saved them.
  std::map<NodeNumber, std::vector<StorageId>> weights;
  std::map<StorageId, Copy> copies;  // of the model's buffers, so that a refusal can undo a write
};
using PassPtr = std::shared_ptr<Pass>;

// What autograd keeps in place of a tensor. Like the tensor it shows later writes, since some
// kernels fill what was saved just before they ran.
class Saved : public Interface {
 public:
  Saved() = default;
  Saved(const Saved&) = delete;
  Saved& operator=(const Saved&) = delete;
  ~Saved() override;

  // Begins to watch the tensor's version. That is slow, so it waits until a write is possible.
  virtual void arm() = 0;
  // Puts on the tape the tensor that it has kept so far, by calling Tape::attach.
  virtual void give_up_tensor() = 0;

  std::shared_ptr<Tape> tape;
  PassPtr owner;
  std::size_t slot = 0;          // in the owner's list
  std::shared_ptr<Entry> entry;  // null while the tape is not recording
  std::int64_t number = 0;
  NodeNumber node = 0;  // the latest at the time
  BufferPtr stand_in;   // what it unpacks to in a probe
};

}  // namespace remate::tape
