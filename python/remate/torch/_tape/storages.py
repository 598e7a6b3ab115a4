"""Follows the storages that the user's code can reach, and holds those that the plan will keep."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import torch

from remate.torch._compat import private
from remate.torch._tape.cells import Cell, Claims, Ledger, Watch
from remate.torch._tape.digest import digest_of


class Owner(Protocol):
    @property
    def is_finished(self) -> bool: ...


@dataclass(frozen=True)
class Allowance:
    """What a step may hold before it has a plan of its own."""

    room: int = 0
    marks: Container[int] = ()
    """Those of the cells that the latest plans kept."""
    keeps_all: bool = False
    """The latest plan recomputed nothing."""


@dataclass(frozen=True)
class Residents:
    """The storages that are counted elsewhere, by their ids."""

    weights: Container[int] = ()
    buffers: Container[int] = ()
    is_sharded: bool = False
    """FSDP's gathered weights are counted elsewhere too."""


@dataclass(eq=False, slots=True)
class Entry:
    """A storage, through all its writes."""

    key: weakref.ref[torch.UntypedStorage]
    cell: Cell
    owner: weakref.ref[Owner] | None = None
    """The pass that made it. None: it is from outside."""
    saved: Claims = field(default_factory=Claims)
    parts: dict[object, tuple[int, weakref.ref[Owner]]] | None = None
    """The bytes of each view of a batch, which may be cut from a much larger tensor."""
    outside_bytes: int = 0
    is_weight: bool = False
    is_buffer: bool = False
    is_unrelated: bool = False
    """Other code made it during the step, and only its bytes count."""
    is_blank: bool = False
    """It was allocated, and no write to it was seen."""
    is_changing: bool = False
    """It may change again, and copying it each time would cost more than pinning its readers."""
    digest: tuple[int, int] | None = None
    """Of its bytes, and the site at which that was taken."""

    @property
    def storage(self) -> torch.UntypedStorage:
        storage = self.key()
        assert storage is not None
        return storage

    @property
    def is_unused(self) -> bool:
        storage = self.cell.storage
        return self.key() is None if storage is None else private.is_ours_alone(storage)

    @property
    def is_needed(self) -> bool:
        return bool(self.saved or self.cell.readers)


def _is_over(owner: weakref.ref[Owner]) -> bool:
    alive = owner()
    return alive is None or alive.is_finished


