#include "search/anneal.hpp"

#include <algorithm>
#include <cmath>

#include "search/walk.hpp"

namespace remate {
namespace {

// A tick is a batch of moves. Prices, the temperature and the clock are updated between ticks.
constexpr int moves_per_tick = 32;

// The work between two rebalances, per step, so that they take a few percent of the time.
constexpr std::int64_t rebalance_interval = 100;

// Without a budget, the target starts this share of the produced bytes under the best peak.
constexpr double target_lead = 0.03;

constexpr double shift_share = 0.5;

// The penalty is soft for this share of a walk, and decays to this share of its first softness.
constexpr double soft_share = 0.7;
constexpr double last_softness = 0.003;

// A smaller gain in rank may be a rounding error.
constexpr double least_gain = 1e-12;

bool is_out_of_time(const Annealing& annealing, const Workers& workers) {
  return workers.cancelled() ||
         (workers.has_plan() && workers.share_of_time_used() >= annealing.time_share);
}

class Annealer {
 public:
  Annealer(const Problem& problem, const Candidate& start, const Goal& goal,
           const Annealing& annealing, Workers& workers)
      : goal_(goal),
        annealing_(annealing),
        workers_(workers),
        walk_(problem, start.steps,
              Objective(goal.budget.value_or(start.peak_bytes), annealing.price), annealing.seed),
        timeline_(walk_.timeline),
        step_limit_(std::max(step_limit(problem), timeline_.size())),
        best_(start),
        best_rank_(goal.rank(start)),
        first_work_(timeline_.work()),
        first_time_(workers.share_of_time_used()) {}

  Candidate run() {
    drop_unread_runs();
    for (double done = 0; done < 1 && !goal_.is_met(best_); done = share_done()) tick(done);
    if (unsaved_ || !goal_.fits(best_.peak_bytes)) save();
    report(1);
    return std::move(best_);
  }

 private:
  void drop_unread_runs() {
    for (const OpId op : timeline_.repeated_ops()) {
      for (const RunId run : timeline_.runs_of(op)) walk_.suspects.push_back(run);
    }
    prune(walk_);
    timeline_.commit();
    walk_.objective.evaluate(timeline_, now_);
    note_if_best();
  }

  double share_done() const {
    if (is_out_of_time(annealing_, workers_)) return 1;
    const double worked = static_cast<double>(timeline_.work() - first_work_) / annealing_.work;
    // The clock hurries the walk only in the second half of its time, so that a limit with room to
    // spare changes nothing.
    return workers_.has_plan() ? std::max(worked, 2 * share_timed() - 1) : worked;
  }

  double share_timed() const {
    if (first_time_ >= annealing_.time_share) return 1;
    return (workers_.share_of_time_used() - first_time_) / (annealing_.time_share - first_time_);
  }

  // A walk seldom fits while its penalty is soft, so under a time limit it hardens by half time.
  double softness(double done) const {
    const double hardened = std::max(done / soft_share, 4 * share_timed() - 1);
    return hardened < 1 ? annealing_.first_softness * std::pow(last_softness, hardened) : 0;
  }

  void tick(double done) {
    if (timeline_.work() >= rebalance_at_) {
      timeline_.rebalance();
      rebalance_at_ = timeline_.work() + rebalance_interval * timeline_.size();
      report(done);
    }
    if (!goal_.budget) lower_target(done);
    walk_.objective.set_softness(softness(done));
    walk_.objective.evaluate(timeline_, now_);
    const double cooling = annealing_.last_temperature / annealing_.first_temperature;
    const double temperature = annealing_.first_temperature * std::pow(cooling, done);
    for (int move = 0; move < moves_per_tick; ++move) try_move(temperature);
    walk_.objective.adapt(now_);
    if (unsaved_ && timeline_.work() >= save_at_) save();
  }

  void report(double done) {
    workers_.advance((done - reported_) * annealing_.progress_share);
    reported_ = done;
  }

  void lower_target(double done) {
    const auto produced =
        static_cast<double>(best_.peak_bytes - timeline_.problem().resident_bytes);
    const Bytes lead = 1 + static_cast<Bytes>(target_lead * (1 - done) * produced);
    walk_.objective.set_target(std::max(best_.peak_bytes - lead, goal_.peak_bound));
  }

  bool propose(double ceiling) {
    walk_.last_edit.reset();
    walk_.last_op.reset();
    if (walk_.random.chance(shift_share)) return shift(walk_, now_);
    if (now_.excess_count > 0 && walk_.random.chance(0.5)) return recompute(walk_, now_, ceiling);
    return exchange(walk_, now_, ceiling);
  }

  void try_move(double temperature) {
    timeline_.add_work(4);
    // The acceptance threshold is drawn first, so that a move can give up once it cannot pass.
    const double ceiling = now_.energy - temperature * std::log(walk_.random.fraction());
    if (!propose(ceiling) || timeline_.size() > step_limit_) return timeline_.undo();
    walk_.objective.evaluate(timeline_, next_);
    if (next_.energy > ceiling || !timeline_.edits_are_legal() ||
        (unsaved_ && goal_.rank(next_.peak_bytes, timeline_.overhead()) > best_rank_)) {
      return timeline_.undo();
    }
    timeline_.commit();
    now_ = next_;
    note_if_best();
  }

  // Copying a schedule is slow, so a new best is saved later. Until then no move may worsen it.
  void note_if_best() {
    if (!goal_.fits(now_.peak_bytes)) return;
    const double rank = goal_.rank(now_.peak_bytes, timeline_.overhead());
    if (rank > best_rank_ - least_gain) return;
    best_rank_ = rank;
    if (!unsaved_) save_at_ = timeline_.work() + timeline_.size();
    unsaved_ = true;
  }

  void save() {
    best_ = {timeline_.steps(), now_.peak_bytes, timeline_.overhead()};
    if (unsaved_ && goal_.budget) workers_.report_plan(best_.overhead);
    unsaved_ = false;
  }

  const Goal& goal_;
  const Annealing& annealing_;
  Workers& workers_;
  Walk walk_;
  Timeline& timeline_;
  int step_limit_;
  Candidate best_;
  double best_rank_;
  std::int64_t first_work_;
  double first_time_;
  bool unsaved_ = false;  // the timeline is better than best_
  std::int64_t save_at_ = 0;
  std::int64_t rebalance_at_ = 0;
  double reported_ = 0;
  Score now_;
  Score next_;
};

}  // namespace

Candidate anneal(const Problem& problem, const Candidate& start, const Goal& goal,
                 const Annealing& annealing, Workers& workers) {
  if (is_out_of_time(annealing, workers)) return start;
  return Annealer(problem, start, goal, annealing, workers).run();
}

}  // namespace remate
