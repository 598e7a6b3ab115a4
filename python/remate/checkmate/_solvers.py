"""Checkmate's solver functions, and the results that they return."""

import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from remate import _core
from remate._errors import BudgetError

Budget = int | float | str


@dataclass(frozen=True)
class DFGraph:
    """Make one with `dfgraph_from_tf_function`."""

    graph: _core.Graph
    op_dict: Any
    """Only for passing on to `edit_graph`."""

    @property
    def size(self) -> int:
        return self.graph.op_count

    @property
    def v(self) -> list[int]:
        """The ops, by their ids in a schedule."""
        return list(range(self.size))

    @functools.cached_property
    def node_names(self) -> dict[int, str]:
        return {op: name for op, (name, _, _) in enumerate(_core.op_costs(self.graph))}

    @functools.cached_property
    def cost_cpu(self) -> dict[int, float]:
        """Each op's measured seconds."""
        return {op: seconds for op, (_, seconds, _) in enumerate(_core.op_costs(self.graph))}

    @functools.cached_property
    def cost_ram(self) -> dict[int, int]:
        """The bytes of each op's outputs."""
        return {op: size for op, (_, _, size) in enumerate(_core.op_costs(self.graph))}

    @property
    def cost_ram_fixed(self) -> int:
        """The bytes of the weights and the batch."""
        return self.graph.resident_bytes


class Evaluation(NamedTuple):
    id: int
    """The op's index in the graph."""


class Schedule(list[Evaluation]):
    """A plan's steps, and the way to make such a plan for a batch of another size."""

    def __init__(
        self, plan: _core.Plan, solve: Callable[[_core.Graph], _core.Plan], has_budget: bool
    ) -> None:
        super().__init__(map(Evaluation, plan.steps))
        self.plan = plan
        self.has_budget = has_budget
        self._solve = solve

    def plan_for(self, graph: _core.Graph) -> _core.Plan:
        if [evaluation.id for evaluation in self] != self.plan.steps:
            raise ValueError("the schedule was changed after it was solved")
        try:
            return _core.verify(graph, self.plan)
        except ValueError:
            return self._solve(graph)


class Figures(NamedTuple):
    cpu: float
    """Seconds for one step, from each op's measured time."""
    peak_ram: int
    activation_ram: int
    """The peak, less the resident tensors."""
    mem_timeline: list[int]


@dataclass(frozen=True)
class ScheduledResult:
    solve_strategy: str
    solver_budget: Budget | None
    solve_time_s: float
    schedule: Schedule | None
    error: BudgetError | None
    """Why there is no schedule."""

    @property
    def feasible(self) -> bool:
        return self.schedule is not None

    @property
    def plan(self) -> _core.Plan | None:
        return None if self.schedule is None else self.schedule.plan

    @property
    def schedule_aux_data(self) -> Figures | None:
        if (plan := self.plan) is None:
            return None
        above = plan.peak_bytes - plan.resident_bytes
        return Figures(plan.cost, plan.peak_bytes, above, _core.memory_by_step(plan))


def _solve(
    g: DFGraph, solver: str, budget: Budget | None = None, **options: Any
) -> ScheduledResult:
    if not isinstance(g, DFGraph):
        raise TypeError(f"g must come from dfgraph_from_tf_function, not be a {type(g).__name__}")

    def solve(graph: _core.Graph) -> _core.Plan:
        return _core.plan(graph, budget, solver=solver, **options)

    start = time.perf_counter()
    try:
        schedule, error = Schedule(solve(g.graph), solve, budget is not None), None
    except BudgetError as refusal:
        schedule, error = None, refusal
    return ScheduledResult(solver, budget, time.perf_counter() - start, schedule, error)


def _candidates(use_actuation_points: bool) -> str:
    return "articulation" if use_actuation_points else "linear"


def solve_checkpoint_all(g: DFGraph) -> ScheduledResult:
    """Keep every activation: the solver `keep-all`.

    Args:
        g: A graph from `dfgraph_from_tf_function`.

    Returns:
        A result. If no schedule fits, it is not `feasible` and its `error` says why.

    Example:
        >>> g = remate.checkmate.dfgraph_from_tf_function(concrete, 256)
        >>> result = remate.checkmate.solve_checkpoint_all(g)
    """
    return _solve(g, "keep-all")


def solve_checkpoint_last_node(g: DFGraph) -> ScheduledResult:
    """Keep no activation: the solver `keep-none`.

    Args:
        g: A graph from `dfgraph_from_tf_function`.

    Returns:
        A result. If no schedule fits, it is not `feasible` and its `error` says why.

    Example:
        >>> g = remate.checkmate.dfgraph_from_tf_function(concrete, 256)
        >>> result = remate.checkmate.solve_checkpoint_last_node(g)
    """
    return _solve(g, "keep-none")


def solve_chen_sqrtn(g: DFGraph, use_actuation_points: bool = True) -> ScheduledResult:
    """Keep about the square root of the activations: the solver `chen-sqrt`.

    Args:
        g: A graph from `dfgraph_from_tf_function`.
        use_actuation_points: True keeps only articulation points, and False treats the graph as a
            chain.

    Returns:
        A result. If no schedule fits, it is not `feasible` and its `error` says why.

    Example:
        >>> g = remate.checkmate.dfgraph_from_tf_function(concrete, 256)
        >>> result = remate.checkmate.solve_chen_sqrtn(g)
    """
    return _solve(g, "chen-sqrt", candidates=_candidates(use_actuation_points))


