// Turns a tape and its backward into a Graph, and a plan of that into a program.
//
// The graph's ops are: the user's forward, its calls, its end, the stages and the optimizer's step.
#pragma once

#include "tape/tape.hpp"

namespace remate::tape {

// One of autograd's nodes. Its gradients are positions in Backward::gradient_bytes.
struct Stage {
  std::string name;
  std::string layer;
  NodeNumber node = 0;
  std::vector<const Saved*> saved;
  std::vector<std::size_t> gradients;
  std::vector<std::size_t> made;
  double seconds = 0;
  Bytes workspace = 0;
  Bytes guess = 0;             // more workspace, of a node that has yet to be seen to run
  bool unpacks_first = false;  // before it allocates anything
  bool may_write = false;      // to what it saved
  bool reuses_saved = false;   // its first gradient overwrites its first saved tensor, if that dies
};

struct Backward {
  std::vector<Stage> stages;
  std::vector<Bytes> gradient_bytes;
  std::vector<std::size_t> tangents;  // the gradients that come from outside the stages
  std::vector<std::size_t> lasting;   // those that are still there at the end
  bool keeps_graph = false;
  bool has_wild_guess = false;  // nothing like one of its nodes has been seen to run
};

// What a step holds and does beside the cells and calls that are planned.
struct Frame {
  std::string name;
  std::vector<std::pair<std::string, Bytes>> residents;
  Bytes step_workspace = 0;
  double step_seconds = 0;
  double tick = 0;          // in seconds
  Bytes unsplit_bytes = 0;  // what the plain step's loss would hold beyond this one's
  // Their bytes are among the residents', and their updates stand for the optimizer's step.
  std::shared_ptr<const Movables> movables;
};

// The memory of the user's forward as it ran, above what is still held at backward.
class Forward {
 public:
  // It covers the passes from `first` on.
  Forward(const Tape& tape, const Pass& first, Bytes gradient_bytes, bool offloads = false);

  // The most that it takes beside these cells, if it keeps them. One that offloads has
  // moved all that it can, and holds only the weights of its call.
  Bytes workspace(std::vector<CellPtr> kept = {}) const;
  // With all that it did keep, which an earlier plan chose.
  Bytes peak_bytes() const { return peak_bytes_ + carried_bytes_; }
  void set_offloads(bool offloads) { offloads_ = offloads; }
  const std::vector<Visit>& visits() const { return visits_; }
  // With these cells kept and no moves: the most before the first visit, and from each to the next.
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
  // The same, with nothing movable.
  Graph build_fixed(const Variant& variant) const;
  // The plain step's peak at its loss, if this step's loss is split, or else 0.
  Bytes unsplit_peak() const;
  OpId cut() const { return 1 + static_cast<OpId>(calls_.size()); }
  // Null if the op is no stage.
  const Stage* stage_at(OpId op) const;
  // The saved cells that a plan may drop.
  const std::vector<CellPtr>& saved() const { return saved_; }
  // Those that autograd will still hold after this backward.
  const std::vector<CellPtr>& waiting() const { return waiting_; }
  // Of those that this backward does not read.
  Bytes unread_bytes() const;
  const std::vector<CallPtr>& calls() const { return calls_; }
  const Backward& backward() const { return backward_; }
  const Origin& origin() const { return origin_; }
  // Null if nothing is offloaded.
  const std::shared_ptr<const Movables>& movables() const { return frame_.movables; }
  std::vector<StorageId> weights_of(OpId op) const;
  // Those that the graph has a tensor for.
  std::vector<CellPtr> loose(std::vector<CellPtr> cells) const;

  // Orders that keep the last few segments whole, and repeat each other one on demand.
  std::vector<std::vector<OpId>> orders_by_segment() const;
  // The same steps, with each repeat put off until a stage that has saved something.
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
  std::unordered_set<const Cell*> read_;  // the same as `saved_`
  std::vector<CallPtr> calls_;
  std::map<NodeNumber, std::vector<StorageId>> function_weights_;
};

// A step's graph with more optimizer state, and with more workspace for some stages. Those are
// counted from the end: 0 is the optimizer's step, and 1 is the last of autograd's nodes.
Graph enlarged(Graph graph, Bytes state_bytes, const std::map<std::size_t, Bytes>& workspaces);

}  // namespace remate::tape
