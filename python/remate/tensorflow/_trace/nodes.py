"""A traced step as a flat list of ops over values of known size."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from remate._errors import UnsupportedError
from remate._probing import Probe

# These sizes cover only the handle. Long strings are outside the allocator, and a list's tensors
# are counted by its `Holding`.
_OBJECT_BYTES = {tf.string: 24, tf.variant: 64, tf.resource: 0}
XLA = "_XlaMustCompile"


def size_in_bytes(dtype: Any, shape: tuple[int, ...]) -> int:
    item_bytes: int = _OBJECT_BYTES.get(dtype, dtype.size)
    return item_bytes * math.prod(shape)


def is_compiled(definition: Any) -> bool:
    """Whether the op calls a function with `jit_compile=True`."""
    return XLA in definition.attr and bool(definition.attr[XLA].b)


@dataclass(frozen=True)
class Holding:
    """The contents of a TensorList, or of an Optional, which is a list of at most one entry."""

    entry: tuple[Value, ...] = ()
    """The tensors of one entry, each at its largest."""
    length: int = 0
    exact: bool = True
    """If False, `length` is an upper bound."""
    bytes: int = 0
    """The size of the entries, except those that are borrowed or belong to `origin`."""
    borrowed: frozenset[Value] = frozenset()
    """Variables whose buffers the list refers to. Writing such a variable costs one copy."""
    origin: Value | None = None
    """The enclosing body's parameter that this list was made from. Its entries count outside."""
    pushed: int = 0
    """The most entries that the list has gained since `origin`."""
    is_optional: bool = False
    by_branch: tuple[Value, ...] = ()
    """What each branch stored, if this is a conditional's Optional. The branches may differ."""

    @property
    def full_bytes(self) -> int:
        own = self.length * sum(value.full_bytes for value in self.entry)
        return max([own, *(value.full_bytes for value in self.by_branch)])


@dataclass(eq=False)
class Value:
    """A tensor of the step, with all that is known about it before the step runs."""

    dtype: Any
    shape: tuple[int, ...]
    exact: bool = True
    """If False, the size depends on data, and `shape` and `content` are upper bounds."""
    content: Any = None
    """The elements as an eager tensor, if they are known before the step runs."""
    tensor: Any = None
    """The tensor to pass as an argument, if the value is resident and not part of the batch."""
    variable: Any = None
    """The variable's `TensorSpec`, if the value is a variable's handle."""
    view_of: Value | None = None
    holding: Holding | None = None
    name: str = ""
    spare_bytes: int = 0
    """Room beyond `shape`, for a filler that grows as the tensor beside it shrinks."""
    ceiling: Any = None
    """An upper bound on each element, if the value is small and comes from a uniform draw."""

    @property
    def bytes(self) -> int:
        if self.variable is not None:
            return size_in_bytes(self.variable.dtype, tuple(self.variable.shape))
        own = size_in_bytes(self.dtype, self.shape) + self.spare_bytes
        if self.holding is None:
            return own
        borrowed = () if self.holding.origin else self.holding.borrowed
        return own + self.holding.bytes + sum(variable.bytes for variable in borrowed)

    @property
    def full_bytes(self) -> int:
        """The value's size if it shared no list entries with other values."""
        inside = self.holding.full_bytes if self.holding else 0
        return size_in_bytes(self.dtype, self.shape) + inside

    @property
    def storage(self) -> Value:
        return self.view_of.storage if self.view_of else self


@dataclass(eq=False)
class Node:
    definition: Any
    """A NodeDef without inputs."""
    inputs: list[Value]
    outputs: list[Value]
    after: list[Node] = field(default_factory=list)
    writes: list[Value] = field(default_factory=list)
    ordered: bool = False
    """Whether the op has an effect besides its writes, and so must run once and in order."""
    copies: bool = False
    """Whether to copy the outputs, because the kernel may return part or all of another buffer."""
    bodies: list[FlatStep] = field(default_factory=list)
    """A conditional's branches, or a loop's condition and body."""
    trips: int = 1
    layer: str = ""
    is_observed: bool = False
    """Whether a `Prelude` sized the op. It is then not probed: dummy inputs give other sizes."""
    makes_bound: bool = False
    """Whether the op's result may be smaller than on record, even if its inputs are not."""
    is_early: bool = False
    """Whether a `Prelude` also runs the op, ahead of the step."""
    raises_bounds: bool = False
    """Whether its inputs' bounds did not match until they were raised."""
    least_workspace: int = 0
    """What a smaller batch may take, if that can be more than the probe finds."""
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

    @property
    def is_compiled(self) -> bool:
        return is_compiled(self.definition)

    def signature(self) -> tuple[Any, ...]:
        """A key that is equal for nodes that call the same kernel, whatever their inputs."""
        attributes = self.definition.attr
        settings = [(key, attributes[key].SerializeToString()) for key in sorted(attributes)]
        return (self.kind, parse_device(self.definition.device)[0], self.copies, *settings)


def in_order(ops: Iterable[Any]) -> list[Any]:
    """Sorts the ops topologically, keeping their given order where possible."""
    waiting = dict.fromkeys(ops)
    ordered = []
    stack = [(op, False) for op in reversed(waiting)]
    while stack:
        op, is_ready = stack.pop()
        if is_ready:
            ordered.append(op)
        elif op in waiting:
            del waiting[op]
            needed = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
            stack += [(op, True), *((other, False) for other in reversed(needed))]
    return ordered


def unsupported(node: Node, reason: str) -> UnsupportedError:
    return UnsupportedError(f"Remate cannot plan op '{node.name}' ({node.kind}): {reason}")


@functools.cache
def parse_device(name: str) -> tuple[str | None, int]:
    """Returns a device's type and index. The type is None if the name gives none."""
    spec = tf.DeviceSpec.from_string(name)
    return spec.device_type, spec.device_index or 0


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


@dataclass(eq=False)
class FlatStep:
    batch: list[Value]
    captured: list[Value]
    nodes: list[Node]
    results: list[Value]
    kept: list[Value] = field(default_factory=list)
    """Values that are not returned, but that something else holds until the step ends."""

    def with_bodies(self) -> Iterator[FlatStep]:
        """This step, and every branch and loop body inside it."""
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.with_bodies()

    def needed_nodes(self) -> list[Node]:
        """Returns `all_nodes` without this step's dead ops, such as the gradient of the batch."""
        wanted: set[Value | Node] = {*self.results, *self.kept}
        dead = set()
        for node in reversed(self.nodes):
            has_effect = node.writes or node.ordered or node.bodies
            if has_effect or not wanted.isdisjoint([node, *node.outputs]):
                wanted.update(node.inputs, node.after)
            else:
                dead.add(node)
        return [node for node in self.all_nodes() if node not in dead]

    def all_nodes(self) -> list[Node]:
        return [node for step in self.with_bodies() for node in step.nodes]
