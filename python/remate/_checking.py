"""Checks on a user's step that the budget holds, training is unchanged and no failure is silent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from remate import _core
from remate._errors import BudgetError
from remate._measurement import Measurement
from remate._progress import showing

_STEPS = 2  # the optimizer's state exists only from the second step on
_NAMES_SHOWN = 5

Train = Callable[[], Any]
"""A function that takes one step on the example batch, and returns the loss."""


@dataclass(frozen=True)
class StepCheck:
    """What `check_step` found. It is true if all three promises were seen to hold."""

    peak_bytes: int
    """Weights, optimizer state and batch, plus the allocator's peak above them."""
    budget_bytes: int
    identical: bool | None
    """Whether results equal the plain step's. None if that step was too large to run."""
    differences: tuple[str, ...]
    """The losses and tensors that are not the plain step's, bit for bit."""
    refuses: bool
    """Whether an impossible budget raised `BudgetError` and changed nothing."""
    is_repeatable: bool = True
    """False if two plain runs differ too, so that the differences say nothing about Remate."""

    def __bool__(self) -> bool:
        return self.peak_bytes <= self.budget_bytes and bool(self.identical) and self.refuses

    def __str__(self) -> str:
        peak, budget = map(_core.format_bytes, (self.peak_bytes, self.budget_bytes))
        holds = "yes" if self.peak_bytes <= self.budget_bytes else "NO"
        unchanged = f"yes, bit for bit over {_STEPS} steps"
        if self.identical is None:
            unchanged = "not checked: the plain step does not fit, so try a smaller batch"
        elif not self.identical:
            names = ", ".join(self.differences[:_NAMES_SHOWN])
            unchanged = f"NO, {len(self.differences)} results differ, first {names}"
        if not self.is_repeatable:
            unchanged = "not shown: two plain runs from the same state differ too"
        refuses = "yes, is refused" if self.refuses else "NO, is not refused"
        return (
            "Remate check\n"
            f"  the budget holds       {holds}, measured {peak} of {budget}\n"
            f"  training is unchanged  {unchanged}\n"
            f"  no silent failure      {refuses.replace(', ', ', an impossible budget ')} "
            "before any change"
        )


class Trial(Protocol):
    """What `check` needs of a front end: a step, a batch and a saved state to go back to."""

    def planned(self) -> Train: ...
    def plain(self) -> Train: ...
    def with_budget(self, budget: str) -> Train: ...
    def plan(self) -> _core.Plan: ...
    def measure(self, function: Callable[[], object]) -> Measurement: ...
    def held_bytes(self) -> int: ...
    def free_bytes(self) -> int: ...
    def digest(self, tensor: Any) -> bytes: ...
    def tensors(self) -> dict[str, Any]: ...
    def restore(self) -> None: ...


def _outcome(trial: Trial, losses: list[Any]) -> dict[str, bytes]:
    named = {f"loss {number + 1}": loss for number, loss in enumerate(losses)}
    return {name: trial.digest(tensor) for name, tensor in (named | trial.tensors()).items()}


def _refuses(trial: Trial, plan: _core.Plan) -> bool:
    before = _outcome(trial, [])
    try:
        trial.with_budget(f"{50 * plan.resident_bytes / plan.plain_peak_bytes:.12f}%")()
    except BudgetError:
        return _outcome(trial, []) == before
    return False


@showing("checking the step")
def check(trial: Trial) -> StepCheck:
    """Runs the three checks. The caller must restore the trial's state afterwards."""
    losses: list[Any] = []
    peak_bytes = 0
    for _ in range(_STEPS):
        train = trial.planned()
        held = trial.held_bytes()
        added = trial.measure(lambda: losses.append(train())).added_bytes  # noqa: B023
        peak_bytes = max(peak_bytes, held + added)
    ours, plan = _outcome(trial, losses), trial.plan()
    trial.restore()

    identical, is_repeatable = None, True
    differences: tuple[str, ...] = ()
    needed = plan.plain_peak_bytes - trial.held_bytes()
    if needed <= _core.automatic_budget(trial.free_bytes()):
        theirs = _outcome(trial, [trial.plain()() for _ in range(_STEPS)])
        differences = tuple(name for name in ours | theirs if ours.get(name) != theirs.get(name))
        identical = not differences
        trial.restore()
        if differences:
            is_repeatable = theirs == _outcome(trial, [trial.plain()() for _ in range(_STEPS)])
            trial.restore()
    refuses = _refuses(trial, plan)
    return StepCheck(peak_bytes, plan.budget_bytes, identical, differences, refuses, is_repeatable)
