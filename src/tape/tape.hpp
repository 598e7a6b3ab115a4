// The tape records one thread's calls of a limited model, from the first forward to backward, so
// that saved tensors can be dropped and made again. The user's code runs once, as written:
//
//   user's code      on the tape                                autograd saves
//   a = x @ w        call 0 reads cells X and W, and makes A    X
//   a.relu_()        call 1 reads A, and makes A'               A'
//   b = a.exp()      call 2 reads A', and makes B               B
//   loss = b.sum()   call 3 reads B, and makes L
//
// A cell is a storage's contents between two writes, so `a` has two. Autograd holds references to
// cells in place of tensors. No call made X or W, so they are pinned: the tape holds their memory.
// The memory of A' and B goes when the user's code drops `a` and `b`, unless a plan keeps it.
//
// When backward is called, the calls and autograd's nodes are planned as one graph. A plan that
// keeps only A' runs backward like this:
//
//   repeat call 2 for B;  exp's node;  free B;  relu's node;  free A';  the product's node
//
// The plan is stored as a route. A later step that makes the same calls, at sizes no larger, keeps
// A' during forward and needs no planning.
//
// Cells and calls are defined in cells.hpp, routes in paths.hpp, and the replay in program.hpp.
#pragma once

#include "tape/experience.hpp"
#include "tape/host_time.hpp"

namespace remate::tape {

// What is in memory when backward is called, beside the residents.
struct Holdings {
  Bytes outside = 0;  // the batch, and other tensors that the step read
  Bytes batch = 0;    // the part of `outside` that is not weights
  Bytes outputs = 0;  // made on the tape, and still in the user's hands
  Bytes pinned = 0;
  Bytes kept = 0;
};

// One step's graph is built several times while its plan is chosen. A variant holds what differs.
struct Variant {
  Bytes cut_workspace = 0;  // what the user's forward takes beside the kept cells
  Bytes start_workspace = 0;
  bool has_guesses = false;
  bool carries = false;  // cells that a later backward needs stay in memory
};

// A plan, with the graph that it was made for and the script that carries it out.
struct Schedule {
  Plan plan;
  std::shared_ptr<const Graph> graph;
  Script script;
  bool keeps_all = false;
  Variant variant;
};

// What the front end learnt from walking autograd's graph.
struct Lesson {
  std::int64_t surroundings = 0;  // the value that a later step will pass to `close`
  bool is_reusable = false;       // a later step on this path may skip the walk
  double tick = 0;                // seconds per tick (see host_time.hpp)
  bool has_erratic_node = false;  // a custom backward made an erratic call
};

// What the front end knows of the budget and the loop when a step opens.
struct Opening {
  Bytes budget_bytes = 0;    // 0 if the budget is unknown until there is a plan
  Bytes resident_bytes = 0;  // without the gradients
  Bytes gradient_bytes = 0;
  NodeNumber next_node = 0;
  bool must_record = false;
  bool accumulates = false;  // there has been no update since the latest step
};

class Tape : public std::enable_shared_from_this<Tape> {
 public:
  explicit Tape(std::shared_ptr<Experience> learnt)
      : experience(std::move(learnt)), storages(experience->suspect_sites) {}

  std::vector<PassPtr> passes() const;
  PassPtr add_pass(Bytes gradient_bytes);

  // Begins a step. Returns whether a known route, with a batch at least as large, may serve it.
  bool open_step(Situation situation, const Opening& opening);
  // The saved tensors of this step that autograd still holds.
  std::vector<Saved*> saved() const;
  // Updates the gradients' size after a backward that left saved tensors, as the step may go on.
  void note_gradients(Bytes gradient_bytes);
  // While this is false, autograd keeps real tensors and the tape follows only the step's outline.
  bool is_recording() const { return is_recording_; }
  // Whether an unrecorded step has stopped matching the routes that let it go unrecorded.
  bool has_strayed() const { return !is_recording_ && !outline.is_on_a_route(); }
  void start_recording();
  // Whether some of the step was not recorded.
  bool has_gap() const { return has_gap_; }
  std::int64_t step() const { return step_; }

