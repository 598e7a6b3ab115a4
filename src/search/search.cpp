#include "search/search.hpp"

#include <algorithm>

namespace remate {

Candidate search(const Problem& problem, const Goal& goal, const std::vector<Steps>& seeds,
                 std::uint64_t random_seed, Workers& workers) {
  const auto rank = [&](const Candidate& candidate) { return goal.rank(candidate); };
  std::vector<Candidate> lanes;
  for (const Steps& steps : seeds) lanes.push_back(measure(problem, steps));
  const Candidate start = std::ranges::min(lanes, {}, rank);
  double bytes = 1;
  for (const Problem::Op& op : problem.ops) bytes += op.output_bytes;
  lanes.assign(2, {});
  workers.run(2, [&](int lane) {
    const Annealing annealing{
        .seed = 2 * random_seed + lane,
        .work = std::min<std::int64_t>(60'000'000, 100'000LL * problem.op_count()),
        .price = 1 / bytes,
        .first_temperature = 0.3 / problem.op_count(),
        .last_temperature = 0.003 / problem.op_count(),
        .progress_share = 0.5};
    lanes[lane] = anneal(problem, start, goal, annealing, workers);
  });
  return std::ranges::min(lanes, {}, rank);
}

}  // namespace remate