def solve_chen_greedy(
    g: DFGraph,
    segment_mem_B: float | None = None,
    use_actuation_points: bool = True,
) -> ScheduledResult:
    """Keep an activation every so many bytes: the solver `chen-greedy`.

    Args:
        g: A graph from `dfgraph_from_tf_function`.
        segment_mem_B: Those bytes. By default it takes the size with the lowest peak.
        use_actuation_points: True keeps only articulation points, and False treats the graph as a
            chain.

    Returns:
        A result. If no schedule fits, it is not `feasible` and its `error` says why.

    Example:
        >>> g = remate.checkmate.dfgraph_from_tf_function(concrete, 256)
        >>> result = remate.checkmate.solve_chen_greedy(g)
    """
    size = None if segment_mem_B is None else int(segment_mem_B)
    return _solve(
        g, "chen-greedy", segment_bytes=size, candidates=_candidates(use_actuation_points)
    )


def solve_griewank(g: DFGraph, budget: Budget) -> ScheduledResult:
    """Follow the binomial schedule for a chain: the solver `revolve`.

    Args:
        g: A graph from `dfgraph_from_tf_function`.
        budget: A number up to 1,000 counts snapshots, and any other budget bytes.

    Returns:
        A result. If no schedule fits, it is not `feasible` and its `error` says why.

    Example:
        >>> g = remate.checkmate.dfgraph_from_tf_function(concrete, 256)
        >>> result = remate.checkmate.solve_griewank(g, 4)
    """
    if not isinstance(budget, str) and budget <= 1000:
        return _solve(g, "revolve", snapshots=int(budget))
    return _solve(g, "revolve", budget)


def solve_ilp_gurobi(
    g: DFGraph,
    budget: Budget,
    seed_s: object = None,
    approx: bool = True,
    *,
    time_limit: float | None = None,
    eps_noise: float = 0.01,
    solver_cores: int | None = None,
    print_to_console: bool = False,
) -> ScheduledResult:
    """Solve Checkmate's integer program, on HiGHS: the solver `milp`.

    Args:
        g: A graph from `dfgraph_from_tf_function`.
        budget: Bytes, or any other spelling of a budget.
        time_limit: In seconds. By default it runs to the optimum.
        print_to_console: True prints the outcome.
        seed_s, approx, eps_noise, solver_cores: They only speed up Gurobi, and do nothing.

    Returns:
        A result. If no schedule fits, it is not `feasible` and its `error` says why.

    Example:
        >>> g = remate.checkmate.dfgraph_from_tf_function(concrete, 256)
        >>> result = remate.checkmate.solve_ilp_gurobi(g, "100%", time_limit=5)
    """
    return _announced(_solve(g, "milp", budget, time_limit=time_limit), print_to_console)


def solve_approx_lp_deterministic_05_threshold(
    g: DFGraph,
    budget: Budget,
    seed_s: object = None,
    approx: bool = True,
    *,
    time_limit: float | None = None,
    eps_noise: float = 0.01,
    solver_cores: int | None = None,
    print_to_console: bool = False,
) -> ScheduledResult:
    """Round the relaxed program at 0.5: the solver `lp-rounding`.

    Args:
        g: A graph from `dfgraph_from_tf_function`.
        budget: Bytes, or any other spelling of a budget.
        time_limit: In seconds. By default it runs to the optimum.
        print_to_console: True prints the outcome.
        seed_s, approx, eps_noise, solver_cores: They only speed up Gurobi, and do nothing.

    Returns:
        A result. If no schedule fits, it is not `feasible` and its `error` says why.

    Example:
        >>> g = remate.checkmate.dfgraph_from_tf_function(concrete, 256)
        >>> solve = remate.checkmate.solve_approx_lp_deterministic_05_threshold
        >>> result = solve(g, "100%")
    """
    result = _solve(g, "lp-rounding", budget, threshold=0.5, time_limit=time_limit)
    return _announced(result, print_to_console)


def solve_checkmate_cvxpy(
    g: DFGraph,
    budget: Budget,
    rounding_thresholds: Sequence[float] = (0.5,),
    solver_override: object = None,
    verbose: bool = True,
) -> ScheduledResult:
    """Round the relaxed program at the best of several thresholds: the solver `lp-rounding`.

    Args:
        g: A graph from `dfgraph_from_tf_function`.
        budget: Bytes, or any other spelling of a budget.
        rounding_thresholds: Each between 0 and 1.
        solver_override: It does nothing, since the solver is always HiGHS.
        verbose: True prints the outcome.

    Returns:
        A result. If no schedule fits, it is not `feasible` and its `error` says why.

    Raises:
        ValueError: If there is no threshold.

    Example:
        >>> g = remate.checkmate.dfgraph_from_tf_function(concrete, 256)
        >>> result = remate.checkmate.solve_checkmate_cvxpy(g, "100%")
    """
    if not rounding_thresholds:
        raise ValueError("rounding_thresholds is empty")
    results = [_solve(g, "lp-rounding", budget, threshold=each) for each in rounding_thresholds]
    best = min(results, key=lambda result: result.plan.cost if result.plan else math.inf)
    return _announced(best, verbose)


def _announced(result: ScheduledResult, aloud: bool) -> ScheduledResult:
    if aloud:
        print(result.plan or result.error, flush=True)
    return result


def plot_schedule(sched_result: ScheduledResult, *, save_file: str | os.PathLike[str]) -> None:
    """Draw which op runs in which stage.

    Args:
        sched_result: A solver's result.
        save_file: A name that ends in .png or .svg.

    Raises:
        ValueError: If the result is not feasible, or the name has another ending.

    Example:
        >>> g = remate.checkmate.dfgraph_from_tf_function(concrete, 256)
        >>> result = remate.checkmate.solve_chen_sqrtn(g)
        >>> remate.checkmate.plot_schedule(result, save_file="schedule.svg")
    """
    if sched_result.plan is None:
        raise ValueError(f"an infeasible result has no schedule to draw: {sched_result.error}")
    sched_result.plan.plot(save_file, "schedule")
