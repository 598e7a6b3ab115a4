"""The budgeted training step."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from remate import _core
from remate._progress import showing
from remate.tensorflow._planned import PlannedFunction, is_in_replica
from remate.tensorflow._subject import ChoosePlan, Subject, capture_call, make_planner
from remate.tensorflow._trace.capture import Capturer
from remate.tensorflow._training import Training, make_training, run_step


def _with_arrays(item: Any) -> Any:
    """Converts lists of numbers to tensors. A list of arrays stays a list of several inputs."""
    if isinstance(item, Mapping):
        return {key: _with_arrays(value) for key, value in item.items()}
    if type(item) not in (list, tuple):
        return item
    leaves = tf.nest.flatten(item)
    if leaves and all(isinstance(leaf, int | float) for leaf in leaves):
        return tf.convert_to_tensor(item)
    return type(item)(_with_arrays(entry) for entry in item)


def _make_batch(training: Training, args: Any, kwargs: Any) -> Any:
    if training.loss is not None and len(args) + len({"x", "y"} & set(kwargs)) < 2:
        raise TypeError("this step has a loss, so call it with both x and y")
    return tuple(_with_arrays(argument) for argument in args), _with_arrays(kwargs)


def _check_distributed(strategy: Any, batch: Any) -> None:
    is_split = any(
        isinstance(leaf, tf.distribute.DistributedValues) for leaf in tf.nest.flatten(batch)
    )
    if len(strategy.extended.worker_devices) > 1 and not is_split:
        raise ValueError(
            "every replica would train on this whole batch: take batches from "
            "strategy.experimental_distribute_dataset(dataset)"
        )


def _trainable_state(model: Any) -> tuple[int, ...]:
    return tuple(map(id, model.trainable_variables))


class Step:
    """A training step that stays within a budget. Make one with `compile_step`."""

    autograph_info__ = None  # as in PlannedFunction

    def __init__(self, training: Training, choose_plan: ChoosePlan, predictions: bool) -> None:
        def train(args: Any, kwargs: Any, with_predictions: bool) -> Any:
            strategy = training.strategy
            if strategy is None or is_in_replica():
                outputs, loss, _ = run_step(training, args, kwargs)
                return (outputs, loss) if with_predictions else loss
            _check_distributed(strategy, (args, kwargs))
            outputs, loss, _ = strategy.run(
                lambda *batch: run_step(training, *batch), (args, kwargs)
            )
            loss = strategy.reduce("SUM", loss, axis=None)
            return (outputs, loss) if with_predictions else loss

        model = training.model
        subject = Subject(
            train,
            model.name,
            training.variables,
            lambda: _trainable_state(model),
            layers=training.layer_names,
        )
        self._function = PlannedFunction(subject, choose_plan)
        self._training = training
        self._predictions = predictions

    @property
    def plan(self) -> _core.Plan | None:
        """The plan that the latest call followed; None before the first."""
        return self._function.plan

    @property
    def graph(self) -> _core.Graph | None:
        """The graph of that plan, with the update and the measured costs."""
        return self._function.graph

    def __call__(self, *args: Any, predictions: bool | None = None, **kwargs: Any) -> Any:
        """Train on `x, y[, sample_weight]`, or on the model's own arguments if there is no loss.

        Returns the loss, or `(predictions, loss)`.
        """
        batch = _make_batch(self._training, args, kwargs)
        self._training.build_optimizer()
        return self._function(*batch, self._predictions if predictions is None else predictions)

    def _prepare(self, *args: Any) -> None:
        batch = _make_batch(self._training, args, {})
        self._training.build_optimizer()
        self._function._prepare(None, (*batch, self._predictions), {})


def compile_step(
    model: Any,
    loss: Any,
    optimizer: Any,
    budget: int | float | str = "auto",
    *,
    predictions: bool = False,
    costs: _core.Profile | None = None,
    verbose: int = 1,
    time_limit: float | None = None,
    seed: int = 0,
) -> Step:
    """Make a training step whose tensors, weights and optimizer state included, fit in `budget`.

    The step plans on its first call, and again for each new shape of batch.

    Args:
        model: The Keras model to train.
        loss: A Keras loss, its name or a `loss(y, predictions)`. A list or dict has one for each
            output. With None the model computes its own.
        optimizer: A Keras optimizer or its name.
        budget, verbose, time_limit, seed: As for `limit_memory`.
        predictions: True makes the step return `(predictions, loss)`.
        costs: A `profile` of this step, whose times the planner then uses.

    Returns:
        The step. Call it with `x`, `y` and any sample weights.

    Raises:
        BudgetError: From the step, if no plan fits. No weight has changed.
        UnsupportedError: For an op or a loop whose memory cannot be sized, which it names.

    Example:
        >>> step = remate.tensorflow.compile_step(model, loss, optimizer, "8GiB")
        >>> value = step(x, y)
    """
    if optimizer is None:
        raise TypeError("compile_step needs a Keras optimizer, not None")
    planner = make_planner(budget, verbose, time_limit, seed, costs)
    return Step(make_training(model, loss, optimizer), planner, predictions)


@showing("capturing the step")
def capture(
    model: Any, loss: Any, *args: Any, optimizer: Any = None, probe: bool = False, **kwargs: Any
) -> _core.Graph:
    """The graph of forward, loss and backward, for `remate.plan` or the command line.

    Args:
        model, loss: As for `compile_step`.
        *args, **kwargs: A batch of arrays or `tf.TensorSpec`s.
        optimizer: The object or its name. The graph then has its state and its update.
        probe: True measures each distinct op. Otherwise no op runs, costs are estimated from
            shapes, and there is no workspace.

    Raises:
        UnsupportedError: For an op or a loop whose memory cannot be sized, which it names.

    Example:
        >>> graph = remate.tensorflow.capture(model, loss, x, y)
        >>> graph.save("graph.json")
    """
    training = make_training(model, loss, optimizer)
    batch = _make_batch(training, args, kwargs)
    training.build_optimizer()

    def differentiate(args: Any, kwargs: Any) -> Any:
        return run_step(training, args, kwargs)[1:]

    subject = Subject(differentiate, model.name, training.variables, layers=training.layer_names)
    return capture_call(subject, Capturer(), batch, {}, probe=probe)
