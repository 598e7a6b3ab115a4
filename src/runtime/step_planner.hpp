// One budget across the several graphs of a step whose batch changes shape.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "batch/scaling.hpp"
#include "remate/plan.hpp"

namespace remate {

class Planner;

// The bytes that the budget "auto" stands for.
Bytes automatic_budget(Bytes usable_bytes);

// The plan with the lowest peak. It depends on no timing, and is kept in the cache.
Plan smallest_plan(const Graph& graph, const PlanOptions& options);

// Options for a step whose graph depends on its plan, and which is therefore planned in rounds.
struct Revision {
  bool is_of_same_step = false;  // the graph revises the previous one, so it cannot raise a share
  bool is_tentative = false;     // a trial, which cannot raise "min" and whose refusal is bare
  std::optional<std::vector<OpId>> smallest;  // the lowest-peak order, if it is already known
};

// Plans each graph of a step. The first graph fixes the budget in bytes. Later, a budget given as a
// share rises only for a graph with a higher plain peak, and "min" only for one that needs more.
class StepPlanner {
 public:
  // The device memory that is free or that the step's resident tensors already hold.
  using UsableBytes = std::function<Bytes()>;

  explicit StepPlanner(const Budget& budget) : budget_(budget) {}

  // Searches only if the plain order, earlier graphs' orders and the cached plan all fail to fit.
  // Given the graph's batch size, a BudgetError also estimates the largest batch that would fit.
  Plan plan(const Graph& graph, const UsableBytes& usable_bytes, const PlanOptions& options,
            std::optional<BatchSize> batch_size = {}, const Revision& revision = {});

  // The cheapest of these orders that fits. Throws BudgetError.
  Plan choose(const Graph& graph, const UsableBytes& usable_bytes,
              const std::vector<std::vector<OpId>>& orders, bool is_revision = false);

  // The budget as far as it is known without a graph, or else 0.
  Bytes known_bytes(const UsableBytes& usable_bytes) const;

  // Sets the plain peak of the user's own step, for graphs that already hold less than it does, as
  // with a tiled loss. A share is then taken of this peak, if it is above the graph's.
  void set_plain_peak(Bytes bytes) { plain_peak_ = bytes; }

  int searches() const { return searches_; }

 private:
  Budget budget_for(const Graph& graph, const UsableBytes& usable_bytes, bool is_revision) const;
  Plan recall_or_search(const Graph& graph, const Budget& budget, const PlanOptions& options,
                        Planner& planner, bool is_tentative);

  Budget budget_;
  Bytes bytes_ = 0;  // 0 before the first plan
  Bytes plain_peak_ = 0;
  std::deque<std::vector<OpId>> orders_;
  int searches_ = 0;
};

}  // namespace remate