  void save(Saved& saved, const Tensor& tensor, const PassPtr& owner, NodeNumber node);
  // Registers a saved tensor but not its storage, which `attach` adds if recording starts later.
  void note_saved(Saved& saved, Bytes bytes, const PassPtr& owner, NodeNumber node);
  void attach(Saved& saved, const Tensor& tensor);
  // Watches a tensor that goes back to the user's code, where the recorder cannot see writes.
  void hand_over(const Tensor& tensor);
  // Ends a call of the model. Writes go unseen from here, so saved tensors begin to watch for them.
  void end_call(const Pass& pass, bool has_graph);
  // Treats a storage as written to, since code that the recorder cannot see has its address. A
  // weight is only hashed, to find a write later. `is_lasting` means that the address is kept.
  void expose(StorageId id, bool is_lasting);
  // Must be called before a write that this tape will not record.
  void note_write(StorageId id);
  // Marks the entry to or exit from a sharded module. Its weights are gathered for its own backward
  // only, so the live cells are pinned and no repeat crosses this border.
  void cross_border();
  // Before a call, makes the moves that are due, frees `peak_bytes` and loads the call's weights.
  void visit(Visit visit, Bytes peak_bytes);
  // Drops the kept cells after an interrupt or a refusal. A later backward then throws.
  void abandon();

  // Counts a tensor that was returned to the caller, who may hold it during the next steps.
  void leave(const Tensor& tensor);
  // Counts what the loop still holds of earlier steps, and returns the updated `earlier_bytes`.
  Bytes count_earlier_steps();
  // Ends forward when backward is called. `surroundings` hashes all that a plan depends on besides
  // the step's calls.
  void close(std::int64_t surroundings);
  Holdings holdings() const;
  // The most that the step's passes have held, beside the kept cells.
  Bytes highest_level() const;
  // Finds a known route that serves this backward, and prepares its replay. Returns null if none.
  RoutePtr resume();
  // Stores the schedule as a route for later steps.
  void learn(const Schedule& schedule, const Lesson& lesson);
  // Returns the plan with the host's time for recording or following the step added to its cost.
  Plan with_host_time(const Schedule& schedule, double tick) const;
  // The costs of this step's calls that are worth caching on disk.
  std::map<Key, Cost> measured_costs() const;
  void prepare_backward(Script script) {
    replay.emplace(std::move(script), origin_, storages.offloader);
  }
  // Runs forward again if the cells that the script keeps are not all there.
  void begin_backward();
  void end_backward();
  // Throws Unsupported if the tape was abandoned.
  void check_usable() const;
  // Returns a saved tensor's memory. The replay must have reached the stage that reads the tensor.
  BufferPtr unpack(const Saved& saved);

  // Notes a cell or call that a program may refer to.
  void index(const CellPtr& cell);
  void index(const CallPtr& call);
  // The batch and the outputs, which the loop may hold during the next forward.
  std::vector<Experience::Leftover> leftovers() const;
  const Origin& origin() const { return origin_; }

  std::shared_ptr<Experience> experience;
  Storages storages;
  Follower calls{&Route::calls};
  Follower outline{&Route::outline};
  std::optional<Replay> replay;
  Activity activity;
  Hazards hazards;            // of the step's recorded calls
  std::vector<Visit> visits;  // this step's calls, if it offloads
  // A running hash of the ops that the step has called, from which new cells get their marks.
  Key mark = 0;
  int segment = 0;
  std::int64_t call_count = 0;
  bool reads_history = false;  // some input has a gradient history from before the step
  bool is_abandoned = false;

 private:
  void attach_all();
  std::optional<Script> bind(const std::shared_ptr<const Program>& program) const;
  bool may_reach_earlier_steps() const;

  std::vector<std::weak_ptr<Pass>> passes_;
  std::int64_t step_ = 0;
  std::int64_t saved_count_ = 0;
  Bytes gradient_bytes_ = 0;
  std::int64_t first_keepable_ = 0;  // an earlier backward of the step has dropped older cells
  Origin origin_;
  Situation situation_;
  Ending ending_;
  bool is_recording_ = true;
  bool has_gap_ = false;
  std::vector<std::weak_ptr<Cell>> cells_;
  std::vector<std::weak_ptr<Call>> calls_;
};

}  // namespace remate::tape
