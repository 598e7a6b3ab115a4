#include "baselines/revolve.hpp"

#include <algorithm>
#include <cstdint>

namespace remate {
namespace {

// How far to go before the next snapshot. With s snapshots and each step repeated r times at most,
// C(s + r, s) states can be visited in reverse. This leaves just that many for those that remain.
int stride(int states, int snapshots) {
  std::int64_t reach = 1;  // for r, then for r - 1 and r - 2
  std::int64_t lesser = 0;
  std::int64_t least = 0;
  for (int repeats = 1; reach < states; ++repeats) {
    least = lesser;
    lesser = reach;
    reach = reach * (snapshots + repeats) / repeats;
  }
  return static_cast<int>(std::max<std::int64_t>({1, least, states - (reach - lesser)}));
}

// State 0 is the graph's inputs, and state i is what crosses the i-th articulation point.
class Revolver {
 public:
  Revolver(const Problem& problem, const Forward& forward, int snapshots)
      : problem_(problem), forward_(forward), snapshots_(snapshots) {}

  std::optional<Steps> run(Limits limits) {
    Cuts first_cuts;
    for (const int state : stops_before(static_cast<int>(forward_.articulation.size()))) {
      first_cuts.push_back(cut_of(state));
    }
    Rebuilder schedule(problem_, forward_, kept_at(problem_, forward_, first_cuts), limits);
    for (OpId op = forward_.end; op < problem_.op_count(); ++op) {
      const std::vector<TensorId> missing = schedule.missing_inputs(op);
      if (!missing.empty()) restore(schedule, missing);
      if (!schedule.run(op)) return std::nullopt;
    }
    return schedule.finish();
  }

 private:
  OpId cut_of(int state) const { return state == 0 ? -1 : forward_.articulation[state - 1]; }

  // The state that a tensor is part of, or else the last one before it is made.
  int state_of(TensorId tensor) const {
    const Cuts& cuts = forward_.articulation;
    const auto next = std::ranges::lower_bound(cuts, problem_.tensors[tensor].producer);
    const bool crosses = next != cuts.end() && forward_.last_read[tensor] > *next;
    return static_cast<int>(next - cuts.begin()) + (crosses ? 1 : 0);
  }

  // The new snapshots on the way from the nearest one to a state, and then that state.
  std::vector<int> stops_before(int target) {
    std::vector<int> stops;
    auto next = std::ranges::upper_bound(taken_, target);
    for (int state = next[-1]; state < target;) {
      const int usable = snapshots_ - static_cast<int>(next - taken_.begin()) + 1;
      state = usable > 1 ? state + stride(target - state + 1, usable) : target;
      stops.push_back(state);
      if (state < target) next = taken_.insert(next, state) + 1;
    }
    return stops;
  }

  void restore(Rebuilder& schedule, const std::vector<TensorId>& missing) {
    int target = state_of(missing.front());
    for (const TensorId tensor : missing) target = std::min(target, state_of(tensor));
    OpId op = cut_of(std::ranges::upper_bound(taken_, target)[-1]) + 1;
    for (const int state : stops_before(target)) {
      std::vector<TensorId> crossing;
      for (; op <= cut_of(state); ++op) {
        for (const TensorId output : problem_.ops[op].outputs) {
          if (forward_.last_read[output] > cut_of(state)) crossing.push_back(output);
        }
      }
      schedule.rebuild(crossing);
      schedule.hold(crossing);
    }
    schedule.hold(schedule.rebuild(missing));
  }

  const Problem& problem_;
  const Forward& forward_;
  int snapshots_;
  std::vector<int> taken_{0};  // ascending; those above the current state are used up
};

}  // namespace

std::optional<Steps> revolve(const Problem& problem, const Forward& forward, int snapshots,
                             Limits limits) {
  return Revolver(problem, forward, snapshots).run(limits);
}

}  // namespace remate
