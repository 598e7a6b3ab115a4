#include "tape/paths.hpp"

#include <algorithm>

namespace remate::tape {
namespace {

constexpr std::size_t most_routes = 32;
constexpr std::size_t most_fitted = 1 << 14;
constexpr std::size_t longest_trail = 1 << 20;
// A batch above this share of a route's batch gains too little from a plan of its own.
constexpr double notably_smaller = 0.85;
// About what measuring and planning take, in steps.
constexpr double price_of_a_plan = 3;

// Whether a smaller batch should get its own plan. As in ski rental, waiting until the waste equals
// the price of a plan costs at most twice the best choice.
bool is_worth_a_plan(Route& route, const Situation& situation) {
  const double share =
      1.0 * situation.batch_bytes / std::max<Bytes>(1, route.situation.batch_bytes);
  if (route.keeps_all || share > notably_smaller || situation.batch == route.situation.batch) {
    return false;
  }
  route.waste += route.plan.overhead * (1 - share);
  if (route.waste < price_of_a_plan) return false;
  route.waste = 0;
  return true;
}

bool replaces(const Route& newer, const Route& older) {
  const bool is_same_path = newer.situation.key == older.situation.key &&
                            newer.ending.surroundings == older.ending.surroundings &&
                            newer.ending.holdings == older.ending.holdings;
  const bool is_similar =
      older.situation.batch_bytes > notably_smaller * newer.situation.batch_bytes;
  return is_same_path && is_within(older.calls.sizes, newer.calls.sizes) &&
         (is_similar || newer.is_ample());
}

}  // namespace

bool is_within(std::span<const std::int64_t> sizes, std::span<const std::int64_t> limits) {
  return std::ranges::equal(sizes, limits, std::less_equal{});
}

bool has_headroom(const Plan& plan) {
  return 2 * plan.peak_bytes - plan.resident_bytes <= plan.budget_bytes;
}

void Follower::start(std::vector<RoutePtr> routes) {
  routes_ = std::move(routes);
  trail_ = {};
  key_ = 0;
  is_lost_ = false;
}

void Follower::lose() {
  start({});
  is_lost_ = true;
}

void Follower::add_size(std::int64_t size) {
  if (!is_lost_) trail_.sizes.push_back(size);
}

// A trail of calls has an erratic call's sizes in its keys. An outline does not show such a call,
// so there no size may differ.
bool Follower::admits(const Route& route, std::span<const std::int64_t> sizes,
                      std::span<const std::int64_t> limits) const {
  const bool is_exact = theirs_ == &Route::outline && route.hazards.has_erratic_call;
  return is_exact ? std::ranges::equal(sizes, limits) : is_within(sizes, limits);
}

std::optional<Cost> Follower::advance() {
  if (trail_.steps.size() >= longest_trail) lose();
  if (is_lost_) return std::nullopt;
  const std::size_t at = trail_.steps.size();
  const std::size_t first = at == 0 ? 0 : trail_.steps.back().sizes_end;
  const std::size_t end = trail_.sizes.size();
  trail_.steps.push_back({.key = key_, .sizes_end = end});
  std::optional<Cost> least;
  std::erase_if(routes_, [&](const RoutePtr& route) {
    const Trail& known = (*route).*theirs_;
    const bool is_on_it = at < known.steps.size() && known.steps[at].key == key_ &&
                          known.steps[at].sizes_end == end &&
                          admits(*route, std::span(trail_.sizes).subspan(first),
                                 std::span(known.sizes).subspan(first, end - first));
    if (is_on_it && (!least || known.steps[at].cost.peak_bytes < least->peak_bytes)) {
      least = known.steps[at].cost;
    }
    return !is_on_it;
  });
  return least;
}

void Follower::note_cost(Key cost_key, const Cost& cost) {
  if (trail_.steps.empty()) return;
  trail_.steps.back().cost_key = cost_key;
  trail_.steps.back().cost = cost;
}

std::vector<RoutePtr> Follower::completed() const {
  std::vector<RoutePtr> found;
  std::ranges::copy_if(routes_, std::back_inserter(found), [&](const RoutePtr& route) {
    const Trail& known = (*route).*theirs_;
    return known.steps.size() == trail_.steps.size() && is_within(trail_.sizes, known.sizes) &&
           (route->serves_smaller || trail_.sizes == known.sizes);
  });
  return found;
}

Routes::Forecast Routes::forecast(const Situation& situation) {
  Forecast forecast;
  if (routes_.empty()) return forecast;
  RoutePtr largest, nearest;
  for (const RoutePtr& route : routes_) {
    const Situation& known = route->situation;
    if (known.key != situation.key) continue;
    if (!largest || known.batch_bytes > largest->situation.batch_bytes) largest = route;
    if (!is_within(situation.batch, known.batch)) continue;
    if (!nearest || known.batch_bytes < nearest->situation.batch_bytes) nearest = route;
    forecast.routes.push_back(route);
  }
  forecast.is_covered = nearest && !is_worth_a_plan(*nearest, situation);
  if (!forecast.is_covered) forecast.routes.clear();

  const Route& model = nearest ? *nearest : largest ? *largest : *routes_.front();
  forecast.allowance = {.keeps_all = model.keeps_all};
  forecast.is_ample = forecast.is_covered && steps_to_record_ == 0 &&
                      fitted_.contains({situation.key, situation.batch});
  for (const RoutePtr& route : routes_) {
    forecast.allowance.room = std::max(forecast.allowance.room, route->plan.budget_bytes);
    const Situation& known = route->situation;
    if (known.key == model.situation.key && known.batch == model.situation.batch) {
      forecast.allowance.marks.push_back(route->marks);
      // Of a step's several backwards, the first has the moves that cover its first forward.
      if (route->moves && (!forecast.moves || route->moves->cut < forecast.moves->cut)) {
        forecast.moves = route->moves;
      }
      const bool has_its_sizes = !route->hazards.has_erratic_call || known.batch == situation.batch;
      forecast.is_ample &= route->is_ample() && has_its_sizes;  // a step may have several backwards
    }
  }
  if (steps_to_record_ > 0) --steps_to_record_;
  return forecast;
}

void Routes::add(RoutePtr route) {
  // A route with no program only tells forward what to keep, so a newer one on its path ends it.
  std::erase_if(routes_, [&](const RoutePtr& older) {
    return replaces(*route, *older) ||
           (!older->program && older->ending.holdings == route->ending.holdings);
  });
  routes_.push_front(std::move(route));
  if (routes_.size() <= most_routes) return;
  // The batch may have fitted only by this route.
  fitted_.erase({routes_.back()->situation.key, routes_.back()->situation.batch});
  routes_.pop_back();
}

void Routes::note_fitted(const Situation& situation) {
  if (fitted_.size() >= most_fitted) fitted_.clear();
  fitted_.emplace(situation.key, situation.batch);
}

void Routes::note_use(const RoutePtr& route) {
  const auto found = std::ranges::find(routes_, route);
  if (found != routes_.end()) std::rotate(routes_.begin(), found, found + 1);
}

void Routes::note_stray() {
  steps_to_record_ = std::int64_t{1} << std::min<std::int64_t>(strays_++, 30);
}

}  // namespace remate::tape