class Storages:
    def __init__(self, suspect_sites: set[int]) -> None:
        """`suspect_sites` gains each site whose tensor changed unseen."""
        self.allowance, self.residents = Allowance(), Residents()
        self.clock = 0
        self.is_resting = False
        """A backward has ended, and no forward has begun since."""
        self.live_bytes = 0
        """Made on the tape, and still in the user's hands."""
        self.outside_bytes = 0
        self.kept, self.pinned = Ledger(), Ledger()
        """Those that the user's code has let go of."""
        self._suspect_sites = suspect_sites
        self._entries: dict[weakref.ref[torch.UntypedStorage], Entry] = {}
        self._made: dict[weakref.ref[torch.UntypedStorage], Entry] = {}

    def __iter__(self) -> Iterator[Entry]:
        return iter(list(self._entries.values()))

    @property
    def level(self) -> int:
        """What is held even if nothing is kept."""
        return self.live_bytes + self.pinned.bytes

    def find(self, tensor: torch.Tensor) -> Entry | None:
        return self._entries.get(weakref.ref(tensor.untyped_storage()))

    def meet(self, tensor: torch.Tensor, owner: Owner) -> Entry:
        storage = tensor.untyped_storage()
        key = weakref.ref(storage)
        entry = self._entries.get(key)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if entry is None:
            entry = self._entries[key] = Entry(key, Cell(storage.nbytes(), storage))
            self._classify(entry, is_parameter)
        elif is_parameter and entry.owner is not None:  # a lazy module has just made its weight
            self.pin(entry)
            self.live_bytes -= self._made.pop(key).cell.bytes
            entry.owner, entry.is_weight, entry.digest = None, True, None
        if entry.owner is None:
            entry.cell.watch = entry.cell.watch or Watch(tensor)
        if entry.parts is not None:
            part = tensor.storage_offset(), tensor.shape
            is_new = part not in entry.parts
            entry.parts[part] = tensor.nbytes, weakref.ref(owner)
            if is_new:
                self._count_parts(entry)
        return entry

    def _classify(self, entry: Entry, is_parameter: bool) -> None:
        residents, number = self.residents, private.id_of(entry.storage)
        is_ours = number in residents.weights or (is_parameter and residents.is_sharded)
        entry.is_weight = is_ours or is_parameter
        entry.is_buffer = number in residents.buffers
        entry.parts = None if is_ours or entry.is_buffer else {}

    def _count_parts(self, entry: Entry) -> None:
        size = min(entry.cell.bytes, sum(size for size, _ in (entry.parts or {}).values()))
        self.outside_bytes += size - entry.outside_bytes
        entry.outside_bytes = size

    def add(self, storage: torch.UntypedStorage, owner: Owner, mark: int) -> Entry:
        """Its cell is pinned until it gets a producer."""
        key = weakref.ref(storage)
        cell = Cell(storage.nbytes(), storage, mark=mark)
        entry = self._entries[key] = self._made[key] = Entry(key, cell, weakref.ref(owner))
        self.live_bytes += cell.bytes
        return entry

    def pin(self, entry: Entry) -> None:
        entry.cell.storage, entry.cell.producer = entry.storage, None

    def pin_all(self) -> None:
        for entry in self._made.values():
            if entry.key() is not None:
                self.pin(entry)

    def note_growth(self, entry: Entry) -> bool:
        """An `out=` argument may be resized."""
        grown = entry.storage.nbytes() - entry.cell.bytes
        entry.cell.bytes += grown
        self.live_bytes += 0 if entry.owner is None else grown
        return bool(grown)

    def wants(self, entry: Entry) -> bool:
        allowance = self.allowance
        return entry.cell.mark in allowance.marks or (allowance.keeps_all and bool(entry.saved))

    def loosen(self, entry: Entry) -> None:
        """Let it die with the user's last tensor, unless there is a reason to hold it."""
        is_held = entry.is_blank or entry.digest is not None or self.wants(entry)
        if entry.cell.producer is not None:
            entry.cell.storage = entry.storage if is_held else None

    def evict(self) -> None:
        """Backward then starts by running forward again."""
        for cell in self.kept.take_all():
            cell.storage = None
        self.allowance = Allowance()

    def make_room(self, size: int) -> None:
        held = self.level + self.kept.bytes + self.outside_bytes
        if held + size > self.allowance.room:
            self.evict()

    def split(self, entry: Entry, mark: int = 0, *, has_changed: bool = False) -> Cell:
        """Give the storage to a new, pinned cell. The old one gets a copy if that is of use."""
        old, storage = entry.cell, entry.storage
        is_pinned = old.producer is None
        # A copy of each weight at each update, for a graph that merely lingers, would be too much.
        may_copy = not has_changed and not (entry.is_weight and self.is_resting)
        needs_copy = bool(old.readers) if is_pinned else old.mark in self.allowance.marks
        if needs_copy and may_copy:
            self.make_room(old.bytes)
            needs_copy = is_pinned or old.mark in self.allowance.marks
        old.storage = storage.clone() if needs_copy and may_copy else None
        old.watch = None
        entry.cell = Cell(old.bytes, storage, mark=mark)
        entry.is_blank, entry.digest = False, None
        entry.is_changing |= is_pinned and old.storage is not None
        self._put_aside(old, old.bytes)
        if is_pinned and needs_copy and not may_copy:
            self.pin_all()  # they may have come from what is now lost
        return old

    def _put_aside(self, cell: Cell, size: int) -> None:
        cell.retired_at = self.clock
        if cell.storage is not None:
            (self.pinned if cell.producer is None else self.kept).add(cell, size)

    def take_digest(self, entry: Entry, site: int) -> None:
        entry.digest = entry.digest or (digest_of(entry.storage), site)
        entry.cell.storage = entry.storage

    def has_changed_unseen(self, entry: Entry) -> bool:
        """If it has, it is split."""
        watch, digest = entry.cell.watch, entry.digest
        has_changed = watch is not None and watch.has_changed
        if not has_changed and digest is not None and digest[0] != digest_of(entry.storage):
            has_changed = True
            self._suspect_sites.add(digest[1])
        if has_changed:
            self.split(entry, has_changed=True)
        return has_changed

    def _retire(self, entry: Entry) -> None:
        if entry.cell.storage is not None:
            if entry.saved or (entry.cell.readers and entry.cell.producer is None):
                self.has_changed_unseen(entry)
            if entry.is_blank and entry.saved:
                self.pin(entry)
            if entry.cell.producer is not None and not self.wants(entry):
                entry.cell.storage = None
        self._remove(entry)
        entry.cell.watch = None
        is_outside = entry.owner is None
        self._put_aside(entry.cell, entry.outside_bytes if is_outside else entry.cell.bytes)

    def _remove(self, entry: Entry) -> None:
        del self._entries[entry.key]
        self.outside_bytes -= entry.outside_bytes
        if self._made.pop(entry.key, None):
            self.live_bytes -= entry.cell.bytes

    def advance(self) -> None:
        """Before each call."""
        self.clock += 1
        for entry in [each for each in self._made.values() if each.is_unused]:
            self._retire(entry)

    def settle(self) -> None:
        """Catch up with all that has happened out of sight."""
        self.advance()
        for entry in self:
            if entry.is_unused:
                self._retire(entry)
            else:
                self.has_changed_unseen(entry)

    def forget_past(self) -> None:
        """Keep nothing for the passes that are over, so that a long loop does not grow the tape."""
        self.advance()
        for entry in self:
            if entry.owner is not None and not _is_over(entry.owner):
                continue
            if not entry.is_needed:
                self._remove(entry)
            elif entry.is_unused:
                self._retire(entry)
            elif entry.owner is not None and entry.owner() is None:
                self.pin(entry)
            elif entry.parts:
                entry.parts = {part: use for part, use in entry.parts.items() if use[1]()}
                self._count_parts(entry)
