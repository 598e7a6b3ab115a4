#include "tape/choice.hpp"

#include <algorithm>
#include <utility>

#include "offload/placement.hpp"
#include "tape/move_graph.hpp"

namespace remate::tape {
namespace {

std::vector<CellPtr> kept_by(const Script& script) {
  std::vector<CellPtr> kept;
  for (const std::size_t at : script.program->kept) kept.push_back(script.cells[at]);
  return kept;
}

// Returns the plan with other steps, or on a graph of other sizes. Its budget and solver stay.
Plan revised(Plan plan, const Graph& graph, std::vector<OpId> steps) {
  const Plan found = plan_with_moves(graph, std::move(steps), plan.budget_bytes);
  plan.steps = found.steps;
  plan.offloading = found.offloading;
  plan.peak_bytes = found.peak_bytes;
  plan.resident_bytes = found.resident_bytes;
  plan.plain_peak_bytes = found.plain_peak_bytes;
  plan.graph_fingerprint = found.graph_fingerprint;
  return plan;
}

class Chooser {
 public:
  Chooser(const StepGraph& source, const Forward& forward, const FindPlan& find_plan)
      : source_(&source), forward_(&forward), find_plan_(&find_plan) {}

  Schedule plan(const Variant& variant, PlanRequest request) const {
    if (!request.graph) request.graph = std::make_shared<const Graph>(source_->build(variant));
    return scheduled((*find_plan_)(request), request.graph, variant);
  }

  Schedule best(const PlanRequest& first) const {
    const Bytes guess = forward_->workspace(source_->saved());  // exact if the plan keeps all
    try {
      const Schedule found = plan({guess}, {.orders = first.orders, .revision = {false, true}});
      if (std::optional<Schedule> done = settled(found, first)) return *done;
    } catch (const BudgetError&) {  // the next request's error names a budget that will work
    }
    try {
      if (first.orders) return plan({forward_->workspace()}, first);
      Schedule lowest = tightest(guess);
      const Schedule found = plan(lowest.variant, {.revision = {.smallest = lowest.plan.steps}});
      if (std::optional<Schedule> done = settled(found, first)) return *done;
      lowest.plan.budget_bytes = found.plan.budget_bytes;
      return scheduled(lowest.plan, lowest.graph, lowest.variant);
    } catch (const BudgetError&) {
      if (!has_guesses()) throw;
    }
    return plan({.cut_workspace = forward_->workspace(), .has_guesses = true},
                {.orders = first.orders, .revision = {true}});
  }

  // Keeps the cells that a later backward needs, if the plan repeats nothing and they fit too.
  Schedule with_waiting(Schedule schedule) const {
    if (source_->waiting().empty() || !std::exchange(schedule.keeps_all, false)) return schedule;
    Variant variant = schedule.variant;
    variant.carries = true;
    Schedule carrying = rebuilt(schedule, variant);
    if (carrying.plan.peak_bytes > carrying.plan.budget_bytes) return schedule;
    carrying.script = source_->script(carrying.plan.steps, true);
    carrying.keeps_all = true;
    return carrying;
  }

  bool has_guesses() const {
    return std::ranges::any_of(source_->backward().stages, &Stage::guess);
  }

  // Returns a schedule with room for the guessed workspace of each node that has not run yet, and
  // with all possible room if a guess is wild. The result's graph has no guesses in it.
  Schedule cautious(const Schedule& best) const {
    const Variant guessed{.cut_workspace = forward_->workspace(), .has_guesses = true};
    const Bytes budget = best.plan.budget_bytes;
    const Plan hopeful =
        rebuilt(best, {best.variant.cut_workspace, 0, true, best.variant.carries}).plan;
    const bool is_wild = source_->backward().has_wild_guess;
    if (is_wild ? best.keeps_all && has_headroom(hopeful) : hopeful.peak_bytes <= budget) {
      return best;
    }
    const auto plan_apart = [&](const PlanRequest& request) {
      Schedule found = plan(guessed, request);
      found.plan.budget_bytes = budget;
      return rebuilt(found, {guessed.cut_workspace});
    };
    Schedule found = plan_apart({.own_budget = is_wild ? 0 : budget});
    if (found.plan.peak_bytes > budget) {
      found = plan_apart({.graph = with_room_at_guesses(found), .own_budget = budget});
    }
    return found.plan.peak_bytes <= budget ? found : best;
  }

  bool has_overshot(const Schedule& schedule) const {
    const Bytes unread = schedule.variant.carries ? source_->unread_bytes() : 0;
    return schedule.plan.resident_bytes + forward_->own_peak_bytes() - unread >
           schedule.plan.budget_bytes;
  }

  // Raises the schedule's peak to forward's actual one, which may be higher because forward kept
  // what an earlier plan chose.
  Schedule with_forward(const Schedule& schedule) const {
    const Plan& plan = schedule.plan;
    Variant variant = schedule.variant;
    const Bytes peak = forward_->peak_bytes() - (variant.carries ? source_->unread_bytes() : 0);
    if (plan.resident_bytes + peak <= plan.peak_bytes) return schedule;
    variant.start_workspace = std::min(peak, plan.budget_bytes - plan.resident_bytes);
    return rebuilt(schedule, variant);
  }

