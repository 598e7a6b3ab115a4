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

// What the budget "auto" comes to.
Bytes automatic_budget(Bytes usable_bytes);

// The plan with the lowest peak. It depends on no timing, and is kept in the cache.
Plan smallest_plan(const Graph& graph, const PlanOptions& options);

// For a step whose graph depends on its plan, and so is planned in a few rounds.
struct Revision {
  bool is_of_same_step = false;  // as the graph before it, so it raises no share
  bool is_tentative = false;     // it does not raise "min" either, and its refusal says nothing
  std::optional<std::vector<OpId>> smallest;  // known already, so there is no search for it
};

// The first graph turns the budget into bytes, and later ones keep them. Only a graph with a higher
// plain peak than any before it raises a share, and only one that needs more raises "min".
class StepPlanner {
 public:
  // The device memory that is free or that the step's resident tensors already hold.
  using UsableBytes = std::function<Bytes()>;

  explicit StepPlanner(const Budget& budget) : budget_(budget) {}

  // It searches only if neither the plain order, an earlier graph's order nor the cache's fits.
  // Given the graph's batch size, a BudgetError also estimates the largest batch that would fit.
  Plan plan(const Graph& graph, const UsableBytes& usable_bytes, const PlanOptions& options,
            std::optional<BatchSize> batch_size = {}, const Revision& revision = {});

  // The cheapest of these orders that fits. Throws BudgetError.
  Plan choose(const Graph& graph, const UsableBytes& usable_bytes,
              const std::vector<std::vector<OpId>>& orders, bool is_revision = false);

  // The budget as far as it is known without a graph, or else 0.
  Bytes known_bytes(const UsableBytes& usable_bytes) const;

  // The next graphs save memory by themselves, so a share is of this if it is above their own peak.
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
