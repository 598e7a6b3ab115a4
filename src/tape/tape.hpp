// One thread's record of a limited model's passes, from the first forward to backward.
#pragma once

#include "tape/experience.hpp"
#include "tape/host_time.hpp"

namespace remate::tape {

// What is in memory when backward is called, beside the residents.
struct Holdings {
  Bytes outside = 0;  // the batch, and other tensors that the step read
  Bytes batch = 0;    // those of them that are not weights
  Bytes outputs = 0;  // made on the tape, and still in the user's hands
  Bytes pinned = 0;
  Bytes kept = 0;
};

// The sizes in which the graphs of one step differ.
struct Variant {
  Bytes cut_workspace = 0;  // what the user's forward takes beside the cells that are kept
  Bytes start_workspace = 0;
  bool has_guesses = false;
  bool carries = false;  // the cells that wait for a later backward stay
};

struct Schedule {
  Plan plan;
  std::shared_ptr<const Graph> graph;
  Script script;
  bool keeps_all = false;
  Variant variant;
};

// What the front end learnt from walking autograd's graph.
struct Lesson {
  std::int64_t surroundings = 0;  // as a later step will pass them to `close`
  bool is_reusable = false;       // a later step on this path need not walk it
  double tick = 0;                // in seconds
};

// What a step has to begin with.
struct Opening {
  Bytes budget_bytes = 0;    // 0 if only a plan will tell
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

  // Returns whether a route may serve.
  bool open_step(Situation situation, const Opening& opening);
  // What autograd still holds of this step.
  std::vector<Saved*> saved() const;
  // After a backward that has left some of that, since the step may go on.
  void note_gradients(Bytes gradient_bytes);
  // While it is false, autograd keeps its own tensors and only the outline is followed.
  bool is_recording() const { return is_recording_; }
  // Whether the step has left the routes for which it was not recorded.
  bool has_strayed() const { return !is_recording_ && !outline.is_on_a_route(); }
  void start_recording();
  // Whether some of the step was not recorded.
  bool has_gap() const { return has_gap_; }
  std::int64_t step() const { return step_; }

  void save(Saved& saved, const Tensor& tensor, const PassPtr& owner, NodeNumber node);
  // While it is not recording. The saved tensor is attached if that changes.
  void note_saved(Saved& saved, Bytes bytes, const PassPtr& owner, NodeNumber node);
  void attach(Saved& saved, const Tensor& tensor);
  // The tensor leaves the recorder's sight.
  void hand_over(const Tensor& tensor);
  // The recorder is about to stop, so a write could go unseen.
  void end_call(const Pass& pass, bool has_graph);
  // Takes it as written to, since code that the recorder cannot see has been given its address.
  void expose(StorageId id, bool is_lasting);
  // For a write that is about to happen off this tape.
  void note_write(StorageId id);
  // A sharded module's weights are there for its own backward only, so no repeat may cross this.
  void cross_border();
  // Before a call that takes so much, and needs the visit's weights on the device.
  void visit(Visit visit, Bytes peak_bytes);
  // After an interrupt or a refusal.
  void abandon();

  // The caller has been given it, and may hold it during the next steps.
  void leave(const Tensor& tensor);
  // Returns Experience::earlier_bytes, which it may have raised.
  Bytes count_earlier_steps();
  // Backward has been called. `surroundings` stands for all else that a plan depends on.
  void close(std::int64_t surroundings);
  Holdings holdings() const;
  // The most that the step's passes have held, beside the kept cells.
  Bytes highest_level() const;
  // The route that serves this backward, if any. The backward is then prepared.
  RoutePtr resume();
  // Keeps the schedule for later steps.
  void learn(const Schedule& schedule, const Lesson& lesson);
  // The plan, with the time that following it takes besides its repeats.
  Plan with_host_time(const Schedule& schedule, double tick) const;
  // Those of this step's calls that are worth storing.
  std::map<Key, Cost> measured_costs() const;
  void prepare_backward(Script script) {
    replay.emplace(std::move(script), origin_, storages.offloader);
  }
  // Runs forward again if the cells that the script keeps are not all there.
  void begin_backward();
  void end_backward();
  // Throws Unsupported if it was abandoned.
  void check_usable() const;
  // The memory that a saved tensor stands for. The replay must have reached its stage.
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
  std::vector<Visit> visits;  // of this step, if it offloads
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
