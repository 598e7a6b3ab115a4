"""Measures where a step's time and memory go."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from remate import _core
from remate._batches import batch_size_of
from remate._planner import Planner
from remate._profiling import check_counts
from remate._progress import showing
from remate.torch._compat import private
from remate.torch._measure.stopwatch import Stopwatch
from remate.torch._memory import devices, optimizers, snapshot
from remate.torch._planning import BASELINE, Outline, OutlinePlanner, Planned, distinct_bytes
from remate.torch._step import Step
from remate.torch._tools.inference import inference_records
from remate.torch._trace.objective import Loss, check_arguments


class _WatchedPlanner(OutlinePlanner):
    """A planner whose plans pass each op through the stopwatch."""

    def __init__(self, planner: Planner, stopwatch: Stopwatch) -> None:
        super().__init__(planner)
        self._stopwatch = stopwatch

    def plan(self, outline: Outline, model: torch.nn.Module, owned_bytes: int) -> Planned:
        for node in outline.nodes:
            if node.call is not None and not node.is_view:
                node.call = functools.partial(self._stopwatch.call, node.call)
            if node.overwrite is not None:
                node.overwrite = functools.partial(self._stopwatch.call, node.overwrite)
        return super().plan(outline, model, owned_bytes)


def _owner(function: Any) -> torch.nn.Module:
    """The module that is called, or whose method is; an empty one for any other function."""
    if not callable(function):
        raise TypeError(f"model must be a module or a function, not {type(function).__name__}")
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()


@showing("profiling the step")
def profile(
    model: Callable[..., Any],
    loss: Loss,
    *args: Any,
    optimizer: Optimizer | str | None = None,
    budget: int | float | str = "auto",
    steps: int = 5,
    warmup: int = 1,
    **kwargs: Any,
) -> _core.Profile:
    """Measure the time and memory of each op and layer, and leave the model as it was.

    With neither a loss nor an optimizer it times inference, and `model` may be any function.

    Args:
        model, loss, budget: As for `compile_step`.
        *args, **kwargs: A batch, as the step from `compile_step` takes it.
        optimizer: The object or its name. By default it is SGD without momentum.
        steps: How many are timed.
        warmup: How many run untimed after the first.

    Raises:
        BudgetError: If no plan fits.
        UnsupportedError: If the forward pass is not one graph, or has quantised weights.

    Example:
        >>> found = remate.torch.profile(model, loss, x, y, steps=2)
        >>> found.top(3, by="memory")
    """
    check_counts(steps, warmup)
    module = _owner(model)
    batch = private.tensors_in((args, kwargs))
    batch_size = batch_size_of(tensor.shape for tensor in batch)
    stopwatch = Stopwatch(devices.training_device([*module.parameters(), *batch]))

    def held_bytes(*stepping: Optimizer) -> int:
        return distinct_bytes([*snapshot.named_tensors(module, *stepping).values(), *batch])

    if loss is None and optimizer is None:
        if budget != "auto":
            raise ValueError("a budget is for training: give a loss or an optimizer as well")
        with snapshot.preserved(module):
            module.eval()
            call = functools.partial(model, *args, **kwargs)
            records = inference_records(
                module, call, stopwatch, held_bytes(), steps=steps, warmup=warmup
            )
        name = getattr(model, "__name__", type(model).__name__)
        return _core.make_profile(name, records, batch_size)

    check_arguments(model, loss)
    if optimizer is None:
        optimizer = torch.optim.SGD(module.parameters(), lr=1e-6)  # too small to diverge
    stepping = optimizers.given_or_named(optimizer, module.parameters())
    planner = Planner(budget, BASELINE, verbose=0, time_limit=None, seed=0)
    watched = _WatchedPlanner(planner, stopwatch)
    # Only a traced plan's steps can be timed.
    step = Step(module, loss, stepping, watched, False, None, needs_one_graph=True)
    train = functools.partial(step, *args, **kwargs)
    with snapshot.preserved(module, stepping):
        runs = [stopwatch.time(train) for _ in range(1 + warmup + steps)][-steps:]
        held = held_bytes(stepping)
        memory = [max(0, held + use.top_bytes) for use in stopwatch.weigh(train)]
    assert step.plan is not None
    return _core.profile_plan(step.plan, runs, memory, batch_size)
