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
    """In elements, from the start of its storage."""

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
    """None: it only stands for memory, or for the caller's code."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    positions: list[int] | None = None
    """Where its outputs are in a call's result, if that is a sequence."""
    writes: list[Value] = field(default_factory=list)
    statistics: list[Value] = field(default_factory=list)
    """Running statistics that only its first run advances."""
    effect: Effect = Effect.NONE
    draws: bool = False
    generator: torch.Generator | None = None
    """The caller's own, which it draws from in place of its device's."""
    is_known: bool = True
    """It comes from a call that is known to be exact, so zeros are valid inputs to it."""
    phase: Phase = Phase.FORWARD
    layer: str = ""
    yields: bool = False
    """The program hands the call's result to its caller, and pauses."""
    probe: Probe | None = None
    reusable: list[Value] = field(default_factory=list)
    """Inputs that `overwrite` can put the output in."""
    overwrite: Callable[..., Any] | None = None
    """Takes one of those, and then the call's arguments."""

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
    """For each output."""
    tangents: dict[int, Value]
    """The gradients that the caller supplies, by output."""
    gradients: dict[int, Value]
    """By input, in the order in which they are ready."""
    could_split_loss: bool = False
    is_strict: bool = False
    """It must make eager mode's very calls."""
