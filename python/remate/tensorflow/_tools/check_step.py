"""Checks a step against the allocator and against a plain `tf.function`."""

import dataclasses
import functools
import gc
import hashlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from remate import _core
from remate._checking import StepCheck, Train, check
from remate._measurement import Measurement
from remate.tensorflow._compat import private
from remate.tensorflow._measure import recorder
from remate.tensorflow._memory import devices
from remate.tensorflow._memory.snapshot import PreparedCall, as_tensors, bytes_of, refuse_strategy
from remate.tensorflow._planned import PlannedFunction
from remate.tensorflow._step import Step, _make_batch
from remate.tensorflow._subject import make_planner
from remate.tensorflow._trace.arguments import flatten_call
from remate.tensorflow._trace.tracing import mark_trace


class _Trial:
    def __init__(
        self, function: PlannedFunction, args: Any, call: PreparedCall, restore: Callable[[], None]
    ) -> None:
        self._function, self._args, self._call, self._restore = function, args, call, restore
        body = function._subject.body

        def plain(*args: Any) -> Any:
            mark_trace()  # or a limit on the model would refuse the tape
            return body(*args)

        self._plain = tf.function(plain)

    def planned(self) -> Train:
        return functools.partial(self._function, *self._args)

    def plain(self) -> Train:
        def train() -> Any:
            with private.without_grappler():
                return self._plain(*self._args)

        return train

    def with_budget(self, budget: str) -> Train:
        planner = make_planner(budget, 0, None, 0)
        twin = PlannedFunction(self._function._subject, planner, self._function._capturer)
        return functools.partial(twin, *self._args)

    def plan(self) -> _core.Plan:
        return self._call.variant.plan

    def measure(self, function: Callable[[], object]) -> Measurement:
        gc.collect()  # or garbage freed during the step would hide part of its peak
        return recorder.measure(function)

    def held_bytes(self) -> int:
        return self._call.held_bytes()

    def free_bytes(self) -> int:
        return devices.free_bytes()

    def digest(self, tensor: Any) -> bytes:
        return hashlib.sha256(tf.io.serialize_tensor(tensor).numpy()).digest()

    def tensors(self) -> dict[str, Any]:
        return self._call.variables

    def restore(self) -> None:
        self._restore()


def check_step(step: Step, *args: Any, **kwargs: Any) -> StepCheck:
    """Check the three promises for a step from `compile_step`.

    It trains two steps as planned and two plainly, and then puts every variable back as it was.

    Args:
        step: The step to check.
        *args, **kwargs: A batch that it takes.

    Returns:
        The findings, which are true only if all three promises were seen to hold.

    Raises:
        BudgetError: If the step does not fit its own budget.
        UnsupportedError: For what `compile_step` refuses, and under a `tf.distribute` strategy.

    Example:
        >>> step = remate.tensorflow.compile_step(model, loss, optimizer, "8GiB")
        >>> assert remate.tensorflow.check_step(step, x, y)
    """
    if not isinstance(step, Step):
        raise TypeError(f"check_step takes a step from compile_step, not {type(step).__name__}")
    refuse_strategy(step._training.strategy, "check_step")
    arguments = (*as_tensors(_make_batch(step._training, args, kwargs)), False)
    step._training.build_optimizer()
    held = bytes_of([*step._training.variables(), *flatten_call(arguments, {}, None).tensors])
    planning = recorder.measure(lambda: PreparedCall(step._function, arguments, {}))
    call = PreparedCall(step._function, arguments, {})
    with call.preserved() as restore:
        result = check(_Trial(step._function, arguments, call, restore))
    peak_bytes = max(result.peak_bytes, held + planning.added_bytes)
    return dataclasses.replace(result, peak_bytes=peak_bytes)
