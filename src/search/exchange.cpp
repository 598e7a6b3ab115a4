// The compound move, which mostly trades one repeat for others. Either half alone is usually
// rejected: dropping a repeat breaks the budget, and adding one only adds cost.
#include "search/walk.hpp"

namespace remate {
namespace {

constexpr int most_repairs = 3;

bool disturb(Walk& walk, const Score& now) {
  const double choice = walk.random.fraction();
  if (now.excess_count > 0 && choice < 0.15) return recompute_blindly(walk, now);
  if (now.excess_count > 0 && choice < 0.25) return recompute(walk, now, now.energy);
  return choice < 0.9 ? forget(walk) : shift(walk, now);
}

bool repair(Walk& walk, const Score& now) {
  return walk.random.chance(0.9) ? recompute(walk, now, now.energy) : shift(walk, now);
}

}  // namespace

bool exchange(Walk& walk, const Score& now, double ceiling) {
  if (!disturb(walk, now)) return false;
  if (walk.random.chance(0.2)) forget(walk);
  Score score;
  for (int repairs = 0; repairs < most_repairs; ++repairs) {
    walk.objective.evaluate(walk.timeline, score);
    if (score.energy <= ceiling) return true;
    if (score.energy - score.penalty > ceiling || !repair(walk, score)) return false;
  }
  return true;
}

}  // namespace remate
