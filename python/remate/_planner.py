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
        costs: _core.Profile | None = None,
    ) -> None:
        """`baseline` names what the expected slowdown is relative to."""
        if costs is not None and not isinstance(costs, _core.Profile):
            raise TypeError(f"costs must be what profile() returns, not {type(costs).__name__}")
        self._costs = costs
        self._planner = _core.StepPlanner(budget)
        self._baseline = baseline
        self._verbose = verbose
        self._time_limit = time_limit
        self._seed = seed
        self._largest_shown = 0

    def plan(
        self, graph: _core.Graph, usable_bytes: Callable[[], int], batch_size: int | None = None
    ) -> _core.Plan:
        if self._costs is not None:
            graph = _core.with_measured_costs(graph, self._costs)
        plan = self._planner.plan(graph, usable_bytes, self._time_limit, self._seed, batch_size)
        # A smaller last batch is no news.
        if self._verbose > 1 or (self._verbose and plan.plain_peak_bytes > self._largest_shown):
            print(_core.plan_table(plan, self._baseline), flush=True)
        self._largest_shown = max(self._largest_shown, plan.plain_peak_bytes)
        return plan
