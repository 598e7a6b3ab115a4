"""A traced step as a flat list of calls over values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from remate._core import Effect, Phase
from remate._probing import Probe
from remate.torch._compat import private
from remate.torch._layout import Layout


@dataclass(eq=False)
class Value:
    layout: Layout
    bytes: int
    view_of: Value | None = None
    offset: int = 0
    """The position of the first element in the storage, in elements."""

    @property
    def storage(self) -> Value:
        value = self
        while value.view_of is not None:
            value = value.view_of
        return value


def untyped_value(size: int) -> Value:
    """Memory that the plan counts but the program never touches."""
    return Value(Layout((size,), (1,), torch.uint8, torch.device("meta")), size)


@dataclass(eq=False)
class Node:
    kind: str
    call: Callable[..., Any] | None
    """None if the node only stands for memory, or for the caller's code."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    positions: list[int] | None = None
    """The positions of the outputs in the call's result, if that is a sequence."""
    writes: list[Value] = field(default_factory=list)
    statistics: list[Value] = field(default_factory=list)
    """Running statistics, which only the node's first run updates."""
    effect: Effect = Effect.NONE
    draws: bool = False
    generator: torch.Generator | None = None
    """The generator that the caller passed, if the node does not draw from the default one."""
    is_known: bool = True
    """Whether the node comes from a call in `known_calls`, for which zeros are valid inputs."""
    phase: Phase = Phase.FORWARD
    layer: str = ""
    yields: bool = False
    """Whether the program hands the call's result to its caller, and pauses."""
    probe: Probe | None = None
    reusable: list[Value] = field(default_factory=list)
    """Inputs that `overwrite` can put the output in."""
    overwrite: Callable[..., Any] | None = None
    """The call in a form that takes one of `reusable` to write to, and then the usual arguments."""

    @property
    def inputs(self) -> list[Value]:
        leaves = private.tree_leaves((self.args, self.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, Value)]

    @property
    def is_view(self) -> bool:
        return bool(self.outputs) and all(value.view_of for value in self.outputs)


@dataclass
class Trace:
    inputs: list[Value]
    constants: dict[Value, torch.Tensor]
    forward: list[Node]
    backward: list[Node]
    outputs: list[Value]
    differentiable: list[bool]
    """Whether each output needs a gradient."""
    tangents: dict[int, Value]
    """The gradients that the caller supplies, by the position of the output."""
    gradients: dict[int, Value]
    """The inputs' gradients by position, in the order in which they are ready."""
    could_split_loss: bool = False
    is_strict: bool = False
    """Whether the trace must make exactly the calls that eager mode makes."""
