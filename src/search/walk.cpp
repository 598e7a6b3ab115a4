#include "search/walk.hpp"

#include <algorithm>
#include <cmath>

namespace remate {
namespace {

// Tickets go by the square root of size: large tensors matter most, and small ones fill gaps.
std::vector<TensorId> make_lottery(const Problem& problem) {
  double total = 0;
  for (const Problem::Tensor& tensor : problem.tensors) total += std::sqrt(tensor.bytes);
  std::vector<TensorId> lottery;
  double owed = 0;
  for (TensorId id = 0; id < problem.tensor_count() && total > 0; ++id) {
    owed += std::sqrt(problem.tensors[id].bytes) / total * 4 * problem.tensor_count();
    for (; owed >= 1; owed -= 1) lottery.push_back(id);
  }
  return lottery;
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
      tensor_lottery(make_lottery(problem)),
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
  if (walk.tensor_lottery.empty()) return std::nullopt;
  const bool near_edit = walk.last_edit && walk.random.chance(0.5);
  const bool nearby = near_edit || walk.random.chance(0.3);
  for (int attempt = 0; attempt < 16; ++attempt) {
    timeline.add_work(1);
    TensorId tensor = walk.random.pick(walk.tensor_lottery);
    for (int draw = 0; draw < 8 && !nearby && walk.rates[tensor] > dearest; ++draw) {
      tensor = walk.random.pick(walk.tensor_lottery);
    }
    if (nearby) {
      const RunId reader = near_edit
                               ? timeline.run_near(*walk.last_edit, walk.random.signed_scale(32))
                               : timeline.run_near(place, walk.random.scale(256));
      const std::vector<Input>& inputs = timeline.problem().ops[timeline.op(reader)].inputs;
      if (!inputs.empty()) tensor = walk.random.pick(inputs).tensor;
    }
    if (const std::optional<Idle> idle = idle_at(timeline, tensor, place)) return idle;
  }
  return std::nullopt;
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
