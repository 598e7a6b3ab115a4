"""Estimates whether a step will fit, without allocating its memory."""

from typing import Any

import keras
import tensorflow as tf

from remate import _core
from remate._progress import Progress
from remate.tensorflow._compat import private
from remate.tensorflow._memory import devices
from remate.tensorflow._memory.snapshot import refuse_strategy
from remate.tensorflow._step import _make_batch
from remate.tensorflow._subject import Subject, capture_call
from remate.tensorflow._trace.capture import Capturer
from remate.tensorflow._training import Training, make_training, run_step

_MOST_PROBED_BYTES = 2**29


def _without_value(make: Any, *, initial_value: Any, **options: Any) -> Any:
    """Creates a variable without memory, unless it is a scalar or its value already exists."""
    if not callable(initial_value):
        return make(initial_value=initial_value, **options)
    spec = tf.function(initial_value, autograph=False).get_concrete_function().structured_outputs
    if spec.shape.rank == 0:
        return make(initial_value=initial_value, **options)
    return private.uninitialised_variable(
        spec.shape, options["dtype"] or spec.dtype, options["name"], options["trainable"]
    )


def _hollow_training(model: Any, loss: Any, optimizer: Any) -> Training:
    """Sets up training with no memory for new variables. The user's optimizer is only copied."""
    if callable(model) and not isinstance(model, keras.layers.Layer):
        with tf.variable_creator_scope(_without_value):
            model = model()
    given = keras.optimizers.get(optimizer or getattr(model, "optimizer", None) or "adam")
    training = make_training(model, loss, type(given).from_config(given.get_config()))
    refuse_strategy(training.strategy, "estimate")
    if not model.built:
        raise ValueError(f"model '{model.name}' has no weights yet: give it an Input, or build it")
    with tf.variable_creator_scope(_without_value):
        training.build_optimizer()
    return training


def _is_here(device: str | None) -> bool:
    kind = (device or devices.training_type()).lower().lstrip("/").partition(":")[0]
    if kind not in ("cpu", "gpu", "cuda"):
        raise ValueError(f'device must be "cpu" or "gpu", not {device!r}')
    return (kind != "cpu") == devices.on_gpu()


def estimate(
    model: Any,
    loss: Any,
    *args: Any,
    budget: int | float | str = "auto",
    optimizer: Any = None,
    device: str | None = None,
    **batch: Any,
) -> _core.Estimate:
    """Say whether a planned training step would fit in `budget`, without taking the memory.

    Args:
        model: A Keras model, or a function that makes one. Its weights then get no memory.
        loss, *args, **batch: As for `capture`, so the batch may be `tf.TensorSpec`s.
        budget: As for `limit_memory`.
        optimizer: The object or its name. By default it is the model's own, or Adam.
        device: "cpu" or "gpu". If that is not what trains here, no op runs and none has workspace.

    Raises:
        UnsupportedError: For what `compile_step` refuses, and under a `tf.distribute` strategy.

    Example:
        >>> remate.tensorflow.estimate(model, loss, x, y, budget="24GiB").fits
    """
    is_here = _is_here(device)
    if str(budget).strip().lower() == "auto":
        if not is_here:
            raise ValueError(f"the free memory of {device} cannot be read here: give a budget")
        budget = _core.automatic_budget(devices.free_bytes())
    _core.StepPlanner(budget)  # rejects an invalid budget before the slow work
    with Progress("tracing the step") as progress:
        training = _hollow_training(model, loss, optimizer)

        def train(args: Any, kwargs: Any) -> Any:
            return run_step(training, args, kwargs)[1]

        subject = Subject(
            train, training.model.name, training.variables, layers=training.layer_names
        )
        given = _make_batch(training, args, batch)
        graph = capture_call(subject, Capturer(_MOST_PROBED_BYTES), given, {}, probe=is_here)
        progress.stage = "planning"
        smallest, plain = _core.plan(graph, "min"), _core.plan(graph, "100%")
        size = _core.budget_bytes(budget, plain.peak_bytes, smallest.budget_bytes)
        within = None if size < smallest.budget_bytes else _core.plan(graph, size)
    return _core.Estimate(
        (device or devices.training_type()).lower(), size, plain, smallest, within
    )
