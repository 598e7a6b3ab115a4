// The move that reorders at no cost. A run drags along the runs that stand in its way, and may take
// those that serve only it, so that a chain of ops travels as one.
#include <algorithm>

#include "search/walk.hpp"

namespace remate {
namespace {

// Typical limits, in runs: each move draws its own, so that most are quick and a few go far.
constexpr int largest_group = 16;
constexpr int longest_shift = 64;
constexpr int furthest_from_hot_place = 128;

constexpr std::size_t largest_tail = 48;

class Shifter {
 public:
  Shifter(Walk& walk, RunId run, Place to)
      : walk_(walk),
        timeline_(walk.timeline),
        to_(to),
        later_(to > timeline_.place(run)),
        takes_company_(walk.random.chance(0.5)),
        limit_(2 * static_cast<std::size_t>(walk.random.scale(largest_group))) {
    walk.group.clear();
    walk.marked_runs.clear();
    join(run);
  }

  // Adds the tensor's next readers and their descendants, such as a gradient's whole update.
  bool add_descendants(const Idle& idle) {
    limit_ = largest_tail;
    join_readers(idle.tensor, idle.next);
    for (std::size_t at = 0; at < walk_.group.size(); ++at) {
      if (!has_room()) return false;
      const RunId run = walk_.group[at];
      for (const TensorId output : timeline_.problem().ops[timeline_.op(run)].outputs) {
        join_readers(output, timeline_.next_use(output, timeline_.place(run)) + 1);
      }
    }
    takes_company_ = false;
    return true;
  }

  bool apply() {
    std::vector<RunId>& group = walk_.group;
    for (std::size_t at = 0; at < group.size(); ++at) {
      if (group.size() > limit_) return false;
      if (later_) {
        gather_going_later(group[at]);
      } else {
        gather_going_earlier(group[at]);
      }
    }
    std::ranges::sort(group, {}, [&](RunId run) { return timeline_.place(run); });
    for (const RunId run : group) {
      suspect_sources(walk_, run);
      timeline_.move(run, to_);
      to_ = timeline_.place(run) + 1;
    }
    walk_.last_edit = to_;
    prune(walk_);
    return true;
  }

 private:
  bool is_passed(RunId run) const { return (timeline_.place(run) < to_) == later_; }

  void join(RunId run) {
    timeline_.add_work(1);
    if (is_passed(run) && walk_.marked_runs.insert(run)) walk_.group.push_back(run);
  }

  void join_readers(TensorId tensor, int from) {
    for (const Use& use : std::span(timeline_.uses_of(tensor)).subspan(from)) {
      if (use.writes || !is_passed(use.run)) return;
      join(use.run);
    }
  }

  void gather_going_later(RunId run) {
    const Problem::Op& op = timeline_.problem().ops[timeline_.op(run)];
    for (const TensorId output : op.outputs) {
      join_readers(output, timeline_.next_use(output, timeline_.place(run)) + 1);
    }
    const bool first = run == timeline_.runs_of(timeline_.op(run)).front();
    for (const Precedence rule : op.later) {
      if (first || rule.kind == Precedence::Kind::every_run) {
        join(timeline_.runs_of(rule.op).front());
      }
    }
    if (!takes_company_) return;
    for (const Input& input : op.inputs) {
      const int at = timeline_.next_use(input.tensor, timeline_.place(run));
      const Use& before = timeline_.uses_of(input.tensor)[at - 1];
      if (before.writes && has_room()) join(before.run);
    }
  }

