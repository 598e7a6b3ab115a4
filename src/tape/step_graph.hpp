// Turns a tape and its backward into a Graph, and a plan for that graph into a program.
//
// The graph's ops are, in order: the user's forward as one op, the calls that may be repeated, the
// *cut* that marks the end of forward, the stages, and the optimizer's step.
#pragma once

#include "tape/tape.hpp"

namespace remate::tape {

// A stage is one of autograd's nodes. It reads `gradients` and makes `made`, which are positions in
// Backward::gradient_bytes.
struct Stage {
  std::string name;
  std::string layer;
  NodeNumber node = 0;
  std::vector<const Saved*> saved;
  std::vector<std::size_t> gradients;
  std::vector<std::size_t> made;
  double seconds = 0;
  Bytes workspace = 0;
  Bytes guess = 0;             // extra workspace, guessed for a node that has not run yet
  bool unpacks_first = false;  // the node unpacks a saved tensor before it allocates anything
  bool may_write = false;      // the node may write to its saved tensors
  bool reuses_saved = false;   // its first gradient overwrites its first saved tensor, if dying
};

struct Backward {
  std::vector<Stage> stages;
  std::vector<Bytes> gradient_bytes;
  std::vector<std::size_t> tangents;  // the gradients that come from outside the stages
  std::vector<std::size_t> lasting;   // the gradients that are still there at the end
  bool keeps_graph = false;
  bool has_wild_guess = false;  // some guess has no measurement of a similar node behind it
};

// A frame is the part of a step around the planned cells and calls: its residents and its update.
struct Frame {
  std::string name;
  std::vector<std::pair<std::string, Bytes>> residents;
  Bytes step_workspace = 0;
  double step_seconds = 0;
  double tick = 0;          // seconds per tick (see host_time.hpp)
  Bytes unsplit_bytes = 0;  // how much more the loss would hold if it were not split into tiles
  // What may be offloaded. `residents` includes its bytes, and its updates replace the optimizer's
  // step.
  std::shared_ptr<const Movables> movables;
};

// The memory of the user's forward as it ran, above what is still held at backward.
class Forward {
 public:
  // Covers the passes from `first` on.
  Forward(const Tape& tape, const Pass& first, Bytes gradient_bytes, bool offloads = false);

  // The most that forward takes beside the `kept` cells. If it offloads, it is assumed to have
  // moved out all that it can, and to hold only the weights of the current call.
  Bytes workspace(std::vector<CellPtr> kept = {}) const;
  // Forward's actual peak, which includes the cells that an earlier plan told it to keep.
  Bytes peak_bytes() const { return peak_bytes_ + carried_bytes_; }
  // The same without what the loop will hold of this step during the next one.
  Bytes own_peak_bytes() const { return peak_bytes_; }
  void set_offloads(bool offloads) { offloads_ = offloads; }
  const std::vector<Visit>& visits() const { return visits_; }
  // Forward's peak before the first visit and from each visit to the next, with these cells kept
  // and no moves.
  std::vector<Bytes> levels_by_visit(std::vector<CellPtr> kept) const;

 private:
  std::vector<Level> levels_;
  std::vector<Visit> visits_;
  Bytes weight_bytes_;
  bool offloads_;
  Bytes peak_bytes_ = 0;
  Bytes carried_bytes_ = 0;  // what the loop holds during the next forward only
};

class StepGraph {
 public:
  // The cells that the user's code holds now are there throughout backward.
  StepGraph(const Tape& tape, Backward backward, Frame frame, Bytes forward_workspace);

  Graph build(const Variant& variant) const;
  // Like `build`, but with nothing movable.
  Graph build_fixed(const Variant& variant) const;
  // The plain step's peak at its loss, if this step's loss is split, or else 0.
  Bytes unsplit_peak() const;
  OpId cut() const { return 1 + static_cast<OpId>(calls_.size()); }
  // Returns null if the op is not a stage.
  const Stage* stage_at(OpId op) const;
  // The saved cells that a plan may drop.
  const std::vector<CellPtr>& saved() const { return saved_; }
  // The droppable cells that autograd will still hold after this backward.
  const std::vector<CellPtr>& waiting() const { return waiting_; }
  // The bytes of the waiting cells that this backward does not read.
  Bytes unread_bytes() const;
  const std::vector<CallPtr>& calls() const { return calls_; }
  const Backward& backward() const { return backward_; }
  const Origin& origin() const { return origin_; }
  // Null if nothing is offloaded.
  const std::shared_ptr<const Movables>& movables() const { return frame_.movables; }
  std::vector<StorageId> weights_of(OpId op) const;
  // Returns the loose cells, which are neither pinned nor in hand. Only they are graph tensors.
  std::vector<CellPtr> loose(std::vector<CellPtr> cells) const;

  // Candidate orders for a sharded model. A segment is the calls between two borders of sharded
  // modules. Each order keeps the last few segments whole, and repeats the others on demand.
  std::vector<std::vector<OpId>> orders_by_segment() const;
  // Returns the steps with each repeat put off until the next stage that has a saved tensor.
  std::vector<OpId> postponed(const std::vector<OpId>& steps) const;
  Script script(const std::vector<OpId>& steps, bool carries) const;

 private:
  bool is_loose(const Cell& cell) const { return cell.producer && !in_hand_.contains(&cell); }
  const CallPtr* call_at(OpId op) const;

  Backward backward_;
  Frame frame_;
  Origin origin_;
  Bytes forward_workspace_;
  double other_seconds_;
  Rounding rounding_;
  std::unordered_set<const Cell*> in_hand_;
  std::vector<CellPtr> saved_, waiting_;
  std::unordered_set<const Cell*> read_;  // `saved_` as a set
  std::vector<CallPtr> calls_;
  std::map<NodeNumber, std::vector<StorageId>> function_weights_;
};

// Returns a step's graph with more optimizer state, and more workspace for some ops. The keys of
// `workspaces` count from the end: 0 is the optimizer's step, and 1 is autograd's last node.
Graph enlarged(Graph graph, Bytes state_bytes, const std::map<std::size_t, Bytes>& workspaces);

}  // namespace remate::tape
