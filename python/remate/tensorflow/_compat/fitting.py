"""Finds where a thread is in Keras's `fit`, by inspecting the frames of Keras's methods."""

import functools
import inspect
import traceback
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from remate.tensorflow._compat import private

_METHODS = ("fit", "evaluate", "test_on_batch")


class KerasCall(NamedTuple):
    method: str
    variables: dict[str, Any]

    @property
    def is_validation(self) -> bool:
        """Whether this call is `fit`'s own validation, rather than an `evaluate` in a callback."""
        return self.method == "evaluate" and bool(self.variables.get("use_cached_eval_dataset"))


def keras_calls(model: Any) -> list[KerasCall]:
    """The calls of the model's methods that this thread is in, the innermost first."""
    names = {inspect.unwrap(getattr(keras.Model, name)).__code__: name for name in _METHODS}
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code in names]
    calls = [KerasCall(names[frame.f_code], frame.f_locals) for frame in frames]
    return [call for call in calls if call.variables["self"] is model]


def is_validating(model: Any) -> bool:
    return any(call.is_validation for call in keras_calls(model)[:1])


@functools.cache
def draws_lone_batches_eagerly() -> bool:
    """Whether Keras draws a batch outside its trace at `steps_per_execution=1`, as 3.16 does."""
    inner = filter(inspect.iscode, keras.Model._make_function.__code__.co_consts)
    return not any(
        code.co_name == "function" and "get_next_as_optional" not in code.co_names for code in inner
    )


def with_nones(batch: Any) -> Any:
    """Restores each input that is None, which Keras passes through `tf.data` as an Optional."""
    return keras.tree.map_structure(
        lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, batch
    )


def _can_be_read_early(x: Any) -> bool:
    """False for a generator: Keras draws from it to learn its shapes, which advances its state."""
    leaves = keras.tree.flatten(x)
    return isinstance(x, tf.data.Dataset) or all(
        each is None or hasattr(each, "shape") for each in leaves
    )


def early_validation(model: Any, fit: KerasCall) -> Any:
    """Makes `fit`'s validation iterator early, for `fit` to reuse. Returns None if it cannot."""
    given = fit.variables
    if given["validation_data"] is None or not _can_be_read_early(given["val_x"]):
        return None
    epochs = range(given["initial_epoch"], given["epochs"])
    if not any(model._should_eval(epoch, given["validation_freq"]) for epoch in epochs):
        return None
    if model._eval_epoch_iterator is None:
        model._eval_epoch_iterator = private.EpochIterator(
            x=given["val_x"],
            y=given["val_y"],
            sample_weight=given["val_sample_weight"],
            batch_size=given["validation_batch_size"] or given["batch_size"],
            distribute_strategy=model.distribute_strategy,
            steps_per_execution=model.steps_per_execution,
            steps_per_epoch=given["validation_steps"],
            shuffle=False,
        )
    return model._eval_epoch_iterator
