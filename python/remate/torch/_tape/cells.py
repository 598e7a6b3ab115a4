"""The tape's graph, in terms of storages.

References point backwards only, so whatever autograd no longer needs is freed at once:

    autograd's node -> Saved -> Cell -> the Call that made it -> the Cells that it read
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from remate.torch._compat import private
from remate.torch._layout import Layout


class Claims:
    """True while any token that it gave out is alive."""

    __slots__ = ("_token",)

    def __init__(self) -> None:
        self._token: Callable[[], object] = type(None)

    def take(self) -> object:
        token = self._token()
        if token is None:
            token = set[None]()
            self._token = weakref.ref(token)
        return token

    def __bool__(self) -> bool:
        return self._token() is not None


class Watch:
    """Notices an in-place change to a tensor, without holding its memory."""

    __slots__ = ("_probe", "_version", "shape")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._probe = private.version_probe(tensor)
        self._version = private.version(self._probe)
        self.shape = tensor.shape

    @property
    def has_changed(self) -> bool:
        return private.version(self._probe) != self._version


@dataclass(eq=False, slots=True, weakref_slot=True)
class Cell:
    """A storage from one write to the next."""

    bytes: int
    storage: torch.UntypedStorage | None = None
    """None while the tape does not hold it."""
    producer: Call | None = None
    """None: it cannot be made again, so it is pinned."""
    mark: int = 0
    """The same in another step that has made the same calls so far."""
    retired_at: int = 0
    """The tape's clock when the user's code let go of it."""
    watch: Watch | None = None
    readers: Claims = field(default_factory=Claims)
    """Calls that may be repeated."""

    @property
    def is_at_hand(self) -> bool:
        """FSDP empties the storage of a weight that it has gathered."""
        return self.storage is not None and self.storage.nbytes() >= self.bytes


class Place(NamedTuple):
    """Where a tensor lies in its storage."""

    layout: Layout
    offset: int = 0
    is_conjugate: bool = False
    is_negative: bool = False

    @staticmethod
    def of(tensor: torch.Tensor) -> Place:
        offset = int(tensor.storage_offset())
        return Place(Layout.of(tensor), offset, tensor.is_conj(), tensor.is_neg())

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        layout = self.layout
        tensor = torch.empty(0, dtype=layout.dtype, device=layout.device)
        tensor.set_(storage, self.offset, layout.shape, layout.strides)
        tensor = tensor.conj() if self.is_conjugate else tensor
        return private.negative_view(tensor) if self.is_negative else tensor


@dataclass(frozen=True, slots=True)
class View:
    cell: Cell
    place: Place

    @property
    def layout(self) -> Layout:
        return self.place.layout


def map_arguments(kind: Any, change: Callable[[Any], Any], arguments: Iterable[Any]) -> list[Any]:
    """An op's arguments nest in lists alone, and this is several times faster than a pytree."""
    return [
        change(each)
        if isinstance(each, kind)
        else map_arguments(kind, change, each)
        if isinstance(each, list | tuple)
        else each
        for each in arguments
    ]


def tensors_among(*arguments: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    map_arguments(torch.Tensor, tensors.append, arguments)
    return tensors


@dataclass(eq=False, slots=True)
class Call:
    """An ATen call that may be repeated."""

    number: int
    """The tape's clock."""
    kind: str
    function: Callable[..., Any]
    arguments: list[Any]
    """A View stands for each input, and a Layout for each running statistic."""
    keywords: list[str]
    """The names of the last arguments."""
    layer: str
    segment: int
    """How many borders of sharded modules came before it."""
    settings: tuple[Any, ...]
    inputs: list[Cell] = field(default_factory=list)
    claims: list[object] = field(default_factory=list)
    outputs: dict[int, weakref.ref[Cell]] = field(default_factory=dict)
    """By position among the tensors of its result."""
    writes: dict[Cell, weakref.ref[Cell]] = field(default_factory=dict)
    """From what it overwrote to what it left there."""
    made_bytes: int = 0
    """What a repeat makes, whether or not anything still needs it."""
    random: tuple[torch.Generator, torch.Generator] | None = None
    """The generator, and a copy of it from before the call."""
    seconds: float = 0
    workspace: int = 0

    @property
    def made(self) -> list[Cell]:
        cells = (each() for each in (*self.writes.values(), *self.outputs.values()))
        return [cell for cell in cells if cell is not None and cell.producer is self]

    def invoke(self, arguments: list[Any]) -> Any:
        count = len(arguments) - len(self.keywords)
        keywords = dict(zip(self.keywords, arguments[count:], strict=True))
        return self.function(*arguments[:count], **keywords)


def calls_behind(cells: Iterable[Cell], is_given: Callable[[Cell], bool]) -> list[Call]:
    """In order, the calls that make these cells from pinned and given ones."""
    found: set[Call] = set()
    stack = list(cells)
    while stack:
        cell = stack.pop()
        if cell.producer is not None and cell.producer not in found and not is_given(cell):
            found.add(cell.producer)
            stack += cell.producer.inputs
    return sorted(found, key=lambda call: call.number)


class Ledger:
    """A weak set of cells, and their bytes."""

    def __init__(self) -> None:
        self._sizes: dict[weakref.ref[Cell], int] = {}
        self._dead: list[weakref.ref[Cell]] = []
        self._bytes = 0

    def add(self, cell: Cell, size: int) -> None:
        # A callback written in Python would swallow Ctrl-C.
        self._sizes[weakref.ref(cell, self._dead.append)] = size
        self._bytes += size

    def take_all(self) -> list[Cell]:
        cells = [cell for each in self._sizes if (cell := each()) is not None]
        self._sizes, self._dead, self._bytes = {}, [], 0
        return cells

    @property
    def bytes(self) -> int:
        while self._dead:
            self._bytes -= self._sizes.pop(self._dead.pop(), 0)
        return self._bytes
