#include "tape/choice.hpp"

#include <algorithm>

#include "schedule/simulate.hpp"

namespace remate::tape {
namespace {

std::vector<CellPtr> kept_by(const Script& script) {
  std::vector<CellPtr> kept;
  for (const std::size_t at : script.program->kept) kept.push_back(script.cells[at]);
  return kept;
}

// The plan's budget and solver, with other steps or on a graph of other sizes.
Plan revised(Plan plan, const Graph& graph, std::vector<OpId> steps) {
  const Plan found = verify(graph, {.steps = std::move(steps), .solver = plan.solver});
  plan.steps = found.steps;
  plan.peak_bytes = found.peak_bytes;
  plan.plain_peak_bytes = found.plain_peak_bytes;
  plan.graph_fingerprint = found.graph_fingerprint;
  return plan;
}

class Chooser {
 public:
  Chooser(const StepGraph& source, const Forward& forward, const FindPlan& find_plan)
      : source_(&source), forward_(&forward), find_plan_(&find_plan) {}

  Schedule plan(Bytes cut_workspace, const PlanRequest& request) {
    cut_workspace_ = cut_workspace;
    auto graph = std::make_shared<const Graph>(source_->build(cut_workspace));
    Plan plan = (*find_plan_)({graph, request.orders, request.is_revision});
    // Then no stage needs a hook, and a later step need not look for its node.
    Plan postponed = revised(plan, *graph, source_->postponed(plan.steps));
    if (postponed.peak_bytes <= plan.budget_bytes) plan = std::move(postponed);
    Script script = source_->script(plan.steps);
    const bool keeps_all = plan.steps.size() == graph->ops.size();
    return {std::move(plan), std::move(graph), std::move(script), keeps_all};
  }

  Schedule best(const PlanRequest& first) {
    const PlanRequest again{.orders = first.orders, .is_revision = true};
    const Bytes most = forward_->workspace();
    Bytes guess = forward_->workspace(source_->saved());  // which is right if the plan keeps all
    try {
      Schedule found = plan(guess, first);
      for (const bool is_last : {false, true}) {
        const Bytes actual = forward_->workspace(kept_by(found.script));
        if (actual <= guess) break;
        if (actual - guess <= room_at_cut(found)) {
          rebuild(found, cut_workspace_ = actual, 0);
          break;
        }
        guess = is_last ? most : actual;
        found = plan(guess, again);
      }
      return found;
    } catch (const BudgetError&) {
      if (guess == most) throw;
    }
    return plan(most, first);  // its error names a budget that will work
  }

  // A forward that kept what an earlier plan chose may have been the peak of this step.
  Schedule with_forward(Schedule schedule) const {
    const Plan& plan = schedule.plan;
    if (plan.resident_bytes + forward_->peak_bytes() > plan.peak_bytes) {
      rebuild(schedule, cut_workspace_,
              std::min(forward_->peak_bytes(), plan.budget_bytes - plan.resident_bytes));
    }
    return schedule;
  }

 private:
  Bytes room_at_cut(const Schedule& schedule) const {
    const std::vector<OpId>& steps = schedule.plan.steps;
    const auto at = std::ranges::find(steps, source_->cut()) - steps.begin();
    return schedule.plan.budget_bytes - simulate(*schedule.graph, steps).memory[at];
  }

  void rebuild(Schedule& schedule, Bytes cut_workspace, Bytes start_workspace) const {
    schedule.graph = std::make_shared<const Graph>(source_->build(cut_workspace, start_workspace));
    schedule.plan = revised(schedule.plan, *schedule.graph, schedule.plan.steps);
  }

  const StepGraph* source_;
  const Forward* forward_;
  const FindPlan* find_plan_;
  Bytes cut_workspace_ = 0;  // of the latest schedule
};

}  // namespace

Choice choose(const StepGraph& source, const Forward& forward, bool is_sharded,
              const FindPlan& find_plan) {
  source.check_inputs();
  Chooser chooser(source, forward, find_plan);
  PlanRequest request;
  if (is_sharded) request.orders = source.orders_by_segment();
  const Schedule best = chooser.best(request);
  if (!request.orders || best.script.is_ready()) return {best, chooser.with_forward(best)};
  // FSDP's weights are not there to run forward again, so this step repeats every segment.
  const PlanRequest repeat_all{.orders = {{request.orders->back()}}, .is_revision = true};
  return {best, chooser.with_forward(chooser.plan(forward.workspace(), repeat_all))};
}

}  // namespace remate::tape
