"""Plans a front end's graphs under one budget, and says what it did."""

from collections.abc import Callable

from remate import _core


class Planner:
    def __init__(
        self,
        budget: int | float | str,
        baseline: str,
        *,
        verbose: int,
        time_limit: float | None,
        seed: int,
    ) -> None:
        """`baseline` names what the expected slowdown is relative to."""
        self._planner = _core.StepPlanner(budget)
        self._baseline = baseline
        self._verbose = verbose
        self._time_limit = time_limit
        self._seed = seed
        self._largest_shown = 0

    def plan(self, graph: _core.Graph, usable_bytes: Callable[[], int]) -> _core.Plan:
        plan = self._planner.plan(graph, usable_bytes, self._time_limit, self._seed)
        # A smaller last batch is no news.
        if self._verbose > 1 or (self._verbose and plan.plain_peak_bytes > self._largest_shown):
            print(_core.plan_table(plan, self._baseline), flush=True)
        self._largest_shown = max(self._largest_shown, plan.plain_peak_bytes)
        return plan
