// Recognises a step that repeats an earlier one, so that it needs no measuring and no planning.
//
// A path is a sequence of calls, whatever their sizes. A route is a path at the sizes for which it
// was planned. It serves each later step on that path in which no size is larger.
#pragma once

#include <deque>
#include <set>

#include "remate/plan.hpp"
#include "tape/program.hpp"
#include "tape/storages.hpp"

namespace remate::tape {

using Sizes = std::vector<std::int64_t>;

// A trail is the fingerprint of a training step: a running hash and the sizes at each event. The
// events are calls, or in an outline, modules, saved tensors and outputs.
struct Trail {
  struct Step {
    Key key = 0;  // a hash of all events up to this one
    std::size_t sizes_end = 0;
    Key cost_key = 0;  // 0 if the event's cost is not to be cached
    Cost cost;
  };

  std::vector<Step> steps;
  Sizes sizes;
};

// What is known of a step when it begins.
struct Situation {
  Key key = 0;
  Sizes batch;  // the dimensions of all the batch's tensors
  Bytes batch_bytes = 0;
};

// What is known of a step when its backward is called.
struct Ending {
  Key surroundings = 0;  // a hash of what backward is asked for, and what is resident
  Key holdings = 0;      // a hash of the path, and of which cells the user's code holds
  Sizes sizes;
};

// The reasons why a step may need more memory than another whose shapes are no smaller.
struct Hazards {
  bool has_erratic_call = false;     // its workspace can grow as its input shrinks
  bool has_sizes_from_data = false;  // a mask selects, or the user's code reads an integer
};

// Whether the budget has room for the step's activations twice. An unrecorded step needs that
// margin: if it strays from its route, all that it has saved stays in memory through backward.
bool has_headroom(const Plan& plan);

struct Route {
  // Whether a step on this route has so much room that it need not be recorded.
  bool is_ample() const {
    return program && keeps_all && has_headroom(plan) && !hazards.has_sizes_from_data;
  }

  Situation situation;
  Trail calls;
  Trail outline;  // the trail that is visible without recording: modules, saved tensors, outputs
  Ending ending;
  std::shared_ptr<const Program> program;  // null if no later step can reuse the plan
  std::shared_ptr<const Marks> marks;
  bool keeps_all = false;
  Plan plan;
  std::shared_ptr<const Graph> graph;
  MoveScriptPtr moves;  // forward uses these even if there is no program
  Hazards hazards;
  bool serves_smaller = true;  // false if backward has an erratic call that forward does not show
  // The time, in steps, that smaller batches have lost by using this plan and not their own.
  double waste = 0;
};
using RoutePtr = std::shared_ptr<Route>;

// Builds a step's trail, and drops each route that the step leaves or outgrows.
class Follower {
 public:
  explicit Follower(Trail Route::*theirs) : theirs_(theirs) {}

  void start(std::vector<RoutePtr> routes);
  void add_key(Key key) { key_ = mix(key_, key); }
  void add_size(std::int64_t size);
  // Ends an event of the trail. Returns an upper bound on its cost if a route still matches.
  std::optional<Cost> advance();
  void note_cost(Key cost_key, const Cost& cost);
  void lose();

  Key key() const { return key_; }
  bool is_lost() const { return is_lost_; }
  bool is_on_a_route() const { return !routes_.empty(); }
  const Trail& trail() const { return trail_; }
  // The routes that end at this event, and have no size below the step's.
  std::vector<RoutePtr> completed() const;

 private:
  bool admits(const Route& route, std::span<const std::int64_t> sizes,
              std::span<const std::int64_t> limits) const;

  Trail Route::*theirs_;
  std::vector<RoutePtr> routes_;
  Trail trail_;
  Key key_ = 0;
  bool is_lost_ = false;
};

// Whether each size is at most its limit.
bool is_within(std::span<const std::int64_t> sizes, std::span<const std::int64_t> limits);

// A model's latest routes.
class Routes {
 public:
  struct Forecast {
    std::vector<RoutePtr> routes;
    Allowance allowance;  // `room` is the whole budget here; the tape subtracts the residents
    MoveScriptPtr moves;
    bool is_covered = false;  // some route had a batch at least as large
    bool is_ample = false;
  };

  Forecast forecast(const Situation& situation);
  void add(RoutePtr route);
  void note_use(const RoutePtr& route);
  // Notes that a recorded step fitted with this batch. Only then may one go unrecorded with it, as
  // a tensor that nothing saves can grow as the batch shrinks.
  void note_fitted(const Situation& situation);
  // Notes that an unrecorded step left its route. The next steps are recorded, twice as many after
  // each stray.
  void note_stray();
  std::size_t size() const { return routes_.size(); }

 private:
  std::deque<RoutePtr> routes_;  // the latest first
  std::set<std::pair<Key, Sizes>> fitted_;
  std::int64_t strays_ = 0;
  std::int64_t steps_to_record_ = 0;
};

}  // namespace remate::tape
