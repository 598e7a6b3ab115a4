"""Measures where a step's time and memory go."""

import bisect
import dataclasses
import functools
import itertools
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from remate import _core
from remate._batches import batch_size_of
from remate._profiling import check_counts
from remate._progress import showing
from remate.tensorflow._compat import private
from remate.tensorflow._measure import recorder
from remate.tensorflow._memory import devices
from remate.tensorflow._memory.snapshot import PreparedCall, as_tensors, refuse_strategy
from remate.tensorflow._planned import PlannedFunction
from remate.tensorflow._step import Step, _make_batch
from remate.tensorflow._subject import Subject, make_planner
from remate.tensorflow._training import make_training


def _boundaries(
    spans: Sequence[recorder.Span], names: Sequence[str], run: recorder.Span
) -> list[int]:
    """When each op starts, and when the last one ends.

    An op's time runs until the next one starts, so it includes the executor's work and the release
    of its inputs. A loop has no span of its own, and gets the time between its neighbours.
    """
    found: dict[str, tuple[int, int]] = {}
    for span in spans:
        name = span.name.rpartition(":")[0]
        found[name] = (found.get(name, (span.start,))[0], span.end)  # a GPU op has many kernels
    times, end = [], run.start
    for name in names:
        start, end = found.get(name, (end, end))
        times.append(start)
    times.append(end if names[-1] in found else run.end)
    return list(itertools.accumulate(times, max))


def _record_runs(
    run: Callable[[], object], names: Sequence[str], count: int, *, allocations: bool
) -> tuple[recorder.Recording, list[list[int]]]:
    """Returns a recording of `count` runs, and each run's `_boundaries`.

    With `allocations` the host's spans are used, since allocations are timed on the host's clock.
    """
    with recorder.record(ops=True, allocations=allocations) as pieces:
        for _ in range(count):
            with recorder.span("run"):
                run()
    (recording,) = pieces
    on_gpu = devices.on_gpu() and not allocations
    spans = [span for span in recording.spans if span.on_gpu == on_gpu]
    return recording, [
        _boundaries(
            [each for each in spans if whole.start <= each.start <= whole.end], names, whole
        )
        for whole in recording.spans
        if whole.name == "remate_run"
    ]


def _seconds_by_op(
    run: Callable[[], object], names: Sequence[str], steps: int
) -> list[list[float]]:
    """Times each op in each run. The profiler is slow, so it only apportions unprofiled times."""
    totals = [timeit.timeit(run, number=1) for _ in range(steps)]
    recorded = _record_runs(run, names, steps, allocations=False)[1]
    return [
        [
            total * (end - start) / max(1, times[-1] - times[0])
            for start, end in itertools.pairwise(times)
        ]
        for total, times in zip(totals, recorded, strict=True)
    ]


def _bytes_by_op(run: Callable[[], object], names: Sequence[str]) -> list[int]:
    """Returns the allocator's peak during each op, relative to its level before the run."""
    recording, (times,) = _record_runs(run, names, 1, allocations=True)
    levels = [0, *_core.replay_allocations(recording.events).levels]
    cuts = [bisect.bisect_left(recording.times, time) for time in times]
    return [max(levels[first : last + 1]) for first, last in itertools.pairwise(cuts)]


def _inference(model: Any) -> Subject:
    if isinstance(model, keras.layers.Layer):
        refuse_strategy(private.strategy_of(model.variables), "profile")

        def infer(*args: Any, **kwargs: Any) -> Any:
            return model(*args, **{"training": False, **kwargs})

        names = functools.partial(private.layer_names, model)
        return Subject(infer, model.name, lambda: model.variables, layers=names)
    if not callable(model):
        raise TypeError(f"model must be a Keras layer or a function, not {type(model).__name__}")
    return Subject(model, getattr(model, "__name__", type(model).__name__))


@showing("profiling the step")
def profile(
    model: Any,
    loss: Any,
    *args: Any,
    optimizer: Any = None,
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
        optimizer: The object or its name. By default it is the model's own, or SGD.
        steps: How many are timed.
        warmup: How many run untimed after the first.

    Raises:
        BudgetError: If no plan fits.
        UnsupportedError: For what `compile_step` refuses, and under a `tf.distribute` strategy.

    Example:
        >>> found = remate.tensorflow.profile(model, loss, x, y, steps=2)
        >>> found.top(3, by="memory")
    """
    check_counts(steps, warmup)
    planner = make_planner(budget, 0, None, 0)
    if loss is None and optimizer is None:
        subject = _inference(model)
        args, kwargs = as_tensors((args, kwargs))
    else:
        optimizer = optimizer or getattr(model, "optimizer", None)
        # The default learning rate is tiny, so that the timed steps do not diverge.
        training = make_training(model, loss, optimizer or keras.optimizers.SGD(1e-6))
        refuse_strategy(training.strategy, "profile")
        training.build_optimizer()
        subject = Step(training, planner, predictions=False)._function._subject
        args, kwargs = (*as_tensors(_make_batch(training, args, kwargs)), False), {}

    function = PlannedFunction(dataclasses.replace(subject, is_serial=True), planner)
    call = PreparedCall(function, args, kwargs)
    names = call.variant.function.step_names
    if not names:
        raise ValueError("there is nothing to profile: no op ran")

    def run() -> None:
        function(*args, **kwargs)
        tf.test.experimental.sync_devices()

    with call.preserved():
        for _ in range(1 + warmup):
            run()
        runs = _seconds_by_op(run, names, steps)
        held = call.held_bytes()
        memory = [max(0, held + added) for added in _bytes_by_op(run, names)]
    batch_size = batch_size_of(tensor.shape for tensor in call.tensors)
    return _core.profile_plan(call.variant.plan, runs, memory, batch_size)
