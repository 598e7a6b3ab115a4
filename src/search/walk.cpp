#include "search/walk.hpp"

#include <algorithm>

namespace remate {
namespace {

constexpr int most_draws = 16;

// An input of the run, or any tensor if it has none.
TensorId draw_input(Walk& walk, RunId run) {
  const std::vector<Input>& inputs = walk.timeline.problem().ops[walk.timeline.op(run)].inputs;
  return inputs.empty() ? walk.lottery.draw(walk.random) : walk.random.pick(inputs).tensor;
}

TensorId draw_cheap(Walk& walk, double dearest) {
  TensorId tensor = walk.lottery.draw(walk.random);
  for (int draw = 0; draw < 8 && walk.rates[tensor] > dearest; ++draw) {
    tensor = walk.lottery.draw(walk.random);
  }
  return tensor;
}

std::optional<Idle> draw_until_idle(Timeline& timeline, Place place, const auto& draw) {
  for (int attempt = 0; attempt < most_draws; ++attempt) {
    timeline.add_work(2);
    if (const std::optional<Idle> idle = idle_at(timeline, draw(), place)) return idle;
  }
  return std::nullopt;
}

bool is_unread(const Timeline& timeline, RunId run) {
  return std::ranges::none_of(timeline.problem().ops[timeline.op(run)].outputs, [&](TensorId id) {
    return timeline.held_until(id, timeline.next_use(id, timeline.place(run) + 1));
  });
}

}  // namespace

Walk::Walk(const Problem& problem, std::span<const OpId> steps, const Objective& start,
           std::uint64_t seed)
    : timeline(problem, steps),
      objective(start),
      random(seed),
      lottery(problem),
      rates(problem.tensors.size()) {}

Place end_of(const Timeline& timeline, const Idle& idle) {
  const std::vector<Use>& uses = timeline.uses_of(idle.tensor);
  return idle.next < std::ssize(uses) ? timeline.place(uses[idle.next].run) : timeline.end();
}

bool can_repeat(const Timeline& timeline, OpId id, Place at) {
  const Problem::Op& op = timeline.problem().ops[id];
  return !op.runs_once && std::ranges::none_of(op.later, [&](Precedence rule) {
    return rule.kind == Precedence::Kind::every_run &&
           timeline.place(timeline.runs_of(rule.op).front()) < at;
  });
}

// An op's first run may be there for the sake of an op that must come after it.
bool can_go(const Timeline& timeline, RunId run) {
  const std::vector<RunId>& runs = timeline.runs_of(timeline.op(run));
  if (runs.size() < 2 || std::ranges::find(runs, run) == runs.end()) return false;
  if (run != runs.front()) return true;
  return std::ranges::all_of(timeline.problem().ops[timeline.op(run)].later, [&](Precedence rule) {
    return timeline.place(runs[1]) < timeline.place(timeline.runs_of(rule.op).front());
  });
}

std::optional<Idle> idle_at(const Timeline& timeline, TensorId tensor, Place place) {
  const int next = timeline.next_use(tensor, place + 1);
  if (next == 0 || !timeline.held_until(tensor, next)) return std::nullopt;
  // A copy that is read at the very place counts if that read could take over its bytes.
  const Use& last = timeline.uses_of(tensor)[next - 1];
  if (timeline.place(last.run) == place && last.reused == 0) return std::nullopt;
  return Idle{tensor, next};
}

std::optional<Idle> find_idle(Walk& walk, Place place, double dearest) {
  Timeline& timeline = walk.timeline;
  Random& random = walk.random;
  if (walk.lottery.empty()) return std::nullopt;
  const auto find = [&](const auto& draw) { return draw_until_idle(timeline, place, draw); };
  if (const std::optional<OpId> op = walk.last_op; op && random.chance(0.3)) {
    return find([&, near = *op] { return walk.lottery.draw_near(near, random); });
  }
  if (const std::optional<Place> edit = walk.last_edit; edit && random.chance(0.5)) {
    return find([&, near = *edit] {
      return draw_input(walk, timeline.run_near(near, random.signed_scale(32)));
    });
  }
  if (random.chance(0.3)) {
    return find([&] { return draw_input(walk, timeline.run_near(place, random.scale(256))); });
  }
  return find([&] { return draw_cheap(walk, dearest); });
}

void suspect_sources(Walk& walk, RunId run) {
  const Timeline& timeline = walk.timeline;
  for (const Input& input : timeline.problem().ops[timeline.op(run)].inputs) {
    const int at = timeline.next_use(input.tensor, timeline.place(run));
    if (at == 0) continue;
    const Use& before = timeline.uses_of(input.tensor)[at - 1];
    if (before.writes) walk.suspects.push_back(before.run);
  }
}

void prune(Walk& walk) {
  while (!walk.suspects.empty()) {
    const RunId run = walk.suspects.back();
    walk.suspects.pop_back();
    if (!can_go(walk.timeline, run) || !is_unread(walk.timeline, run)) continue;
    suspect_sources(walk, run);
    walk.timeline.erase(run);
  }
}

}  // namespace remate
