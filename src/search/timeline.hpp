// A schedule that can be edited in place, with its memory and cost kept exact.
//
// Runs sit in short buckets, one to a leaf of the peak tree. Each tensor lists its uses in order,
// and a use frees the copy unless the next one is a read:
//
//   uses of a    write  read  read  write  read
//   frees                     yes          yes
//
// So an edit touches only its neighbours in a few short lists. Edits may pass through schedules
// that break the graph's rules: `edits_are_legal` judges the result, and `undo` takes it back.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "schedule/problem.hpp"
#include "search/peak_tree.hpp"

namespace remate {

using RunId = std::int32_t;  // one execution of an op; stable while it is in the timeline

// A position in the timeline: a bucket and an index in it. Places compare in the order of
// execution, and stay valid until the next edit.
using Place = std::int64_t;

struct Use {
  RunId run = 0;
  bool writes = false;
  Bytes reused = 0;
};

class Timeline {
 public:
  Timeline(const Problem& problem, std::span<const OpId> steps);

  const Problem& problem() const { return *problem_; }
  Steps steps() const;
  int size() const { return size_; }
  double overhead() const { return overhead_; }
  std::int64_t work() const { return work_; }  // a deterministic stand-in for time
  void add_work(int amount) { work_ += amount; }

  OpId op(RunId run) const { return runs_[run].op; }
  Place place(RunId run) const { return runs_[run].place; }
  Place end() const;
  static int bucket_of(Place place) { return static_cast<int>(place >> 32); }

  const std::vector<RunId>& runs_of(OpId op) const { return runs_of_[op]; }
  const std::vector<Use>& uses_of(TensorId tensor) const { return uses_of_[tensor]; }
  const std::vector<OpId>& repeated_ops() const { return repeated_; }

  // The index in uses_of(tensor) of the first use at or after a place.
  int next_use(TensorId tensor, Place from) const;

  // Whether the copy is still held after the use that comes before uses_of(tensor)[next].
  bool held_until(TensorId tensor, int next) const {
    const std::vector<Use>& uses = uses_of_[tensor];
    return next < std::ssize(uses) ? !uses[next].writes : problem_->tensors[tensor].is_output;
  }

  // The run about `distance` steps from a place, or the one at that end of the schedule.
  RunId run_near(Place from, int distance) const;

  const PeakTree& profile();
  Place peak_place(int region);

  RunId insert(OpId op, Place before);
  void erase(RunId run);
  void move(RunId run, Place before);  // the run keeps its id

  bool edits_are_legal() const;
  void commit();
  void undo();

  // Commits, and evens out the buckets, which moves the regions' borders.
  void rebalance();

 private:
  struct Run {
    OpId op = 0;
    Place place = 0;
    Stretch memory;
  };

  struct Edit {
    RunId run = 0;
    OpId op = 0;
    Place place = 0;
    bool inserted = false;
  };

  static int index_of(Place place) { return static_cast<int>(place & 0xffffffff); }

  RunId attach(OpId op, Place before);
  void detach(RunId run);
  void link(TensorId tensor, const Use& use);
  void unlink(TensorId tensor, RunId run);
  void charge_free(const Use& use, Bytes bytes, int sign);
  void renumber(int bucket, int from);
  void mark_stale(int bucket);
  bool is_legal(OpId op) const;

  const Problem* problem_;
  std::vector<Run> runs_;
  std::vector<RunId> spare_runs_;  // a stack, so that undoing an erase gets the same id back
  std::vector<std::vector<RunId>> buckets_;
  std::vector<std::vector<RunId>> runs_of_;
  std::vector<std::vector<Use>> uses_of_;
  std::vector<OpId> repeated_;
  std::vector<int> repeated_index_;
  PeakTree tree_;
  std::vector<int> stale_;
  std::vector<std::uint8_t> is_stale_;
  std::vector<Edit> journal_;
  int size_ = 0;
  double overhead_ = 0;
  double committed_overhead_ = 0;
  std::int64_t work_ = 0;
};

inline int Timeline::next_use(TensorId tensor, Place from) const {
  const std::vector<Use>& uses = uses_of_[tensor];
  if (uses.size() > 8) {
    const auto earlier = [&](const Use& use) { return place(use.run) < from; };
    return static_cast<int>(std::ranges::partition_point(uses, earlier) - uses.begin());
  }
  int count = 0;
  for (const Use& use : uses) count += place(use.run) < from ? 1 : 0;
  return count;
}

}  // namespace remate
