"""Separates a call's tensors from the rest of its arguments, as `tf.function` does."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from remate.tensorflow._compat import private


def _is_array(leaf: Any) -> bool:
    is_variable = isinstance(leaf, tf.Variable) or hasattr(leaf, "assign")
    return hasattr(leaf, "__array__") and not is_variable


def _is_composite(leaf: Any) -> bool:
    return isinstance(leaf, private.CompositeTensor) and not isinstance(leaf, tf.Variable)


def _spec(leaf: Any) -> Any:
    """Returns the type spec of a tensor, array or composite tensor, and None for other objects."""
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
    """Returns a key for the item's nesting. Builtin containers bypass `tf.nest`, which is slow."""
    if type(item) in (tuple, list):
        return (type(item) is list, *map(_nesting, item))
    if type(item) is dict:
        return frozenset((key, _nesting(value)) for key, value in item.items())
    return repr(tf.nest.map_structure(lambda _: 0, item)) if tf.nest.is_nested(item) else None


def _full_shape(tensor: Any, batch_size: int | None) -> tuple[int, ...]:
    shape = tensor.shape
    if shape.rank and shape[0] is None:
        shape = [batch_size] + shape[1:]  # noqa: RUF005 (a TensorShape is no list)
    if not shape.is_fully_defined():
        raise ValueError(f"the batch needs a full shape to be sized, not {tensor.shape}")
    return tuple(shape)


class Call(NamedTuple):
    structure: Hashable
    """A key that is equal for calls that differ only in their tensors' shapes and elements."""
    shapes: tuple[tuple[int, ...], ...]
    composites: tuple[Any, ...]
    """The specs of sparse and ragged tensors, whose shapes are not those of their parts."""
    tensors: list[Any]

    @property
    def is_eager(self) -> bool:
        return all(type(each) is private.EagerTensor for each in self.tensors)


def flatten_call(args: Sequence[Any], kwargs: dict[str, Any], batch_size: int | None) -> Call:
    """Splits a call into its tensors and keys. `batch_size` fills in an unknown first dimension."""
    structure = [_nesting((args, kwargs))]
    tensors, shapes, composites = [], [], []
    for leaf in tf.nest.flatten((args, kwargs)):
        if type(leaf) is private.EagerTensor:  # the usual case, in a tenth of the time
            tensors.append(leaf)
            structure.append(leaf.dtype)
            shapes.append(private.shape_of(leaf))
            continue
        if _is_composite(leaf):
            structure.append(leaf.__class__)
            composites.append(_spec(leaf))
            parts = tf.nest.flatten(leaf, expand_composites=True)
        elif _is_array(leaf):
            parts = [tf.convert_to_tensor(leaf)]
        elif isinstance(leaf, tf.TensorSpec):
            parts = [leaf]
        else:
            structure.append(_identity(leaf))
            continue
        tensors += parts
        structure += [part.dtype for part in parts]
        shapes += [_full_shape(part, batch_size) for part in parts]
    return Call(tuple(structure), tuple(shapes), tuple(composites), tensors)


class Template:
    """A call with specs in place of its tensors.

    It keeps the other arguments alive, because `Call.structure` identifies them by `id`.
    """

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        leaves = tf.nest.flatten((args, kwargs))
        self._structure = tf.nest.map_structure(lambda _: 0, (args, kwargs))
        specs = list(map(_spec, leaves))
        self._objects = {at: leaf for at, leaf in enumerate(leaves) if specs[at] is None}
        self.specs = [spec for spec in specs if spec is not None]

    @property
    def tensor_specs(self) -> list[Any]:
        return list(tf.nest.flatten(self.specs, expand_composites=True))

    @property
    def is_part(self) -> list[bool]:
        """For each tensor, whether it is a component of a sparse or ragged argument."""
        return [
            not isinstance(spec, tf.TensorSpec)
            for spec in self.specs
            for _ in tf.nest.flatten(spec, expand_composites=True)
        ]

    def accepts(self, other: "Template") -> bool:
        return all(
            theirs.is_subtype_of(own) for own, theirs in zip(self.specs, other.specs, strict=True)
        )

    def widened(self, specs: Sequence[Any]) -> "Template":
        """Returns a copy that also accepts `specs`, if possible, by leaving dimensions open."""
        pairs = zip(self.specs, specs, strict=False)
        common = [own.most_specific_common_supertype([theirs]) for own, theirs in pairs]
        wider = copy.copy(self)
        if len(specs) == len(self.specs) and all(each is not None for each in common):
            wider.specs = common
        return wider

    def fill(self, tensors: Sequence[Any]) -> Any:
        """Rebuilds `(args, kwargs)` with these tensors in place of the specs."""
        made = iter(tf.nest.pack_sequence_as(self.specs, tensors, expand_composites=True))
        count = len(self._objects) + len(self.specs)
        leaves = [self._objects[at] if at in self._objects else next(made) for at in range(count)]
        return tf.nest.pack_sequence_as(self._structure, leaves)
