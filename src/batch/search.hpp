// The largest batch that fits a budget. Nothing runs.
#pragma once

#include <optional>

#include "batch/scaling.hpp"
#include "remate/plan.hpp"

namespace remate {

struct BatchLimit {
  BatchSize batch = 0;        // 0 if not even one sample fits
  BatchSize plain_batch = 0;  // the largest batch that fits without a plan
  double overhead = 0;        // of the plan found at `batch`
};

// The budget is at least `min` at the returned batch, so planning that batch succeeds. Under an
// overhead limit the search stops within 1%, and shares the options' time limit among its plans.
// Throws InputError if memory does not grow with the batch.
BatchLimit largest_batch(const BatchScaling& scaling, Bytes budget,
                         std::optional<double> max_overhead, const PlanOptions& options);

// The same with 1% of the budget kept back, since workspace is only nearly linear in the batch.
// Throws BudgetError if not even one sample fits.
BatchLimit safe_largest_batch(const BatchScaling& scaling, Bytes budget,
                              std::optional<double> max_overhead, const PlanOptions& options);

// A quick estimate from one graph: the largest batch at which its smallest plan fits.
BatchLimit estimate_largest_batch(const Graph& graph, BatchSize batch, const Plan& smallest,
                                  Bytes budget);

// The batch to advise for a graph that does not fit. It errs low, and is 0 if no smaller batch is
// expected to fit.
BatchSize advise_smaller_batch(const Graph& graph, BatchSize batch, const Plan& smallest,
                               Bytes budget);

// No plan of one sample has a lower peak, whatever workspace its ops turn out to need.
Bytes least_for_one_sample(const Graph& graph, BatchSize batch);

}  // namespace remate
