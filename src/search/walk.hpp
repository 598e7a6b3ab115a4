// The state of one annealing walk, and the moves that change it.
#pragma once

#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "search/lottery.hpp"
#include "search/objective.hpp"
#include "search/random.hpp"
#include "search/timeline.hpp"

namespace remate {

// A set of small integers that empties in constant time.
class Marks {
 public:
  void clear() { ++current_; }
  bool contains(int item) const { return item < std::ssize(marks_) && marks_[item] == current_; }

  // Returns false if the item was already in the set.
  bool insert(int item) {
    if (item >= std::ssize(marks_)) marks_.resize(2 * static_cast<std::size_t>(item) + 1);
    return std::exchange(marks_[item], current_) != current_;
  }

 private:
  std::vector<std::int64_t> marks_;
  std::int64_t current_ = 1;
};

// A stretch in which a copy is held and not used. It ends at uses_of(tensor)[next], or with the
// schedule.
struct Idle {
  TensorId tensor = 0;
  int next = 0;
};

// Ops to run again so that an idle copy can be freed.
struct Chain {
  Place place = 0;
  std::vector<OpId> ops;
  bool takes_later_runs = false;  // it replaces each op's next repeat
  double estimate = 0;            // of the change in energy
};

// A walk is one run of simulated annealing: a schedule that random moves edit in place.
struct Walk {
  Walk(const Problem& problem, std::span<const OpId> steps, const Objective& start,
       std::uint64_t seed);

  Timeline timeline;
  Objective objective;
  Random random;
  Lottery lottery;
  std::vector<double> rates;  // for each tensor: what freeing a byte of it cost when last tried

  // Where the current move last edited, so that its next edit can be nearby.
  std::optional<Place> last_edit;
  std::optional<OpId> last_op;  // the op last repeated or forgotten

  // Scratch space, so that moves do not allocate.
  Marks marked_ops;
  Marks marked_runs;
  Marks marked_tensors;
  Chain chain;
  Chain best_chain;
  std::vector<TensorId> frontier;
  std::vector<RunId> group;
  // Suspects are runs that may have lost their last reader, for `prune` to check.
  std::vector<RunId> suspects;
};

Place end_of(const Timeline& timeline, const Idle& idle);

// Whether the op may run once more, at a place.
bool can_repeat(const Timeline& timeline, OpId op, Place at);

// Whether the run could be erased if nothing read it, since the op's other runs meet the rules.
bool can_go(const Timeline& timeline, RunId run);

// The idle stretch around a place, if the tensor is idle there.
std::optional<Idle> idle_at(const Timeline& timeline, TensorId tensor, Place place);

constexpr double any_rate = std::numeric_limits<double>::infinity();

// Draws a tensor that is idle at a place. It favours large ones whose rate is at most `dearest`.
std::optional<Idle> find_idle(Walk& walk, Place place, double dearest = any_rate);

// Adds to the suspects the runs whose copies may go unread if this run leaves its place.
void suspect_sources(Walk& walk, RunId run);

// Erases the suspects that nothing reads, if their ops run elsewhere too, and then their sources.
void prune(Walk& walk);

// A move edits the timeline and returns true, or finds nothing to do. `now` is the score before it,
// and the result will be kept only if its energy is at most `ceiling`.

// Frees an idle tensor and makes it again before its next read, with the ancestors that it needs.
bool recompute(Walk& walk, const Score& now, double ceiling);

// Like `recompute`, but whether or not the move seems to gain.
bool recompute_blindly(Walk& walk, const Score& now);

// Drops a repeat, and whatever then goes unread.
bool forget(Walk& walk);

// Makes one of the other moves, then recomputes or shifts where memory is short.
bool exchange(Walk& walk, const Score& now, double ceiling);

// Moves a run, with the runs that must or should go along.
bool shift(Walk& walk, const Score& now);

}  // namespace remate
