"""What one eager forward pass did, in terms of storages."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from remate.torch._compat import private
from remate.torch._layout import Layout
from remate.torch._memory.loop import modified_in_place


@dataclass(eq=False, slots=True)
class Cell:
    """A storage from one write to the next."""

    bytes: int
    storage: torch.UntypedStorage | None = None
    """None while it is not at hand."""
    producer: int | None = None
    """The call's place on the tape. None: it cannot be made again, and is held throughout."""
    mark: int = 0
    """The same in another pass that has made the same calls so far."""
    watched: tuple[torch.Tensor, int] | None = None
    """A tensor through which other code may change it, and that tensor's version."""

    def watch(self, tensor: torch.Tensor) -> None:
        self.watched = tensor, private.version(tensor)

    def check_unchanged(self) -> None:
        if self.watched and private.version(self.watched[0]) != self.watched[1]:
            raise modified_in_place(self.watched[0])


class View(NamedTuple):
    cell: Cell
    layout: Layout
    offset: int = 0
    is_conjugate: bool = False

    def on(self, storage: torch.UntypedStorage | None) -> torch.Tensor:
        assert storage is not None
        layout = self.layout
        tensor = torch.empty(0, dtype=layout.dtype, device=layout.device)
        tensor.set_(storage, self.offset, layout.shape, layout.strides)
        return tensor.conj() if self.is_conjugate else tensor


def map_arguments(kind: type, change: Callable[[Any], Any], arguments: Iterable[Any]) -> list[Any]:
    """An op's arguments nest in lists alone, and this is several times faster than a pytree."""
    return [
        change(each)
        if isinstance(each, kind)
        else map_arguments(kind, change, each)
        if isinstance(each, list | tuple)
        else each
        for each in arguments
    ]


@dataclass(eq=False, slots=True)
class Call:
    kind: str
    function: Callable[..., Any]
    arguments: list[Any]
    keywords: list[str]
    """The names of the last arguments."""
    layer: str
    segment: int
    """How many borders of sharded modules came before it."""
    inputs: list[Cell] = field(default_factory=list)
    outputs: dict[int, Cell] = field(default_factory=dict)
    """By position in its result."""
    writes: dict[Cell, Cell] = field(default_factory=dict)
    """From what it overwrote to what it left there."""
    statistics: list[Cell] = field(default_factory=list)
    random: tuple[torch.Generator, torch.Generator] | None = None
    """The generator, and a copy of it from before the call."""
    seconds: float = 0
    workspace: int = 0

    @property
    def made(self) -> list[Cell]:
        return [*self.writes.values(), *self.outputs.values()]

    def invoke(self, arguments: list[Any]) -> Any:
        count = len(arguments) - len(self.keywords)
        keywords = dict(zip(self.keywords, arguments[count:], strict=True))
        return self.function(*arguments[:count], **keywords)


@dataclass(eq=False, slots=True)
class Stage:
    """One node of the autograd graph. Its gradients are cells that only count bytes."""

    name: str
    layer: str
    saved: list[Cell]
    gradients: list[Cell] = field(default_factory=list)
    made: list[Cell] = field(default_factory=list)
    seconds: float = 0
    workspace: int = 0


@dataclass
class Tape:
    calls: list[Call] = field(default_factory=list)
    outside: list[torch.Tensor] = field(default_factory=list)
    """The weights and inputs that it read."""
    pinned_bytes: int = 0
    """Made by the pass and held to its end, without the outputs."""
    output_bytes: int = 0
    forward_peak: int = 0
    """What the user's own code holds at most, beside those."""
    stages: list[Stage] = field(default_factory=list)
    tangents: list[View] = field(default_factory=list)
    leaf_gradients: list[tuple[torch.Tensor, Cell]] = field(default_factory=list)
    input_gradients: list[Cell] = field(default_factory=list)

    def drop(self, kept: Iterable[Cell] = ()) -> None:
        """Free all that can be made again, but for these."""
        spared = set(kept)
        for call in self.calls:
            for cell in call.made:
                if cell.producer is not None and cell not in spared:
                    cell.storage = None