  void gather_going_earlier(RunId run) {
    const Problem::Op& op = timeline_.problem().ops[timeline_.op(run)];
    for (const Input& input : op.inputs) {
      const std::vector<Use>& uses = timeline_.uses_of(input.tensor);
      int at = timeline_.next_use(input.tensor, timeline_.place(run)) - 1;
      while (!uses[at].writes && is_passed(uses[at].run)) --at;
      if (uses[at].writes) join(uses[at].run);
    }
    for (const Precedence rule : op.earlier) {
      const std::vector<RunId>& runs = timeline_.runs_of(rule.op);
      join(runs.front());
      if (rule.kind == Precedence::Kind::every_run) join(runs.back());
    }
    if (!takes_company_) return;
    for (const TensorId output : op.outputs) {
      const int next = timeline_.next_use(output, timeline_.place(run)) + 1;
      const std::vector<Use>& uses = timeline_.uses_of(output);
      const bool read_once =
          next < std::ssize(uses) && !uses[next].writes && !timeline_.held_until(output, next + 1);
      if (read_once && has_room()) join(uses[next].run);
    }
  }

  bool has_room() const { return 2 * walk_.group.size() < limit_; }

  Walk& walk_;
  Timeline& timeline_;
  Place to_;
  bool later_;
  bool takes_company_;
  std::size_t limit_;
};

bool shift_to(Walk& walk, RunId run, Place to) {
  const Place from = walk.timeline.place(run);
  return to != from && to != from + 1 && Shifter(walk, run, to).apply();
}

// Shortens a stretch in which a tensor is idle at the hot place, from either end.
bool close_gap(Walk& walk, Place hot) {
  const Timeline& timeline = walk.timeline;
  const std::optional<Idle> idle = find_idle(walk, hot);
  if (!idle) return false;
  const std::vector<Use>& uses = timeline.uses_of(idle->tensor);
  const RunId before = uses[idle->next - 1].run;
  const bool read_again = idle->next < std::ssize(uses);
  const bool all_the_way = walk.random.chance(0.5);
  if (uses[idle->next - 1].writes && (!read_again || walk.random.chance(0.5))) {
    const Place end = read_again ? timeline.place(uses[idle->next].run) : timeline.end();
    return shift_to(walk, before, all_the_way ? end : std::min(hot + 1, timeline.end()));
  }
  if (!read_again) return false;
  Shifter shifter(walk, uses[idle->next].run, all_the_way ? timeline.place(before) + 1 : hot);
  return (walk.random.chance(0.7) || shifter.add_descendants(*idle)) && shifter.apply();
}

// Moves a run next to the use of one of its tensors that comes before or after it.
bool join_neighbour(Walk& walk, RunId run) {
  const Timeline& timeline = walk.timeline;
  const Problem::Op& op = timeline.problem().ops[timeline.op(run)];
  const std::size_t choice = walk.random.below(op.inputs.size() + op.outputs.size());
  const bool input = choice < op.inputs.size();
  if (!input && op.outputs.empty()) return false;
  const TensorId tensor = input ? op.inputs[choice].tensor : op.outputs[choice - op.inputs.size()];
  const std::vector<Use>& uses = timeline.uses_of(tensor);
  const int at = timeline.next_use(tensor, timeline.place(run));
  if (input && walk.random.chance(0.7)) {
    return shift_to(walk, run, timeline.place(uses[at - 1].run) + 1);
  }
  if (at + 1 == std::ssize(uses)) return false;
  return shift_to(walk, run, timeline.place(uses[at + 1].run) + (input ? 1 : 0));
}

}  // namespace

bool shift(Walk& walk, const Score& now) {
  Timeline& timeline = walk.timeline;
  Random& random = walk.random;
  const Place hot = walk.objective.hot_place(timeline, now, random);
  if (random.chance(0.2)) return close_gap(walk, hot);
  const RunId run =
      random.chance(0.3)
          ? random.pick(timeline.runs_of(random.below(timeline.problem().op_count())))
          : timeline.run_near(
                hot, random.signed_scale(std::min(timeline.size(), furthest_from_hot_place)));
  if (random.chance(0.5)) return join_neighbour(walk, run);
  const int distance = random.signed_scale(std::min(timeline.size(), longest_shift));
  const RunId passed = timeline.run_near(timeline.place(run), distance + (distance < 0 ? 0 : 1));
  return shift_to(walk, run, timeline.place(passed) + (distance < 0 ? 0 : 1));
}

}  // namespace remate
