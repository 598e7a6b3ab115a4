// The move that trades one repeat for others. Either half alone is usually refused: the first
// breaks the budget and the second only adds cost.
#include "search/walk.hpp"

namespace remate {

bool exchange(Walk& walk, double ceiling) {
  if (!forget(walk)) return false;
  if (walk.random.chance(0.2)) forget(walk);
  Score score;
  for (int repair = 0; repair < 3; ++repair) {
    walk.objective.evaluate(walk.timeline, score);
    if (score.energy <= ceiling) return true;
    if (score.energy - score.penalty > ceiling) return false;
    if (!recompute(walk, score, score.energy)) return false;
  }
  return true;
}

}  // namespace remate
