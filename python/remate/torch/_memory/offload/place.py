"""The interface that offloading from the CPU and from a GPU share."""

import ctypes
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch

from remate import _core
from remate.torch._compat import private

Storage = torch.UntypedStorage
Stored = Iterable[tuple[Storage, int]]
"""Storages, each with the number of tensors that are known to use it."""


class Kind(enum.Enum):
    WEIGHT = enum.auto()
    STATE = enum.auto()
    ACTIVATION = enum.auto()


class Home(ABC):
    """The room in a `Place` where one storage waits while it is offloaded.

    Each method may be called twice, and a `finish_` method without its `begin_`.
    """

    def __init__(self, place: "Place") -> None:
        self.place = place

    @abstractmethod
    def is_away(self, storage: Storage) -> bool: ...

    def is_in_heap(self, storage: Storage) -> bool:
        return False

    @abstractmethod
    def may_overlap(self, storage: Storage) -> bool:
        """Whether a transfer of this weight may be under way while the user's hooks run."""

    @abstractmethod
    def begin_store(self, storage: Storage) -> None: ...

    @abstractmethod
    def finish_store(self, storage: Storage) -> None: ...

    @abstractmethod
    def begin_load(self, storage: Storage, for_writing: bool) -> None: ...

    @abstractmethod
    def finish_load(self, storage: Storage) -> None: ...

    @abstractmethod
    def restore(self, storage: Storage, users: int) -> bool:
        """Moves the storage back for good if possible. Returns whether its home can be dropped."""


class Place(ABC):
    """Where offloaded storages wait: a mapped file, or host memory."""

    def __init__(self, device: torch.device, file: _core.OffloadFile | None) -> None:
        self.device, self.file = device, file

    @abstractmethod
    def new_home(self, storage: Storage) -> Home: ...

    @abstractmethod
    def measure_bandwidth(self, size: int) -> _core.Bandwidth:
        """`size` is roughly the total of the bytes that will be stored."""


def home_of(storage: Storage) -> Home | None:
    """The home is kept on the storage's Python object, which lives as long as a tensor uses it."""
    return vars(storage).get("remate_home")


def has_other_users(storage: Storage, users: int) -> bool:
    """Whether more than `users` tensors use the storage. A move would break a NumPy array on it."""
    return private.tensor_count(storage) > users


def bytes_in(extent: _core.Extent, size: int) -> torch.Tensor:
    """Returns a CPU tensor over the extent's bytes, which keeps the extent alive."""
    window: Any = (ctypes.c_uint8 * size).from_address(extent.address)
    window.extent = extent
    return torch.frombuffer(window, dtype=torch.uint8)


class Mover:
    """Stores and loads a group of storages together, when the core says so."""

    def __init__(self, place: Place, stored: Callable[[], Stored], kind: Kind) -> None:
        self._place, self.stored, self._kind = place, stored, kind

    def _overlapping(self) -> list[tuple[Home, Storage]]:
        """The storages that may move in the background. The others move in the `finish_` call."""
        is_ours = self._kind is not Kind.WEIGHT
        return [(home, each) for home, each in self._homes() if is_ours or home.may_overlap(each)]

    def _homes(self) -> list[tuple[Home, Storage]]:
        return [(home, each) for each, _ in self.stored() if (home := home_of(each))]

    def _make_homes(self) -> None:
        for storage, _ in self.stored():
            if (earlier := home_of(storage)) is None or earlier.place is not self._place:
                home = self._place.new_home(storage)
                if earlier is not None:  # the old home may own the memory that is to be copied
                    earlier.finish_load(storage)
                    home.finish_store(storage)
                vars(storage)["remate_home"] = home

    def begin_store(self) -> None:
        self._make_homes()
        for home, storage in self._overlapping():
            home.begin_store(storage)

    def finish_store(self) -> None:
        self._make_homes()
        for home, storage in self._homes():
            was_in_heap = home.is_in_heap(storage)
            home.finish_store(storage)
            if was_in_heap:
                _core.note_moved_out(storage.nbytes(), self._kind is not Kind.ACTIVATION)

    def begin_load(self) -> None:
        for home, storage in self._overlapping():
            home.begin_load(storage, self._kind is Kind.STATE)

    def finish_load(self) -> None:
        for home, storage in self._homes():
            home.finish_load(storage)

    def restore(self) -> None:
        for storage, users in self.stored():
            if (home := home_of(storage)) and home.restore(storage, users):
                del vars(storage)["remate_home"]

    def away_bytes(self) -> int:
        return sum(storage.nbytes() for home, storage in self._homes() if home.is_away(storage))
