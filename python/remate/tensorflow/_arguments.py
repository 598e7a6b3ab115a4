"""Separates a call's tensors from the rest of its arguments, as `tf.function` does."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from remate.tensorflow import _private


def _is_array(leaf: Any) -> bool:
    is_variable = isinstance(leaf, tf.Variable) or hasattr(leaf, "assign")
    return hasattr(leaf, "__array__") and not is_variable


def _is_composite(leaf: Any) -> bool:
    return isinstance(leaf, _private.CompositeTensor) and not isinstance(leaf, tf.Variable)


def _spec(leaf: Any) -> Any:
    """The stand-in for anything that is made of tensors, and None for other objects."""
    if isinstance(leaf, tf.TensorSpec):
        return leaf
    if _is_composite(leaf):
        return tf.type_spec_from_value(leaf)
    if not _is_array(leaf):
        return None
    leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
    return tf.TensorSpec(leaf.shape, leaf.dtype)


def _identity(leaf: Any) -> Hashable:
    is_plain = leaf is None or isinstance(leaf, int | float | str | bytes | tf.DType)
    return (leaf.__class__.__name__, leaf) if is_plain else id(leaf)


def _nesting(item: Any) -> Hashable:
    """Python's own containers are walked here, because `tf.nest` is slow to rebuild them."""
    if type(item) in (tuple, list):
        return (type(item) is list, *map(_nesting, item))
    if type(item) is dict:
        return frozenset((key, _nesting(value)) for key, value in item.items())
    return repr(tf.nest.map_structure(lambda _: 0, item)) if tf.nest.is_nested(item) else None


def flatten_call(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Hashable, list[Any]]:
    """A key that is equal for calls that share a trace, and the call's tensors."""
    key = [_nesting((args, kwargs))]
    tensors = []
    for leaf in tf.nest.flatten((args, kwargs)):
        if type(leaf) is _private.EagerTensor:  # the usual case, in a tenth of the time
            tensors.append(leaf)
            key.append((leaf.dtype, _private.shape_of(leaf)))
            continue
        if _is_composite(leaf):
            key.append(leaf.__class__)
            parts = tf.nest.flatten(leaf, expand_composites=True)
        elif _is_array(leaf):
            parts = [tf.convert_to_tensor(leaf)]
        elif isinstance(leaf, tf.TensorSpec):
            parts = [leaf]
        else:
            key.append(_identity(leaf))
            continue
        tensors += parts
        key += [(part.dtype, part.shape) for part in parts]
    return tuple(key), tensors


class Template:
    """A call without its tensors. It holds the other objects, whose ids are in the call's key."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        leaves = tf.nest.flatten((args, kwargs))
        self._structure = tf.nest.map_structure(lambda _: 0, (args, kwargs))
        self._specs = list(map(_spec, leaves))
        self._objects = [
            leaf if spec is None else None for leaf, spec in zip(leaves, self._specs, strict=True)
        ]
        self.tensor_specs = [
            _spec(part)
            for leaf, spec in zip(leaves, self._specs, strict=True)
            if spec is not None
            for part in (tf.nest.flatten(leaf, True) if _is_composite(leaf) else [spec])
        ]
        for spec in self.tensor_specs:
            if not spec.shape.is_fully_defined():
                raise ValueError(f"the batch needs a full shape to be sized, not {spec.shape}")

    def fill(self, tensors: Sequence[Any]) -> Any:
        """The positional and the keyword arguments, around these tensors."""
        remaining = iter(tensors)
        leaves = list(self._objects)
        for position, spec in enumerate(self._specs):
            if spec is not None:
                parts = [next(remaining) for _ in tf.nest.flatten(spec, expand_composites=True)]
                leaves[position] = tf.nest.pack_sequence_as(spec, parts, expand_composites=True)
        return tf.nest.pack_sequence_as(self._structure, leaves)
