"""A traced step as a flat list of ops over values of known size."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from remate._core import Phase
from remate._probing import Probe

_STRING_BYTES = 24  # a tstring; the text of a long one is outside the allocator


def size_in_bytes(dtype: Any, shape: tuple[int, ...]) -> int:
    item_bytes: int = _STRING_BYTES if dtype == tf.string else dtype.size
    return item_bytes * math.prod(shape)


@dataclass(eq=False)
class Value:
    dtype: Any
    shape: tuple[int, ...]
    exact: bool = True
    """False: its size depends on data, and `shape` and `content` are upper bounds."""
    content: Any = None
    """Its elements as an eager tensor, where they are known before the step runs."""
    tensor: Any = None
    """What to pass for it, if it is resident and not part of the batch."""
    variable: Any = None
    """The variable that it is a handle of."""
    view_of: Value | None = None
    name: str = ""

    @property
    def bytes(self) -> int:
        if self.variable is not None:
            return size_in_bytes(self.variable.dtype, tuple(self.variable.shape))
        return 0 if self.dtype == tf.resource else size_in_bytes(self.dtype, self.shape)

    @property
    def storage(self) -> Value:
        return self.view_of.storage if self.view_of else self


@dataclass(eq=False)
class Node:
    definition: Any
    """A NodeDef without inputs."""
    inputs: list[Value]
    outputs: list[Value]
    phase: Phase = Phase.FORWARD
    after: list[Node] = field(default_factory=list)
    writes: list[Value] = field(default_factory=list)
    ordered: bool = False
    """It has an effect besides its writes, so it runs once and in order."""
    copies: bool = False
    """Its outputs are copied, because the kernel may return part or all of another buffer."""
    branches: list[list[Node]] = field(default_factory=list)
    probe: Probe = field(default_factory=Probe)

    @property
    def kind(self) -> str:
        return str(self.definition.op)

    @property
    def name(self) -> str:
        return str(self.definition.name)

    @property
    def is_view(self) -> bool:
        return not (self.writes or self.ordered) and all(value.view_of for value in self.outputs)

    def signature(self) -> tuple[Any, ...]:
        """Equal for nodes that call the same kernel, whatever their inputs."""
        attributes = self.definition.attr
        settings = [(key, attributes[key].SerializeToString()) for key in sorted(attributes)]
        return (self.kind, self.definition.device, self.copies, *settings)


class Constants:
    """One resident tensor for each distinct constant.

    Constants are passed as arguments. As nodes, the runtime would fold the ops that read them
    and hold the results outside the plan, even with Grappler off.
    """

    def __init__(self) -> None:
        self._values: dict[tuple[Any, ...], Value] = {}

    def get(self, elements: Any, dtype: Any) -> Value:
        array = np.asarray(elements, dtype=dtype.as_numpy_dtype)
        key = (dtype, array.shape, tuple(array.flat) if dtype == tf.string else array.tobytes())
        if key not in self._values:
            tensor = tf.constant(array, dtype)
            self._values[key] = Value(
                dtype, array.shape, content=tensor, tensor=tensor, name="constant"
            )
        return self._values[key]

    def values(self) -> list[Value]:
        return list(self._values.values())


@dataclass
class FlatStep:
    batch: list[Value]
    captured: list[Value]
    nodes: list[Node]
    results: list[Value]
