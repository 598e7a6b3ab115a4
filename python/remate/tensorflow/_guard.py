"""Refuses a `GradientTape` that would train a limited model outside any plan.

A tape starts in the user's code, so Remate first sees it when it reaches the model. A layer's call
is checked before it changes a seed or a statistic. A weight's read is checked too, since that is
all that happens when the weight is used directly, or through a function that was traced earlier.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from remate._errors import UnsupportedError
from remate.tensorflow._compat import private
from remate.tensorflow._trace.tracing import is_inside_a_plan

# These attributes are set on layers and variables. `_GUARDS` is a set, since models can share them,
# and a weak one, so that a layer that outlives its model is no longer guarded.
_GUARDS = "_remate_guards"
_WEIGHT = "_remate_weight"


def _is_taping_unplanned() -> bool:
    return private.is_taping() and not is_inside_a_plan()


def _refuse_if_watched(variable: Any) -> None:
    guard = next(iter(vars(variable).get(_GUARDS, ())), None)
    weight = vars(variable)[_WEIGHT]() if guard else None
    # Freezing a Keras weight does not reach its TensorFlow variable.
    if guard and weight is not None and weight.trainable and private.would_record(variable):
        raise private.past_autograph(UnsupportedError(guard.advice))


@functools.cache
def _guarded_type(plain: Any) -> Any:
    def trainable(variable: Any) -> Any:
        """TensorFlow reads this property whenever it reports a variable's read to the tapes."""
        if _is_taping_unplanned():
            _refuse_if_watched(variable)
        return plain.trainable.fget(variable)

    return type(plain)(plain.__name__, (plain,), {"trainable": property(trainable)})


def _after_build(layer: Any) -> None:
    """Guards the weights that a layer has gained, in its first call or later, as with LoRA."""
    guards = list(vars(layer).get(_GUARDS, ()))
    for guard in guards:
        guard.cover(layer)
    if guards and _is_taping_unplanned():
        for weight in layer.trainable_variables:
            for variable in private.variables_of(weight):
                _refuse_if_watched(variable)


class TapeGuard:
    """Guards one model's layers and weights, from `cover(model)` until `remove()`."""

    def __init__(self, name: str, budget: int | float | str) -> None:
        self.advice = (
            f"a GradientTape of your own would train model '{name}' outside its memory limit, "
            "which plans only fit and train_on_batch. Put the whole step, with the tape and the "
            "update, in a function, and write this above it in place of any @tf.function:\n"
            f"    @remate.tensorflow.function(budget={budget!r})\n"
            "For a gradient of the inputs alone, use "
            "tf.GradientTape(watch_accessed_variables=False). If the tape is in the fit of a "
            "larger model, limit that one. To train without a limit, call limit.remove()."
        )
        self._covered: dict[int, Any] = {}

    def _add(self, items: Iterable[Any]) -> list[Any]:
        """Guards the items, and returns those that had no guard before."""
        items = [item for item in items if id(item) not in self._covered]
        fresh = [item for item in items if _GUARDS not in vars(item)]
        for item in items:
            self._covered[id(item)] = item
            vars(item).setdefault(_GUARDS, weakref.WeakSet()).add(self)
        return fresh

    def cover(self, root: Any) -> None:
        """Guards the layers and weights under `root` that this guard does not cover yet."""
        layers = private.layers_in(root)
        for layer in self._add(layers):
            private.add_build_hook(layer, _after_build)
        for weight in (weight for layer in layers for weight in private.own_weights(layer)):
            for variable in self._add(private.variables_of(weight)):
                vars(variable)[_WEIGHT] = weakref.ref(weight)
                variable.__class__ = _guarded_type(variable.__class__)

    def remove(self) -> None:
        while self._covered:
            item = self._covered.popitem()[1]
            vars(item)[_GUARDS].discard(self)
            if vars(item)[_GUARDS]:
                continue
            if isinstance(item, tf.Variable):
                item.__class__ = type(item).__base__
                del vars(item)[_WEIGHT]
            else:
                private.remove_build_hook(item)
            del vars(item)[_GUARDS]
