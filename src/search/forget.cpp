// The move that drops a repeat: its readers fall back on the copy before. The repeats that fed it
// may then wait for their other readers, so one move splits a long chain at a new checkpoint.
#include <algorithm>

#include "search/walk.hpp"

namespace remate {
namespace {

// The typical limit on how many runs one move delays. Each move draws its own limit.
constexpr int longest_delay = 256;

// Prefers an op near the last one edited, since a trade mostly pays between neighbouring blocks.
OpId choose_repeated_op(Walk& walk) {
  Timeline& timeline = walk.timeline;
  if (walk.last_op && !walk.lottery.empty() && walk.random.chance(0.7)) {
    for (int attempt = 0; attempt < 8; ++attempt) {
      timeline.add_work(1);
      const TensorId tensor = walk.lottery.draw_near(*walk.last_op, walk.random);
      const OpId producer = timeline.problem().tensors[tensor].producer;
      if (timeline.runs_of(producer).size() > 1) return producer;
    }
  }
  return walk.random.pick(timeline.repeated_ops());
}

// The place of the first read of what the run makes.
std::optional<Place> first_read(const Timeline& timeline, RunId run) {
  std::optional<Place> first;
  for (const TensorId output : timeline.problem().ops[timeline.op(run)].outputs) {
    const int next = timeline.next_use(output, timeline.place(run) + 1);
    if (!timeline.held_until(output, next)) continue;
    const Place read = end_of(timeline, {output, next});
    first = std::min(first.value_or(read), read);
  }
  return first;
}

// Erases each unread suspect, the latest first, and delays the others to their first read if that
// comes after `gap`. Their sources then become suspects. Returns false if too many would move.
bool delay_sources(Walk& walk, RunId gap) {
  Timeline& timeline = walk.timeline;
  std::vector<RunId>& waiting = walk.suspects;
  for (int room = 2 * walk.random.scale(longest_delay); !waiting.empty();) {
    const RunId run = std::ranges::max(waiting, {}, [&](RunId id) { return timeline.place(id); });
    std::erase(waiting, run);
    timeline.add_work(2);
    if (!can_go(timeline, run)) continue;
    const std::optional<Place> read = first_read(timeline, run);
    if (read &&
        (*read <= timeline.place(gap) || run == timeline.runs_of(timeline.op(run)).front() ||
         !can_repeat(timeline, timeline.op(run), *read))) {
      continue;
    }
    if (read && --room < 0) {
      waiting.clear();
      return false;
    }
    suspect_sources(walk, run);
    if (read) {
      timeline.move(run, *read);
    } else {
      timeline.erase(run);
    }
  }
  return true;
}

}  // namespace

bool forget(Walk& walk) {
  Timeline& timeline = walk.timeline;
  if (timeline.repeated_ops().empty()) return false;
  const OpId op = choose_repeated_op(walk);
  walk.last_op = op;
  const std::vector<RunId>& runs = timeline.runs_of(op);
  const RunId run = runs[1 + walk.random.below(runs.size() - 1)];
  const RunId gap = timeline.run_near(timeline.place(run), 1);
  walk.last_edit = timeline.place(run);
  suspect_sources(walk, run);
  timeline.erase(run);
  if (gap != run && walk.random.chance(0.5)) return delay_sources(walk, gap);
  prune(walk);
  return true;
}

}  // namespace remate
