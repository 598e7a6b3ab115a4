// Schedules for the search to start from. Each is valid, and none need fit the budget.
#pragma once

#include <optional>

#include "bound/cut.hpp"
#include "schedule/problem.hpp"

namespace remate {

// Runs every op once, but moves those that plainly hold memory for nothing where they stand. Above
// all, a parameter's update need not wait for the end of the backward pass.
Steps tidy_order(const Problem& problem);

// The order, with the cut's ops run again after the pivot, each when it is first missed.
Steps follow_cut(const Problem& problem, const Steps& order, OpId pivot, const Cut& cut);

// Treats the ops before the order's peak as a chain, and reverses it by Griewank's binomial rule
// with as many snapshots as the budget allows. Returns nothing if no number of snapshots fits.
std::optional<Steps> binomial_schedule(const Problem& problem, const Steps& order, Bytes budget,
                                       int step_limit);

}  // namespace remate
