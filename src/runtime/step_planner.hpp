// One budget across the several graphs of a step whose batch changes shape.
#pragma once

#include <functional>
#include <optional>

#include "batch/scaling.hpp"
#include "remate/plan.hpp"

namespace remate {

// What the budget "auto" comes to.
Bytes automatic_budget(Bytes usable_bytes);

class StepPlanner {
 public:
  // The device memory that is free or that the step's resident tensors already hold.
  using UsableBytes = std::function<Bytes()>;

  explicit StepPlanner(const Budget& budget) : budget_(budget) {}

  // The first graph turns the budget into bytes, and later ones keep them. Only a graph with a
  // higher plain peak than any before it raises a share, and only one that needs more raises "min".
  // Given the graph's batch size, a BudgetError also estimates the largest batch that would fit.
  Plan plan(const Graph& graph, const UsableBytes& usable_bytes, const PlanOptions& options,
            std::optional<BatchSize> batch_size = {});

 private:
  Budget budget_;
  Bytes bytes_ = 0;  // 0 before the first plan
};

}  // namespace remate
