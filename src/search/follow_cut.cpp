#include <algorithm>

#include "search/seeds.hpp"

namespace remate {

Steps follow_cut(const Problem& problem, const Steps& order, OpId pivot, const Cut& cut) {
  const auto resume = std::ranges::find(order, pivot) + 1;
  Steps steps(order.begin(), resume);
  std::vector<bool> missing(problem.ops.size());
  for (const OpId op : steps) missing[op] = cut.runs_again[op] && !problem.ops[op].runs_once;
  const auto for_each_overwritten_reader = [&](OpId writer, const auto& visit) {
    for (const Precedence rule : problem.ops[writer].earlier) {
      if (rule.kind == Precedence::Kind::every_run) visit(rule.op);
    }
  };
  for (const OpId op : steps) {
    for_each_overwritten_reader(op, [&](OpId reader) { missing[reader] = false; });
  }

  Steps chain;
  const auto demand = [&](OpId op) {
    if (missing[op]) chain.push_back(op);
    missing[op] = false;
  };
  const auto demand_inputs = [&](OpId op) {
    for (const Input& input : problem.ops[op].inputs) {
      demand(problem.tensors[input.tensor].producer);
    }
  };
  const auto run_demanded = [&] {
    for (std::size_t at = 0; at < chain.size(); ++at) demand_inputs(chain[at]);
    std::ranges::sort(chain);
    steps.insert(steps.end(), chain.begin(), chain.end());
    chain.clear();
  };
  for (const OpId op : std::span(resume, order.end())) {
    demand_inputs(op);
    for_each_overwritten_reader(op, demand);
    run_demanded();
    steps.push_back(op);
  }
  for (const Problem::Tensor& tensor : problem.tensors) {
    if (tensor.is_output && tensor.bytes > 0) demand(tensor.producer);
  }
  run_demanded();
  return steps;
}

}  // namespace remate
