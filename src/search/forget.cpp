// The move that drops a repeat: its readers fall back on the copy before.
#include "search/walk.hpp"

namespace remate {

bool forget(Walk& walk) {
  Timeline& timeline = walk.timeline;
  if (timeline.repeated_ops().empty()) return false;
  const std::vector<RunId>& runs = timeline.runs_of(walk.random.pick(timeline.repeated_ops()));
  const RunId run = runs[1 + walk.random.below(runs.size() - 1)];
  walk.last_edit = timeline.place(run);
  suspect_sources(walk, run);
  timeline.erase(run);
  prune(walk);
  return true;
}

}  // namespace remate
