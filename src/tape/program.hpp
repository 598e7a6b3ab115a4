// What to repeat and free during a backward, in terms that hold for every step on the same path.
#pragma once

#include <optional>
#include <unordered_map>

#include "tape/offloader.hpp"
#include "tape/pass.hpp"

namespace remate::tape {

// The tape's counters at the start of a step. A program's numbers are relative to these, so that
// they hold for later steps too.
struct Origin {
  std::int64_t cell = 0;
  std::int64_t call = 0;
  std::int64_t saved = 0;
  NodeNumber node = 0;
};

// A plan as the repeats and frees to perform between autograd's nodes.
struct Program {
  // Repeats a call, frees cells, or both. Each is given by its position in `calls` or `cells`.
  struct Action {
    std::optional<std::size_t> call;
    std::vector<std::size_t> frees;  // once the call has run
    std::int64_t step = 0;           // the plan's step, counted from the end of forward
  };
  // One of autograd's nodes. The actions before `start` must precede it, and those from `start` to
  // `end` free what it was the last to read.
  struct Stage {
    NodeNumber node = 0;
    std::int64_t step = 0;
    std::size_t start = 0;
    std::size_t end = 0;
    // The replay learns that a node has begun when the node unpacks a saved tensor. A node that
    // might allocate first, or unpack nothing, needs a hook instead.
    bool needs_hook = false;
    // The saved tensors that the node gets as copies, since it might write to them and a later
    // repeat reads them.
    std::vector<std::int64_t> lent;
  };

  std::vector<std::int64_t> cells;
  std::vector<std::int64_t> calls;
  std::vector<std::size_t> kept;     // the cells that must be there when backward starts
  std::vector<std::size_t> carried;  // the cells that stay for a later backward
  std::vector<Action> forward;       // runs forward again if kept cells are missing
  std::vector<Action> actions;
  std::vector<Stage> stages;
  std::unordered_map<std::int64_t, std::size_t> stage_of_saved;
  MoveScriptPtr moves;              // for the user's forward and `actions`; null if none fit
  MoveScriptPtr moves_after_rerun;  // for `forward` and `actions`
};

// A script is a program bound to one step's cells and calls. It is ready if no kept cell is lost.
struct Script {
  bool is_ready() const;

  std::shared_ptr<const Program> program;
  std::vector<CellPtr> cells;
  std::vector<CallPtr> calls;
};

// Follows a script while autograd runs.
class Replay {
 public:
  Replay(Script script, const Origin& origin, std::shared_ptr<Offloader> offloader = nullptr)
      : script_(std::move(script)), origin_(origin), offloader_(std::move(offloader)) {}

  const Program& program() const { return *script_.program; }
  std::optional<std::size_t> stage_of(const Saved& saved) const;
  NodeNumber node_of(std::size_t stage) const {
    return origin_.node + program().stages[stage].node;
  }
  bool has_work_before(std::size_t stage) const { return next_ < program().stages[stage].start; }

  // The stages that need a hook, by their nodes.
  std::map<NodeNumber, std::size_t> hooked_stages() const;

  // `kept` are the cells that forward held for the plan.
  void begin(const std::vector<CellPtr>& kept);
  void reach(std::size_t stage);
  void leave(std::size_t stage);
  // Returns a copy of the cell if the saved tensor is among its stage's `lent`, or else null.
  BufferPtr lend(const Saved& saved, const Cell& cell);
  // Whether the saved tensor's stage is under way, and nothing reads the cell after it.
  bool is_last_use(const Saved& saved, const Cell& cell) const;
  // Frees what the repeats made, and returns the cells that stay for a later backward.
  std::vector<CellPtr> end();

 private:
  bool frees(const Program::Action& action, const Cell& cell) const;
  void perform(const Program::Action& action) const;
  void begin_moves(bool is_ready);
  void make_moves(std::int64_t step) const;
  CellPtr find_cell(std::int64_t number) const;

  Script script_;
  Origin origin_;
  std::shared_ptr<Offloader> offloader_;
  std::int64_t cut_ = 0;  // the position of forward's end in the move script being followed
  std::unordered_map<std::int64_t, CellPtr> cells_by_number_;
  std::size_t next_ = 0;
  std::unordered_map<const Cell*, BufferPtr> copies_;
};

}  // namespace remate::tape
