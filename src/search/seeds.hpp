// Schedules for the search to start from. Each is valid, and none need fit the budget.
#pragma once

#include <optional>

#include "bound/cut.hpp"
#include "schedule/problem.hpp"

namespace remate {

// Every op once, with those moved that plainly hold memory for nothing where they stand: above all
// a parameter's update, which need not wait for the end of the backward pass.
Steps tidy_order(const Problem& problem);

// The order, with the cut's ops run again after the pivot, each when it is first missed.
Steps follow_cut(const Problem& problem, const Steps& order, OpId pivot, const Cut& cut);

// The order, with the ops before its peak taken as a chain and reversed by Griewank's binomial
// rule, with as many snapshots as the budget allows. Nothing if no number of them fits.
std::optional<Steps> binomial_schedule(const Problem& problem, const Steps& order, Bytes budget,
                                       int step_limit);

}  // namespace remate
