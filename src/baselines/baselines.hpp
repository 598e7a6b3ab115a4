// The classic rules. Each enters its schedules in a contest: one, or one for each of its settings.
#pragma once

#include "baselines/contest.hpp"
#include "remate/plan.hpp"

namespace remate {

struct Subject {
  const Graph& graph;
  const Problem& problem;
  const Forward& forward;
  const PlanOptions& options;
};

using Baseline = void (*)(const Subject&, Contest&);

void enter_chen_sqrt(const Subject& subject, Contest& contest);
void enter_chen_greedy(const Subject& subject, Contest& contest);
void enter_revolve(const Subject& subject, Contest& contest);
void enter_keep_all(const Subject& subject, Contest& contest);
void enter_keep_none(const Subject& subject, Contest& contest);
void enter_speed(const Subject& subject, Contest& contest);
void enter_memory(const Subject& subject, Contest& contest);

// Throws InputError, with near matches, for a name that the graph lacks.
void enter_keep_list(const Subject& subject, Contest& contest);

// Every rule that needs no list, on both kinds of candidates. It ignores the subject's options.
void enter_every_baseline(const Subject& subject, Contest& contest);

}  // namespace remate
