"""Plans a front end's graphs under one budget, and says what it did."""

import contextlib
from collections.abc import Callable

from remate import _core
from remate._errors import BudgetError
from remate._progress import Progress

_QUICKLY_PLANNED_OPS = 2000
_NOTABLY_LARGER = 1.1  # a smaller rise prints no table, or growing sequences would print many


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
        may_print: Callable[[], bool] = lambda: True,
    ) -> None:
        """`baseline` names what the expected slowdown is relative to."""
        if costs is not None and not isinstance(costs, _core.Profile):
            raise TypeError(f"costs must be what profile() returns, not {type(costs).__name__}")
        self._costs = costs
        self._budget, self._planner = budget, _core.StepPlanner(budget)
        self._baseline = baseline
        self._verbose = verbose
        self._time_limit = time_limit
        self._seed = seed
        self._may_print = may_print
        self._largest_shown = 0
        self._said: set[str] = set()

    @property
    def searches(self) -> int:
        """The number of plans that took a search: neither plain, nor reused, nor cached."""
        return self._planner.searches

    def say_once(self, text: str) -> None:
        if self._verbose and self._may_print() and text not in self._said:
            self._said.add(text)
            print(f"Remate: {text}", flush=True)

    def plan(
        self, graph: _core.Graph, usable_bytes: Callable[[], int], batch_size: int | None = None
    ) -> _core.Plan:
        return self.show(self.find(graph, usable_bytes, batch_size))

    def find(
        self,
        graph: _core.Graph,
        usable_bytes: Callable[[], int],
        batch_size: int | None = None,
        *,
        revision: _core.Revision | None = None,
    ) -> _core.Plan:
        if self._costs is not None:
            graph = _core.with_measured_costs(graph, self._costs)
        options = self._time_limit, self._seed, batch_size, revision
        with self._progress(graph):
            return self._planner.plan(graph, usable_bytes, *options)

    def smallest(self, graph: _core.Graph) -> _core.Plan:
        with self._progress(graph):
            return _core.smallest_plan(graph)

    def _progress(self, graph: _core.Graph) -> contextlib.AbstractContextManager[object]:
        if self._verbose and graph.op_count > _QUICKLY_PLANNED_OPS and self._may_print():
            return Progress(f"planning a step of {graph.op_count} ops")
        return contextlib.nullcontext()

    def choose(
        self,
        graph: _core.Graph,
        usable_bytes: Callable[[], int],
        orders: list[list[int]],
        *,
        is_revision: bool = False,
    ) -> _core.Plan:
        return self._planner.choose(graph, usable_bytes, orders, is_revision)

    def estimate(self, graph: _core.Graph, usable_bytes: Callable[[], int]) -> _core.Plan:
        planner = _core.StepPlanner(self._budget)
        return planner.plan(graph, usable_bytes, self._time_limit, self._seed)

    def set_plain_peak(self, size: int) -> None:
        self._planner.set_plain_peak(size)

    def known_budget(self, usable_bytes: Callable[[], int]) -> int:
        return self._planner.known_bytes(usable_bytes)

    def within(self, graph: _core.Graph, budget: int) -> _core.Plan | None:
        """Returns a plan within `budget`, or None. The user's budget is not affected."""
        with contextlib.suppress(BudgetError):
            return _core.StepPlanner(budget).plan(graph, int, self._time_limit, self._seed)
        return None

    def plan_apart(self, graph: _core.Graph, budget: int) -> _core.Plan:
        """Like `within`, but returns the smallest plan if `budget` is 0 or nothing fits it."""
        plan = self.within(graph, budget) if budget else None
        return plan or _core.StepPlanner("min").plan(graph, int, self._time_limit, self._seed)

    def show(self, plan: _core.Plan) -> _core.Plan:
        is_news = plan.plain_peak_bytes > _NOTABLY_LARGER * self._largest_shown
        if (self._verbose > 1 or (self._verbose and is_news)) and self._may_print():
            print(_core.plan_table(plan, self._baseline), flush=True)
        if is_news:
            self._largest_shown = plan.plain_peak_bytes
        return plan
