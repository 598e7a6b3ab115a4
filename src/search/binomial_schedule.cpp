// A deep chain in little memory needs checkpoints within checkpoints, which local moves seldom
// arrange well. Griewank and Walther (2000) give the optimum for equal links.
#include <algorithm>
#include <numeric>

#include "search/seeds.hpp"

namespace remate {
namespace {

// How many links some snapshots can reverse if each link is run at most `sweeps` times.
double reach(int snapshots, int sweeps) {
  double links = 1;
  for (int sweep = 1; sweep <= sweeps; ++sweep) links = links * (snapshots + sweep) / sweep;
  return links;
}

// How far to advance before the next snapshot, with `states` to visit in reverse.
int advance(int states, int snapshots) {
  if (snapshots <= 1) return states - 1;
  int sweeps = 1;
  while (reach(snapshots, sweeps) < states) ++sweeps;
  const double links =
      std::min(reach(snapshots, sweeps - 1), states - reach(snapshots - 1, sweeps - 1));
  return std::max(1, static_cast<int>(links));
}

// The ops before the peak as a chain of links, split wherever little more than one op's outputs
// is still needed. State i is the tensors that links 0 to i - 1 pass on.
struct Links {
  std::vector<int> starts;   // positions in the order, and one past the last link
  std::vector<int> link_of;  // for each op, or -1
};

Links find_links(const Problem& problem, const Steps& order) {
  const std::vector<Bytes> memory = memory_by_step(problem, order);
  const int end = static_cast<int>(std::ranges::max_element(memory) - memory.begin());
  std::vector<int> position(order.size());
  for (int at = 0; at < std::ssize(order); ++at) position[order[at]] = at;
  std::vector<Bytes> passed(end + 1);
  for (const Problem::Tensor& tensor : problem.tensors) {
    int last = -1;
    for (const OpId reader : tensor.readers) {
      if (position[reader] < end) last = std::max(last, position[reader]);
    }
    if (last < 0) continue;
    passed[position[tensor.producer]] += tensor.bytes;
    passed[last] -= tensor.bytes;
  }
  std::partial_sum(passed.begin(), passed.end(), passed.begin());

  Links links{.starts = {0}, .link_of = std::vector(order.size(), -1)};
  for (int at = 0; at < end; ++at) {
    links.link_of[order[at]] = static_cast<int>(links.starts.size()) - 1;
    const Bytes made = problem.ops[order[at]].output_bytes;
    if (passed[at] <= made + made / 2 || at + 1 == end) links.starts.push_back(at + 1);
  }
  return links;
}

class Reversal {
 public:
  Reversal(const Problem& problem, const Steps& order, const Links& links, int snapshots)
      : problem_(problem), order_(order), links_(links), snapshots_(snapshots) {
    for (const Problem::Op& op : problem.ops) frozen_.push_back(op.runs_once);
  }

  std::optional<Steps> run(int step_limit) {
    const int last_state = static_cast<int>(links_.starts.size()) - 1;
    for (int at = 0; at < links_.starts.back(); ++at) run_first(order_[at]);
    int state = last_state;  // the tensors of this state and later ones are in memory
    for (const Input& input : problem_.ops[order_[links_.starts.back()]].inputs) {
      if (state_for(input.tensor) == last_state - 1) state = last_state - 1;
    }
    take_snapshots(state);
    for (const OpId op : std::span(order_).subspan(links_.starts.back())) {
      for (const Input& input : problem_.ops[op].inputs) {
        const int wanted = state_for(input.tensor);
        if (wanted < 0 || wanted >= state || wanted < state - 2) continue;  // far ones stay held
        state = wanted;
        restore(state);
        if (links_.link_of[problem_.tensors[input.tensor].producer] == state) {
          repeat(state, state + 1);
        }
      }
      run_first(op);
      if (std::ssize(steps_) > step_limit) return std::nullopt;
    }
    return std::move(steps_);
  }

 private:
  // The state that holds a tensor or that its link starts from, or -1 if no link makes it.
  int state_for(TensorId tensor) const {
    const OpId producer = problem_.tensors[tensor].producer;
    const int link = links_.link_of[producer];
    return link >= 0 && order_[links_.starts[link + 1] - 1] == producer ? link + 1 : link;
  }

  void run_first(OpId op) {
    steps_.push_back(op);
    for (const Precedence rule : problem_.ops[op].earlier) {
      if (rule.kind == Precedence::Kind::every_run) frozen_[rule.op] = true;
    }
  }

  void repeat(int from_state, int to_state) {
    for (int at = links_.starts[from_state]; at < links_.starts[to_state]; ++at) {
      if (!frozen_[order_[at]]) steps_.push_back(order_[at]);
    }
  }

  void take_snapshots(int state) {
    while (held_.back() < state) {
      const int free = snapshots_ - static_cast<int>(held_.size()) + 1;
      held_.push_back(held_.back() + advance(state - held_.back() + 1, free));
    }
  }

  void restore(int state) {
    while (held_.back() > state) held_.pop_back();
    repeat(held_.back(), state);
    take_snapshots(state);
  }

  const Problem& problem_;
  const Steps& order_;
  const Links& links_;
  int snapshots_;
  std::vector<int> held_{0};
  std::vector<bool> frozen_;  // ops that may not run again
  Steps steps_;
};

}  // namespace

std::optional<Steps> binomial_schedule(const Problem& problem, const Steps& order, Bytes budget,
                                       int step_limit) {
  const Links links = find_links(problem, order);
  std::optional<Steps> best;
  for (int low = 1, high = static_cast<int>(links.starts.size()); low <= high;) {
    const int snapshots = (low + high) / 2;
    std::optional<Steps> steps = Reversal(problem, order, links, snapshots).run(step_limit);
    if (steps && std::ranges::max(memory_by_step(problem, *steps)) > budget) {
      high = snapshots - 1;
      continue;
    }
    low = snapshots + 1;
    if (steps) best = std::move(steps);
  }
  return best;
}

}  // namespace remate
