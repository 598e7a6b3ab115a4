#include "search/anneal.hpp"

#include <algorithm>
#include <cmath>

#include "search/walk.hpp"

namespace remate {
namespace {

// Without a budget, 1% less memory is worth this many percent of overhead.
constexpr double worth_of_memory = 20;

// Above any overhead, so that a schedule that fits ranks before all that do not.
constexpr double over_budget_rank = 1e9;

constexpr int moves_per_tick = 32;

Prices make_prices(const Goal& goal, const Annealing& annealing, Bytes peak_bytes) {
  return {.start = annealing.price,
          .lowest = annealing.price * 0.1,
          .highest = goal.budget ? annealing.price * 1e12 : 1000 * worth_of_memory / peak_bytes,
          .holding = annealing.price * 0.02};
}

class Annealer {
 public:
  Annealer(const Problem& problem, const Candidate& start, const Goal& goal,
           const Annealing& annealing, Workers& workers)
      : goal_(goal),
        annealing_(annealing),
        workers_(workers),
        walk_(problem, start.steps,
              Objective(goal.budget.value_or(start.peak_bytes),
                        make_prices(goal, annealing, start.peak_bytes)),
              annealing.seed),
        step_limit_(std::max(goal.step_limit(problem), walk_.timeline.size())),
        best_(start),
        best_rank_(goal.rank(start)),
        first_work_(walk_.timeline.work()),
        first_time_(workers.share_of_time_used()) {}

  Candidate run() {
    Timeline& timeline = walk_.timeline;
    std::int64_t next_rebalance = 0;
    double reported = 0;
    drop_unread_runs();
    for (double done = 0; done < 1 && !goal_.is_met(best_); done = share_done()) {
      temperature_ = annealing_.first_temperature *
                     std::pow(annealing_.last_temperature / annealing_.first_temperature, done);
      if (timeline.work() >= next_rebalance) {
        timeline.rebalance();
        next_rebalance = timeline.work() + 100 * std::int64_t{timeline.size()} + 2000;
        workers_.advance((done - reported) * annealing_.progress_share);
        reported = done;
      }
      if (!goal_.budget) lower_target(done);
      walk_.objective.evaluate(timeline, now_);
      for (int move = 0; move < moves_per_tick; ++move) try_move();
      walk_.objective.adapt(now_);
      if (unsaved_ && timeline.work() >= save_at_) save_best();
    }
    if (unsaved_) save_best();
    workers_.advance((1 - reported) * annealing_.progress_share);
    return std::move(best_);
  }

 private:
  void drop_unread_runs() {
    Timeline& timeline = walk_.timeline;
    for (const OpId op : timeline.repeated_ops()) {
      for (const RunId run : timeline.runs_of(op)) walk_.suspects.push_back(run);
    }
    prune(walk_);
    timeline.commit();
    walk_.objective.evaluate(timeline, now_);
    note_if_best();
  }

  double share_done() const {
    if (workers_.cancelled()) return 1;
    const double time = workers_.share_of_time_used();
    if (time >= annealing_.time_share) return 1;
    // The clock hurries the walk only in the second half of its time, so that a limit with room to
    // spare changes nothing.
    const double late = 2 * (time - first_time_) / (annealing_.time_share - first_time_) - 1;
    return std::max(late,
                    static_cast<double>(walk_.timeline.work() - first_work_) / annealing_.work);
  }

  // The target stays a little under the best peak, less and less so.
  void lower_target(double done) {
    const double lead = 0.03 * (1 - done);
    const auto target = static_cast<Bytes>(
        static_cast<double>(best_.peak_bytes) -
        lead * static_cast<double>(best_.peak_bytes - walk_.timeline.problem().resident_bytes));
    walk_.objective.set_target(std::max(std::min(target, best_.peak_bytes - 1), goal_.peak_bound));
  }

  bool propose(double ceiling) {
    const double choice = walk_.random.fraction();
    if (choice < 0.4) return shift(walk_, now_);
    if (now_.excess_count > 0 && walk_.random.chance(0.5)) {
      return recompute(walk_, now_, ceiling);
    }
    return exchange(walk_, ceiling);
  }

  void try_move() {
    Timeline& timeline = walk_.timeline;
    timeline.add_work(4);
    const double ceiling = now_.energy - temperature_ * std::log(walk_.random.fraction());
    if (!propose(ceiling) || timeline.size() > step_limit_) return timeline.undo();
    walk_.objective.evaluate(timeline, next_);
    if (next_.energy > ceiling || !timeline.edits_are_legal()) return timeline.undo();
    const double rank = goal_.rank(next_.peak_bytes, timeline.overhead());
    if (unsaved_ && rank > best_rank_) return timeline.undo();
    timeline.commit();
    now_ = next_;
    note_if_best();
  }

  // Copying a schedule takes time, so the walk first goes on for a while without losing ground.
  // Until something fits, no schedule is worth that.
  void note_if_best() {
    const double rank = goal_.rank(now_.peak_bytes, walk_.timeline.overhead());
    if (rank >= std::min(best_rank_ - 1e-12, over_budget_rank)) return;
    best_rank_ = rank;
    if (!unsaved_) save_at_ = walk_.timeline.work() + walk_.timeline.size();
    unsaved_ = true;
  }

  void save_best() {
    best_ = {walk_.timeline.steps(), now_.peak_bytes, walk_.timeline.overhead()};
    unsaved_ = false;
    if (goal_.budget) workers_.report_overhead(best_.overhead);
  }

  const Goal& goal_;
  const Annealing& annealing_;
  Workers& workers_;
  Walk walk_;
  int step_limit_;
  Candidate best_;
  double best_rank_;
  bool unsaved_ = false;  // the timeline is better than best_
  std::int64_t save_at_ = 0;
  std::int64_t first_work_;
  double first_time_;
  double temperature_ = 0;
  Score now_;
  Score next_;
};

}  // namespace

Candidate measure(const Problem& problem, Steps steps) {
  Timeline timeline(problem, steps);
  return {std::move(steps), timeline.peak_bytes(), timeline.overhead()};
}

double Goal::rank(Bytes peak_bytes, double overhead) const {
  const auto peak = static_cast<double>(peak_bytes);
  if (!budget) return worth_of_memory * std::log1p(peak) + overhead;
  return peak_bytes <= *budget ? overhead : over_budget_rank + peak;
}

bool Goal::is_met(const Candidate& candidate) const {
  return candidate.peak_bytes <= budget.value_or(peak_bound) &&
         candidate.overhead <= overhead_bound * 1.001 + 1e-7;
}

Candidate anneal(const Problem& problem, const Candidate& start, const Goal& goal,
                 const Annealing& annealing, Workers& workers) {
  return Annealer(problem, start, goal, annealing, workers).run();
}

}  // namespace remate
