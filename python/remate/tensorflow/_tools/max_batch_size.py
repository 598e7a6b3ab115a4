"""The largest batch within a budget."""

from typing import Any

import tensorflow as tf

from remate import _core
from remate._batches import LargestBatch, find_largest
from remate._errors import UnsupportedError
from remate.tensorflow._memory import devices
from remate.tensorflow._memory.snapshot import bytes_of, refuse_strategy
from remate.tensorflow._step import _make_batch, capture
from remate.tensorflow._trace.arguments import _spec
from remate.tensorflow._trace.tracing import NeedsDataError
from remate.tensorflow._training import make_training


def _unscalable(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"max_batch_size cannot scale {what}, whose size is in its data: give a dense batch of "
        "numbers, or try sizes with compile_step"
    )


def _resized(leaf: Any, size: int) -> Any:
    spec = _spec(leaf)
    if spec is not None and not isinstance(spec, tf.TensorSpec):
        raise _unscalable(f"a {type(leaf).__name__}")
    if spec is None or spec.shape.rank == 0:
        return leaf
    return tf.TensorSpec((size, *spec.shape[1:]), spec.dtype)


def max_batch_size(
    model: Any,
    loss: Any,
    *args: Any,
    budget: int | float | str = "auto",
    max_overhead: float | None = 0.33,
    optimizer: Any = None,
    probe: bool = True,
    time_limit: float | None = 20,
    seed: int = 0,
    **kwargs: Any,
) -> LargestBatch:
    """The largest batch that `compile_step` trains within `budget`.

    Single ops run at batches of up to 8, and the rest is extrapolated.

    Args:
        model, loss: As for `compile_step`.
        *args, **kwargs: An example batch of any size. Each tensor's first dimension is the batch.
        budget: A size, or "auto".
        max_overhead: The expected slowdown to allow, or None for any.
        optimizer: The object or its name. By default it is the model's own, or Adam.
        probe: With False no op runs, so costs are estimated and workspace is left out.
        time_limit, seed: For the search. The limit is in seconds.

    Returns:
        An `int` that also has `.plain`, the largest batch without a plan, and `.overhead`.

    Raises:
        BudgetError: If not even one sample fits.
        UnsupportedError: For what `compile_step` refuses, and under a `tf.distribute` strategy.

    Example:
        >>> size = remate.tensorflow.max_batch_size(model, loss, x, y, budget="16MB")
    """
    training = make_training(model, loss, optimizer or getattr(model, "optimizer", None) or "adam")
    refuse_strategy(training.strategy, "max_batch_size")
    batch = _make_batch(training, args, kwargs)

    def capture_at(size: int, probe: bool) -> _core.Graph:
        listed, named = tf.nest.map_structure(lambda leaf: _resized(leaf, size), batch)
        try:
            return capture(model, loss, *listed, optimizer=training.optimizer, probe=probe, **named)
        except NeedsDataError as error:
            raise _unscalable("text") from error

    def usable_bytes() -> int:
        return devices.free_bytes() + bytes_of(training.variables())

    specs = [spec for spec in map(_spec, tf.nest.flatten(batch)) if spec is not None]
    shapes = [spec.shape.as_list() for spec in specs]
    return find_largest(
        capture_at, shapes, budget, usable_bytes, max_overhead, probe, time_limit, seed
    )
