#include "search/search.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "search/anneal.hpp"
#include "search/random.hpp"
#include "search/seeds.hpp"
#include "search/straighten.hpp"

namespace remate {
namespace {

// How a walk begins. The temperature is in units of what a typical tensor is worth, and the
// softness in typical tensors.
struct Temper {
  double temperature = 0;
  double softness = 0;
};

// There is one walk for each temper, whatever the number of threads. No temper suits every graph:
// soft penalties do best where tensors are many, and hard ones where a few large tensors decide.
constexpr std::array tempers{Temper{0.02, 0}, Temper{0.2, 100}, Temper{0.05, 300},
                             Temper{0.45, 20}};
constexpr double final_temperature = 0.005;
constexpr double cooling_per_round = 0.5;
constexpr int most_rounds = 4;

// A binomial seed may be this many times as long as step_limit, if a budget needs it.
constexpr int long_seed_factor = 4;

// Where a search starts.
struct Outset {
  Steps order;  // tidied, with each op once
  std::vector<Candidate> seeds;
  double price = 0;  // what a byte is thought to be worth
  std::int64_t work = 0;
  std::uint64_t random_seed = 0;
};

double mean_price(const Problem& problem) {
  double bytes = 1;
  for (const Problem::Op& op : problem.ops) bytes += static_cast<double>(op.output_bytes);
  return 1 / bytes;
}

// The size of the tensor that a random byte is in, as a geometric mean.
double typical_bytes(const Problem& problem) {
  double total = 1;
  double weighted = 0;
  for (const Problem::Tensor& tensor : problem.tensors) {
    const auto bytes = static_cast<double>(tensor.bytes);
    total += bytes;
    weighted += bytes * std::log1p(bytes);
  }
  return std::exp(weighted / total);
}

// About a second of one core for most graphs: little more is gained after that.
std::int64_t usual_work(const Problem& problem) {
  const std::int64_t ops = problem.op_count();
  return std::min(24'000'000 + 180 * ops, 20'000 * ops * ops);
}

void add_seeds(const Problem& problem, const Steps& order, Bytes budget, const Bound& bound,
               int most_steps, std::vector<Candidate>& seeds) {
  const PivotBound& pivot = bound.pivots.front();
  for (const Cut& cut : pivot.cuts) {
    seeds.push_back(measure(problem, follow_cut(problem, order, pivot.pivot, cut)));
  }
  if (std::optional<Steps> steps = binomial_schedule(problem, order, budget, most_steps)) {
    seeds.push_back(measure(problem, std::move(*steps)));
  }
}

// Shares the walks between the two best seeds. A cheap seed a little over the budget can be one.
std::vector<Candidate> choose_starts(const Goal& goal, Outset& outset) {
  std::ranges::stable_sort(outset.seeds, {}, [&](const Candidate& seed) {
    if (goal.fits(seed.peak_bytes)) return goal.rank(seed);
    const Bytes excess = seed.peak_bytes - goal.budget.value_or(0);
    return seed.overhead + 2 * outset.price * static_cast<double>(excess);
  });
  std::vector<Candidate> starts;
  for (std::size_t walk = 0; walk < tempers.size(); ++walk) {
    starts.push_back(outset.seeds[std::min(walk / 2, outset.seeds.size() - 1)]);
  }
  return starts;
}

// The walks that rank below the first `survivors` take up the best schedule.
void select(const Goal& goal, const Candidate& best, int survivors, std::vector<Candidate>& walks) {
  std::vector<double> ranks;
  ranks.reserve(walks.size());
  for (const Candidate& walk : walks) ranks.push_back(goal.rank(walk));
  std::ranges::sort(ranks);
  for (Candidate& walk : walks) {
    const bool may_yet_win =
        !goal.fits(walk.peak_bytes) && goal.fits(best.peak_bytes) && walk.overhead < best.overhead;
    const bool survives = survivors > 0 && goal.rank(walk) <= ranks[survivors - 1];
    if (!survives && !may_yet_win) walk = best;
  }
}

// Runs rounds of parallel walks. After each round, more of them restart from the best schedule.
Candidate improve(const Problem& problem, const Goal& goal, Outset outset, Workers& workers) {
  const auto rank = [&](const Candidate& candidate) { return goal.rank(candidate); };
  Candidate best = std::ranges::min(outset.seeds, {}, rank);
  if (goal.budget && goal.fits(best.peak_bytes)) workers.report_plan(best.overhead);
  std::vector<Candidate> walks = choose_starts(goal, outset);
  const int walk_count = static_cast<int>(walks.size());
  // A walk takes time to set up, so large graphs get fewer rounds.
  const int rounds = std::clamp(100'000 / problem.op_count(), 2, most_rounds);
  const double typical = typical_bytes(problem);
  const double worth = std::max(outset.price, mean_price(problem) / 10) * typical;
  Random random(outset.random_seed);
  for (int round = 0; round < rounds && !goal.is_met(best); ++round) {
    const std::uint64_t round_seed = random.bits();
    workers.run(walk_count, [&](int walk) {
      const double temperature = tempers[walk].temperature * std::pow(cooling_per_round, round);
      // A walk that is stuck under one penalty may get on under another.
      const bool may_soften = goal.budget && (round == 0 || goal.fits(walks[walk].peak_bytes));
      const double softness = may_soften ? tempers[(walk + round) % walk_count].softness : 0;
      const Annealing annealing{.seed = round_seed + walk,
                                .work = outset.work / walk_count / rounds,
                                .price = outset.price,
                                .first_temperature = worth * temperature,
                                .last_temperature = worth * final_temperature,
                                .first_softness = typical * softness,
                                .progress_share = 1.0 / walk_count / rounds,
                                .time_share = (round + 1.0) / rounds};
      walks[walk] = anneal(problem, walks[walk], goal, annealing, workers);
    });
    for (const Candidate& walk : walks) {
      if (rank(walk) < rank(best)) best = walk;
    }
    // Without a budget, or with few rounds, work is scarce, so walks restart from the best.
    select(goal, best, goal.budget && rounds == most_rounds ? walk_count - round : 0, walks);
  }
  const Bytes limit = std::max(best.peak_bytes, goal.budget.value_or(0));
  const auto must_stop = [&] { return workers.cancelled() || workers.share_of_time_used() >= 1; };
  return measure(problem, straighten(problem, best.steps, outset.order, limit, must_stop));
}

}  // namespace

Candidate search(const Problem& problem, Bytes budget, const Bound& bound,
                 const std::vector<Steps>& seeds, std::uint64_t random_seed, Workers& workers) {
  const double price = bound.pivots.front().price;
  Outset outset{.price = price > 0 ? price : mean_price(problem),
                .work = usual_work(problem),
                .random_seed = random_seed};
  workers.run(1, [&](int) {
    const Steps& order = outset.order = tidy_order(problem);
    outset.seeds.push_back(measure(problem, order));
    if (outset.seeds.front().peak_bytes <= budget) return;
    for (const Steps& steps : seeds) outset.seeds.push_back(measure(problem, steps));
    add_seeds(problem, order, budget, bound, long_seed_factor * step_limit(problem), outset.seeds);
  });
  const Goal goal{.budget = budget, .overhead_bound = bound.overhead};
  return improve(problem, goal, std::move(outset), workers);
}

Candidate search_smallest(const Problem& timed, Workers& workers) {
  const Problem problem = with_structural_costs(timed);
  const Goal goal{.peak_bound = largest_op_memory(problem)};
  Outset outset{.price = 4 * mean_price(problem), .work = 2 * usual_work(problem)};
  Steps& order = outset.order;
  workers.run(1, [&](int) { order = tidy_order(problem); });
  outset.seeds.push_back(measure(problem, order));
  // Add seeds for ever tighter budgets, as long as that lowers the peak by a tenth.
  for (Bytes peak = outset.seeds.front().peak_bytes, needed = peak + 1; peak < needed;) {
    const Bytes budget = goal.peak_bound + (peak - goal.peak_bound) / 3;
    const Bound bound = prove_bound(problem, budget, workers);
    workers.run(1, [&](int) {
      add_seeds(problem, order, budget, bound, step_limit(problem), outset.seeds);
    });
    needed = peak - peak / 10;
    peak = std::ranges::min(outset.seeds, {}, &Candidate::peak_bytes).peak_bytes;
  }
  return improve(problem, goal, std::move(outset), workers);
}

}  // namespace remate
