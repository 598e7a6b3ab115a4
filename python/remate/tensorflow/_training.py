"""A Keras training step: forward, loss, regularisers, backward and update."""

import contextlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from remate._errors import UnsupportedError
from remate.tensorflow._compat import private


@dataclass(frozen=True)
class Training:
    model: Any
    loss: Any
    """A callable, a list or dict of them with one for each output, or None."""
    optimizer: Any
    """If None, the step returns the gradients instead of applying them."""
    strategy: Any
    """The `tf.distribute` strategy that the model was made under, or None."""

    def build_optimizer(self) -> None:
        """Builds the optimizer before tracing, or `tf.function` would trace the step twice."""
        if self.optimizer is not None and self.model.built and not self.optimizer.built:
            with tf.init_scope(), _scope(self.strategy):
                self.optimizer.build(self.model.trainable_variables)

    def layer_names(self) -> set[str]:
        return private.layer_names(self.model)

    def variables(self) -> list[Any]:
        optimizer_state = [] if self.optimizer is None else self.optimizer.variables
        return [*self.model.variables, *optimizer_state]


def _scope(strategy: Any) -> Any:
    is_needed = strategy is not None and not tf.distribute.has_strategy()
    return strategy.scope() if is_needed else contextlib.nullcontext()


def check_backend() -> None:
    if keras.backend.backend() != "tensorflow":
        raise UnsupportedError(
            f"Keras is running on {keras.backend.backend()}, and Remate plans Keras models on "
            "TensorFlow: set KERAS_BACKEND=tensorflow before Keras is imported"
        )


def _resolve_loss(given: Any) -> Any:
    """A name becomes a `Loss`, as in `compile`, so that it heeds masks and sample weights."""
    loss = None if given is None else keras.losses.get(given)
    is_named = isinstance(given, str) and inspect.isfunction(loss)
    return private.LossFunctionWrapper(loss) if is_named else loss


def make_training(model: Any, loss: Any, optimizer: Any) -> Training:
    check_backend()
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"model must be a Keras 3 model or layer, not {type(model).__name__}")
    if loss is not None:
        loss = tf.nest.map_structure(_resolve_loss, loss)
    strategy = private.strategy_of(model.variables)
    if optimizer is not None:
        with _scope(strategy):
            optimizer = keras.optimizers.get(optimizer)
    return Training(model, loss, optimizer, strategy)


def _one_loss(loss: Any, y: Any, prediction: Any, weight: Any) -> Any:
    if weight is None:
        value = loss(y, prediction)
    elif isinstance(loss, keras.losses.Loss):
        value = loss(y, prediction, sample_weight=weight)
    else:
        raise TypeError("sample_weight needs a keras.losses.Loss object, not a function")
    return value if value.shape.rank == 0 else tf.reduce_mean(value)


def _by_output(model: Any, structure: Any, predictions: Any, what: str) -> list[Any]:
    """One entry for each of the model's outputs, from a list or from a dict by output name."""
    count = len(tf.nest.flatten(predictions))
    if not tf.nest.is_nested(structure):
        return [structure] * count
    if isinstance(structure, Mapping) and not isinstance(predictions, Mapping):
        names = list(getattr(model, "output_names", None) or ())
        if sorted(names) != sorted(structure):
            raise ValueError(f"{what} has the keys {list(structure)}, but the outputs are {names}")
        return [structure[name] for name in names]
    if isinstance(structure, Mapping) and sorted(structure) != sorted(predictions):
        raise ValueError(
            f"{what} has the keys {list(structure)}, but the outputs are {list(predictions)}"
        )
    entries: list[Any] = tf.nest.flatten(structure)
    if len(entries) != count:
        raise ValueError(f"{what} has {len(entries)} entries, but the model has {count} outputs")
    return entries


def _supervised(training: Training, x: Any, y: Any, sample_weight: Any = None) -> tuple[Any, Any]:
    model, loss = training.model, training.loss
    predictions = model(x, training=True)
    # As in Keras's `compile`, Keras's own losses take one output each. Other callables get all.
    is_per_output = tf.nest.is_nested(loss) or (
        tf.nest.is_nested(predictions) and getattr(loss, "__module__", "").startswith("keras.")
    )
    if not is_per_output:
        return predictions, [_one_loss(loss, y, predictions, sample_weight)]
    parts = zip(
        _by_output(model, loss, predictions, "loss"),
        _by_output(model, y, predictions, "y"),
        tf.nest.flatten(predictions),
        _by_output(model, sample_weight, predictions, "sample_weight"),
        strict=True,
    )
    return predictions, [_one_loss(*part) for part in parts if part[0] is not None]


def _self_supervised(model: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    parameters = inspect.signature(model.call).parameters
    if not args and not set(kwargs) <= set(parameters):
        args, kwargs = (kwargs,), {}  # the names are those of the model's inputs
    outputs = model(*args, **kwargs, training=True)
    own = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    if own is not None:
        return outputs, [tf.reduce_mean(own)]
    if tf.is_tensor(outputs) and outputs.shape.rank == 0:
        return outputs, [outputs]
    if not model.losses:
        raise ValueError(
            "with loss=None the model must return a scalar or a 'loss' entry, or call add_loss"
        )
    return outputs, []


def run_step(training: Training, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Returns the predictions, the loss, and the gradients if there is no optimizer."""
    model, optimizer = training.model, training.optimizer
    with tf.GradientTape() as tape:
        if training.loss is None:
            predictions, terms = _self_supervised(model, args, kwargs)
        else:
            predictions, terms = _supervised(training, *args, **kwargs)
        penalties = model.losses
        if penalties:
            total = tf.add_n([tf.reduce_sum(penalty) for penalty in penalties])
            terms.append(tf.nn.scale_regularization_loss(total) if training.strategy else total)
        loss = sum((tf.cast(term, terms[0].dtype) for term in terms[1:]), terms[0])
        scaled = loss if optimizer is None else optimizer.scale_loss(loss)
    variables = model.trainable_variables
    if not variables:
        raise ValueError(f"model '{model.name}' has no trainable weights")
    gradients = tape.gradient(scaled, variables)
    if optimizer is None:
        return predictions, loss, [gradient for gradient in gradients if gradient is not None]
    optimizer.apply(gradients, variables)
    return predictions, loss, []