 private:
  Schedule scheduled(Plan plan, std::shared_ptr<const Graph> graph, const Variant& variant) const {
    // If the repeats can wait for stages that unpack a tensor, no stage needs a hook, and a later
    // step need not look for its node.
    Plan postponed = revised(plan, *graph, source_->postponed(plan.steps));
    if (postponed.peak_bytes <= plan.budget_bytes) plan = std::move(postponed);
    Script script = source_->script(plan.steps, false);
    const bool keeps_all = plan.steps.size() == graph->ops.size();
    return {std::move(plan), std::move(graph), std::move(script), keeps_all, variant};
  }

  Bytes forward_workspace(const Schedule& schedule) const {
    return forward_->workspace(kept_by(schedule.script));
  }

  // Replans within the same budget until the graph has room for the forward that the plan leads to.
  // Returns nothing if no such plan fits.
  std::optional<Schedule> settled(Schedule found, const PlanRequest& first) const {
    for (const bool is_last : {false, true}) {
      const Bytes actual = forward_workspace(found), missing = actual - found.variant.cut_workspace;
      if (missing <= 0) break;
      if (missing <= room_at_cut(found)) return rebuilt(found, {actual});
      try {
        found = plan({is_last ? forward_->workspace() : actual},
                     {.orders = first.orders, .revision = {true, true}});
      } catch (const BudgetError&) {
        return std::nullopt;
      }
    }
    return without_spare_room(found);
  }

  // Room that was guessed for forward, and that it does not take, would overstate the peak.
  Schedule without_spare_room(const Schedule& schedule) const {
    const Bytes actual = forward_workspace(schedule);
    if (actual >= schedule.variant.cut_workspace) return schedule;
    Schedule trimmed = rebuilt(schedule, {actual});
    trimmed.plan.plain_peak_bytes = schedule.plan.plain_peak_bytes;
    return trimmed;
  }

  // Returns the schedule with the lowest peak, forward included. It depends on no timing, so every
  // budget from that peak up works.
  Schedule tightest(Bytes guess) const {
    Schedule lowest;
    for (int round = 0; round < 3; ++round) {
      const Schedule found = plan({guess}, {.wants_smallest = true});
      const Schedule whole = rebuilt(found, {forward_workspace(found)});
      if (round == 0 || whole.plan.peak_bytes < lowest.plan.peak_bytes) lowest = whole;
      if (lowest.plan.peak_bytes <= found.plan.budget_bytes) break;
      guess = round == 0 ? whole.variant.cut_workspace : forward_->workspace();
    }
    return lowest;
  }

  Bytes room_at_cut(const Schedule& schedule) const {
    const std::vector<OpId>& steps = schedule.plan.steps;
    const auto at = std::ranges::find(steps, source_->cut()) - steps.begin();
    return schedule.plan.budget_bytes -
           simulate(*schedule.graph, steps, schedule.plan.offloading).memory[at];
  }

  // Pads each guessed stage up to the budget, so that a plan that fits the returned graph holds no
  // more at those stages than `schedule` does.
  std::shared_ptr<const Graph> with_room_at_guesses(const Schedule& schedule) const {
    auto graph = std::make_shared<Graph>(*schedule.graph);
    const std::vector<OpId>& steps = schedule.plan.steps;
    const std::vector<Bytes> memory = simulate(*graph, steps).memory;
    for (std::size_t at = 0; at < steps.size(); ++at) {
      const Stage* stage = source_->stage_at(steps[at]);
      if (stage == nullptr || stage->guess == 0) continue;
      graph->ops[steps[at]].workspace +=
          std::max<Bytes>(0, schedule.plan.budget_bytes - memory[at]);
    }
    return graph;
  }

  Schedule rebuilt(Schedule schedule, const Variant& variant) const {
    schedule.graph = std::make_shared<const Graph>(source_->build(variant));
    schedule.plan = revised(schedule.plan, *schedule.graph, schedule.plan.steps);
    schedule.variant = variant;
    return schedule;
  }

  const StepGraph* source_;
  const Forward* forward_;
  const FindPlan* find_plan_;
};

}  // namespace

Choice choose(const StepGraph& source, const Forward& forward, bool is_sharded,
              const FindPlan& find_plan) {
  check_inputs(source.calls());
  const Chooser chooser(source, forward, find_plan);
  PlanRequest request;
  if (is_sharded) request.orders = source.orders_by_segment();
  const Schedule best = chooser.with_waiting(chooser.best(request));
  if (source.movables()) {
    const Schedule moving = with_moves(best, source, forward, false);
    if (!chooser.has_guesses()) return {moving, moving};
    return {moving, with_moves(chooser.cautious(best), source, forward, true)};
  }
  if (!request.orders) {
    return {best, chooser.with_forward(chooser.has_guesses() ? chooser.cautious(best) : best),
            chooser.has_overshot(best)};
  }
  if (best.script.is_ready() && !chooser.has_guesses()) return {best, chooser.with_forward(best)};
  // FSDP has freed its gathered weights, so forward cannot run again to make the kept cells. This
  // step repeats every segment instead.
  const PlanRequest repeat_all{.orders = {{request.orders->back()}}, .revision = {true}};
  return {best, chooser.with_forward(chooser.plan({forward.workspace()}, repeat_all))};
}

}  // namespace remate::tape
