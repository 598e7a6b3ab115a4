#include "search/search.hpp"

#include <algorithm>
#include <cmath>

#include "search/random.hpp"
#include "search/seeds.hpp"

namespace remate {
namespace {

// Where a search starts, and the scale of its prices and temperatures.
struct Outset {
  std::vector<Candidate> seeds;
  double price = 0;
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

std::int64_t total_work(const Problem& problem) {
  const std::int64_t ops = problem.op_count();
  const std::int64_t usual = 24'000'000 + std::min<std::int64_t>(900 * ops, 16'000'000) + 100 * ops;
  return std::min(usual, 10'000 * ops * ops);
}

void add_cut_seeds(const Problem& problem, const Steps& order, const PivotBound& pivot,
                   std::vector<Candidate>& seeds) {
  for (const Cut& cut : pivot.cuts) {
    seeds.push_back(measure(problem, follow_cut(problem, order, pivot.pivot, cut)));
  }
}

// Rounds of walks side by side, each round cooler than the last.
Candidate improve(const Problem& problem, const Goal& goal, Outset outset,
                  std::uint64_t random_seed, Workers& workers) {
  const auto rank = [&](const Candidate& candidate) { return goal.rank(candidate); };
  Candidate best = std::ranges::min(outset.seeds, {}, rank);
  std::ranges::stable_sort(outset.seeds, {}, [&](const Candidate& seed) {
    if (!goal.budget) return goal.rank(seed);
    return seed.overhead + 2 * outset.price * std::max<Bytes>(0, seed.peak_bytes - *goal.budget);
  });
  const int lane_count = 2;
  const int rounds = 4;
  const double heat = std::max(outset.price, 0.1 * mean_price(problem)) * typical_bytes(problem);
  Random random(random_seed);
  std::vector<Candidate> lanes;
  for (int lane = 0; lane < lane_count; ++lane)
    lanes.push_back(outset.seeds[lane % std::min<int>(2, outset.seeds.size())]);
  for (int round = 0; round < rounds && !goal.is_met(best); ++round) {
    const std::uint64_t round_seed = random.bits();
    workers.run(lane_count, [&](int lane) {
      const Annealing annealing{.seed = round_seed + lane,
                                .work = total_work(problem) / lane_count / rounds,
                                .price = outset.price,
                                .first_temperature = heat * 0.2 * std::pow(0.5, round),
                                .last_temperature = heat * 0.005,
                                .progress_share = 1.0 / lane_count / rounds,
                                .time_share = (round + 1.0) / rounds};
      lanes[lane] = anneal(problem, lanes[lane], goal, annealing, workers);
    });
    lanes.push_back(std::move(best));
    best = std::ranges::min(lanes, {}, rank);
    lanes.assign(lane_count, best);
  }
  return best;
}

}  // namespace

Candidate search(const Problem& problem, Bytes budget, const Bound& bound,
                 const std::vector<Steps>& seeds, std::uint64_t random_seed, Workers& workers) {
  const Goal goal{.budget = budget, .overhead_bound = bound.overhead};
  const PivotBound& pivot = bound.pivots.front();
  Outset outset{.price = pivot.price > 0 ? pivot.price : mean_price(problem)};
  workers.run(1, [&](int) {
    const Steps order = tidy_order(problem);
    outset.seeds.push_back(measure(problem, order));
    if (outset.seeds.front().peak_bytes <= budget) return;
    for (const Steps& steps : seeds) outset.seeds.push_back(measure(problem, steps));
    add_cut_seeds(problem, order, pivot, outset.seeds);
    if (auto steps = binomial_schedule(problem, order, budget, goal.step_limit(problem))) {
      outset.seeds.push_back(measure(problem, std::move(*steps)));
    }
  });
  return improve(problem, goal, std::move(outset), random_seed, workers);
}

Candidate search_smallest(const Problem& timed, Workers& workers) {
  const Problem problem = with_structural_costs(timed);
  const Goal goal{.peak_bound = largest_op_memory(problem)};
  Outset outset{.price = 4 * mean_price(problem)};
  Steps order;
  workers.run(1, [&](int) { order = tidy_order(problem); });
  outset.seeds.push_back(measure(problem, order));
  const Bytes range = outset.seeds.front().peak_bytes - goal.peak_bound;
  for (const int part : {3, 10, 30}) {
    const Bytes budget = goal.peak_bound + range / part;
    const Bound bound = prove_bound(problem, budget, workers);
    workers.run(1, [&](int) {
      add_cut_seeds(problem, order, bound.pivots.front(), outset.seeds);
      if (auto steps = binomial_schedule(problem, order, budget, goal.step_limit(problem))) {
        outset.seeds.push_back(measure(problem, std::move(*steps)));
      }
    });
  }
  return improve(problem, goal, std::move(outset), 0, workers);
}

}  // namespace remate
