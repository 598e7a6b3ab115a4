#include "search/objective.hpp"

namespace remate {
namespace {

// Each step adds this share of a mean op's cost, so that even a free op is not repeated needlessly.
constexpr double step_cost = 1e-3;

// These are multiples of the first price.
constexpr double lowest_price = 0.1;
constexpr double highest_price = 1e12;
constexpr double price_step = 1.05;

// A margin changes by this share of its region's distance from the target.
constexpr double margin_step = 0.1;

// A small price on mean memory keeps moves that change neither cost nor peak from holding more.
constexpr double holding_price = 0.02;

}  // namespace

Objective::Objective(Bytes target, double price) : target_(target), first_price_(price) {
  prices_.fill(price);
}

void Objective::set_softness(double bytes) {
  const double stiffness = bytes > 0 ? first_price_ / bytes : 0;
  // The margins are rescaled so that the penalty's slope at the target stays the same.
  const double scale = bytes > 0 ? stiffness_ / stiffness : 0;
  for (double& margin : margins_) margin *= scale;
  stiffness_ = stiffness;
}

void Objective::evaluate(Timeline& timeline, Score& score) const {
  const PeakTree& profile = timeline.profile();
  const std::span<const Stretch> regions = profile.regions();
  Bytes level = timeline.problem().resident_bytes;
  Bytes highest = level;
  int highest_region = 0;
  int count = 0;
  double penalty = 0;
  for (int region = 0; region < std::ssize(regions); ++region) {
    const Bytes peak = level + regions[region].peak;
    level += regions[region].change;
    highest_region = peak > highest ? region : highest_region;
    highest = std::max(highest, peak);
    const double excess = static_cast<double>(peak - target_) + margins_[region];
    if (excess <= 0) continue;
    score.excesses[count++] = {region, excess};
    penalty += excess * (is_soft() ? stiffness_ * excess / 2 : prices_[region]);
  }
  score.peak_bytes = highest;
  score.peak_region = highest_region;
  score.excess_count = count;
  score.penalty = penalty;
  score.energy = timeline.overhead() + penalty +
                 holding_price * first_price_ * profile.mean_level() +
                 step_cost * timeline.size() / timeline.problem().op_count();
  timeline.add_work(2 + static_cast<int>(regions.size()) / 12);
}

double Objective::relief(const Score& score, int first_region, int last_region,
                         double bytes) const {
  double total = 0;
  for (const Score::Excess& excess : std::span(score.excesses).first(score.excess_count)) {
    if (excess.region < first_region || excess.region > last_region) continue;
    const double freed = std::min(bytes, excess.bytes);
    total += freed * (is_soft() ? stiffness_ * (excess.bytes - freed / 2) : prices_[excess.region]);
  }
  return total;
}

Place Objective::hot_place(Timeline& timeline, const Score& score, Random& random) const {
  if (score.excess_count == 0 || random.chance(0.3)) return timeline.peak_place(score.peak_region);
  return timeline.peak_place(score.excesses[random.below(score.excess_count)].region);
}

void Objective::adapt(const Score& score) {
  if (is_soft()) {
    adapt_margins(score);
  } else {
    adapt_prices(score);
  }
}

void Objective::adapt_margins(const Score& score) {
  for (double& margin : margins_) margin *= 1 - margin_step;
  for (const Score::Excess& excess : std::span(score.excesses).first(score.excess_count)) {
    margins_[excess.region] += margin_step * excess.bytes;
  }
}

void Objective::adapt_prices(const Score& score) {
  for (const Score::Excess& excess : std::span(score.excesses).first(score.excess_count)) {
    double& price = prices_[excess.region];
    price = std::min(price * price_step, highest_price * first_price_);
  }
  if (score.excess_count > 0) return;
  for (double& price : prices_) price = std::max(price / price_step, lowest_price * first_price_);
}

}  // namespace remate
