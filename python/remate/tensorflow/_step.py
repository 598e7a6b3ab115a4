"""The budgeted training step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from remate import _core
from remate._errors import UnsupportedError
from remate._planner import Planner
from remate.tensorflow import _device
from remate.tensorflow._flatten import flatten
from remate.tensorflow._function import Function, LoneOps
from remate.tensorflow._nodes import Constants
from remate.tensorflow._onednn import fuse_biases
from remate.tensorflow._probe import Prober
from remate.tensorflow._program import CapturedStep
from remate.tensorflow._sizes import Sizer
from remate.tensorflow._trace import Training, make_training, trace

_BASELINE = "the same ops run once each, with Grappler off"


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, tf.SparseTensor | tf.RaggedTensor):
        raise UnsupportedError(f"a {type(leaf).__name__} has no fixed size: make the batch dense")
    return isinstance(leaf, tf.TensorSpec) or hasattr(leaf, "__array__")


def _spec(leaf: Any) -> Any:
    if not _is_array(leaf):
        return leaf
    if not hasattr(leaf, "dtype"):
        leaf = np.asarray(leaf)
    if not tf.TensorShape(leaf.shape).is_fully_defined():
        raise ValueError(f"the batch needs a full shape to be sized, not {leaf.shape}")
    return tf.TensorSpec(leaf.shape, leaf.dtype)


def _with_arrays(item: Any) -> Any:
    """Lists of numbers are data, where lists of arrays are several inputs."""
    if isinstance(item, Mapping):
        return {key: _with_arrays(value) for key, value in item.items()}
    if type(item) not in (list, tuple):
        return item
    leaves = tf.nest.flatten(item)
    if leaves and all(isinstance(leaf, int | float) for leaf in leaves):
        return tf.convert_to_tensor(item)
    return type(item)(_with_arrays(entry) for entry in item)


def _make_batch(training: Training, args: Any, kwargs: Any) -> Any:
    if not tf.executing_eagerly():
        raise UnsupportedError("call Remate outside tf.function: it builds its own graph")
    if training.loss is not None and len(args) + len({"x", "y"} & set(kwargs)) < 2:
        raise TypeError("this step has a loss, so call it with both x and y")
    return tuple(_with_arrays(argument) for argument in args), _with_arrays(kwargs)


class _Capturer:
    """Holds what the captures of one step share."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._constants = Constants()
        lone_ops = LoneOps()
        self._sizer = Sizer(self._constants, lone_ops)
        self._prober = Prober(lone_ops)

    def capture(
        self, batch: Any, *, predictions: bool, probe: bool, tensors: list[Any]
    ) -> tuple[Any, CapturedStep]:
        specs = tf.nest.map_structure(_spec, batch)
        traced, phase_starts = trace(self._training, specs, predictions)
        flat = flatten(traced, phase_starts, self._constants, self._sizer)
        fuse_biases(flat)
        if probe:
            self._prober.measure(flat.nodes, dict(zip(flat.batch, tensors, strict=False)))
        variables = self._training.variables()
        return traced, CapturedStep(flat, self._constants, variables, self._training.model.name)


@dataclass(frozen=True)
class _Variant:
    """The step for one shape of batch."""

    traced: Any  # owns the functions that conditionals call
    graph: _core.Graph
    plan: _core.Plan
    function: Function
    fixed_arguments: list[Any]


class Step:
    """A training step that stays within a budget. Make one with `compile_step`."""

    def __init__(self, training: Training, planner: Planner, predictions: bool) -> None:
        self._training = training
        self._planner = planner
        self._predictions = predictions
        self._capturer = _Capturer(training)
        self._variants: dict[tuple[Any, ...], _Variant] = {}
        self._latest: _Variant | None = None

    @property
    def plan(self) -> _core.Plan | None:
        """The plan that the latest call followed; None before the first."""
        return self._latest.plan if self._latest else None

    @property
    def graph(self) -> _core.Graph | None:
        """The graph of that plan, with the update and the measured costs."""
        return self._latest.graph if self._latest else None

    def __call__(self, *args: Any, predictions: bool | None = None, **kwargs: Any) -> Any:
        """Train on `x, y[, sample_weight]`, or on the model's own arguments if there is no loss.

        Returns the loss, or `(predictions, loss)`.
        """
        predictions = self._predictions if predictions is None else predictions
        batch = _make_batch(self._training, args, kwargs)
        tensors = [tf.convert_to_tensor(leaf) for leaf in tf.nest.flatten(batch) if _is_array(leaf)]
        variant = self._variants.get(self._key(batch, predictions))
        if variant is None:
            variant = self._plan(batch, predictions, tensors)
            self._variants[self._key(batch, predictions)] = variant  # the model is built by now
        self._latest = variant
        results = iter(variant.function(tensors + variant.fixed_arguments))
        return tf.nest.map_structure(
            lambda leaf: None if leaf is None else next(results), variant.traced.structured_outputs
        )

    def _key(self, batch: Any, predictions: bool) -> tuple[Any, ...]:
        trainable = tuple(map(id, self._training.model.trainable_variables))
        return repr(tf.nest.map_structure(_spec, batch)), predictions, trainable

    def _plan(self, batch: Any, predictions: bool, tensors: list[Any]) -> _Variant:
        traced, captured = self._capturer.capture(
            batch, predictions=predictions, probe=True, tensors=tensors
        )
        graph = captured.graph
        plan = self._planner.plan(graph, lambda: _device.free_bytes() + graph.resident_bytes)
        return _Variant(traced, graph, plan, *captured.write(plan))


def compile_step(
    model: Any,
    loss: Any,
    optimizer: Any,
    budget: int | float | str = "auto",
    *,
    predictions: bool = False,
    verbose: int = 1,
    time_limit: float | None = None,
    seed: int = 0,
) -> Step:
    """Make a training step whose tensors, weights and optimizer state included, fit in `budget`.

    `loss` is called as `loss(y, predictions)`. It may be a list or dict with a loss for each
    output, or None if the model computes its own. `budget` is bytes, "8GiB", "50%", "min" or
    "auto". The step plans on its first call, and again for each new shape of batch; `time_limit`
    and `seed` go to the planner. `verbose=0` prints nothing.
    """
    if optimizer is None:
        raise TypeError("compile_step needs a Keras optimizer, not None")
    planner = Planner(budget, _BASELINE, verbose=verbose, time_limit=time_limit, seed=seed)
    return Step(make_training(model, loss, optimizer), planner, predictions)


def capture(
    model: Any, loss: Any, *args: Any, optimizer: Any = None, probe: bool = False, **kwargs: Any
) -> _core.Graph:
    """The graph of forward, loss and backward on a batch of arrays or `tf.TensorSpec`s.

    With `optimizer` it includes the state and the update. Costs are estimated from shapes and
    no op runs, unless `probe` asks to measure each distinct one.
    """
    training = make_training(model, loss, optimizer)
    batch = _make_batch(training, args, kwargs)
    return _Capturer(training).capture(batch, predictions=False, probe=probe, tensors=[])[1].graph
