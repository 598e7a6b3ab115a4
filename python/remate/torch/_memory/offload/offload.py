"""One limit's offloading: where tensors go, what moves them, and the moves outside the tape."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from remate import _core
from remate._errors import UnsupportedError
from remate.torch import _ops
from remate.torch._compat import distributed, modes, private
from remate.torch._measure.calls import tick
from remate.torch._memory import devices, optimizers
from remate.torch._memory.offload import update
from remate.torch._memory.offload.cuda import HostMemory
from remate.torch._memory.offload.movables import Inventory, storages_of, take_inventory
from remate.torch._memory.offload.paging import MappedFile
from remate.torch._memory.offload.place import Kind, Mover, Place, Storage, home_of
from remate.torch._memory.optimizers import Footprint
from remate.torch._memory.stepping import Stepping

if TYPE_CHECKING:
    from remate.torch._memory.loop import Loop

Where = str | os.PathLike[str]

_NEEDS_GPU = 'offload="cpu" is for a model that trains on a GPU. On the CPU, give a folder'
_STATES_OF_A_WEIGHT = 2  # AdamW's, until the optimizer is known


def _sized(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [each for each in weights if not torch.nn.parameter.is_lazy(each)]


def _expected_bytes(model: torch.nn.Module) -> int:
    weights = _sized(model.parameters())
    return sum(_ops.bytes_of(e) * (1 + _STATES_OF_A_WEIGHT * e.requires_grad) for e in weights)


class _Places:
    """Holds the current `Place`. The offloader refers to this object, which must not refer back."""

    def __init__(self, file: _core.OffloadFile | None) -> None:
        self.file = file
        self.current: Place | None = None

    def on(self, device: torch.device) -> Place:
        if self.current is None or self.current.device != device:
            if device.type != "cuda" and self.file is None:
                raise ValueError(_NEEDS_GPU)
            kind = HostMemory if device.type == "cuda" else MappedFile
            self.current = kind(device, self.file)
        return self.current

    def mover_for(self, storage: Storage) -> Mover:
        """Returns an activation's mover. The core asks only for those on the device that trains."""
        assert self.current is not None
        stored = [(storage, 0)] if storage.device == self.current.device else []
        return Mover(self.current, lambda: stored, Kind.ACTIVATION)


def _open(where: object) -> _core.OffloadFile | None:
    if not isinstance(where, str | os.PathLike) or not os.fspath(where):
        raise TypeError(f'offload must be "cpu" or a folder, not {where!r}')
    if not private.CAN_SWAP_DATA:
        raise UnsupportedError(f"offload needs PyTorch 2.12 or later, not {torch.__version__}")
    if where != "cpu":
        return _core.OffloadFile(os.path.expanduser(where))
    if not torch.cuda.is_available():
        raise ValueError(_NEEDS_GPU)
    return None


class Offload:
    def __init__(self, where: Where) -> None:
        self._places = _Places(_open(where))
        self.offloader = _core.Offloader(self._places.mover_for)
        self.inventory = Inventory()
        self.generation = 0
        """A count of the inventory's changes. Each change makes all earlier plans void."""
        self.planned = Footprint()
        """The inventory's needs when the latest plan was made."""
        self._key: object = None
        self._storages: list[weakref.ref[Storage]] = []
        self._movers: list[Mover] = []
        self._bandwidths: dict[torch.device, _core.Bandwidth] = {}
        self._has_reserved = False

    def start(self, loop: Loop) -> None:
        """Moves what exists out at once, so that even the first step begins within its budget."""
        _refuse_shards(loop.model)
        device = devices.training_device(loop.model.parameters())
        if (file := self._places.file) is not None:
            file.expect(_expected_bytes(loop.model))
        if device.type == "cpu" and file is not None and file.is_in_memory:
            warnings.warn(
                "The offload folder is on tmpfs, so its files take memory too: use one on a disk.",
                RuntimeWarning,
                stacklevel=3,
            )
        if device.type == "cuda" or (device.type == "cpu" and file is not None):
            with modes.suspended():
                # A separate `Stepping`, since the loop's own searches for optimizers only once.
                present = Stepping("AdamW")
                present.seek(loop.model.parameters())
                trained = _sized(each for each in loop.model.parameters() if each.requires_grad)
                trained = trained if present.state_bytes() else []
                self._take_over(
                    loop, device, take_inventory(loop.model, device, present, trained, 0)
                )
                self._bandwidth(loop, device)

    def refresh(self, loop: Loop, device: torch.device) -> None:
        """Takes a new inventory if the model or its optimizers have changed."""
        trained = loop.trained_weights()
        storages = storages_of(_sized(loop.model.parameters()))
        key = device, loop.stepping.settings(), *map(id, trained)
        is_same = len(storages) == len(self._storages) and all(
            known() is each for known, each in zip(self._storages, storages, strict=True)
        )
        if key != self._key or not is_same or not all(each() for each in self.inventory.weights):
            _refuse_shards(loop.model)
            found = take_inventory(loop.model, device, loop.stepping, trained, tick(device))
            found.core.bandwidth = self._bandwidth(loop, device)
            self._take_over(loop, device, found)
            self._key, self._storages = key, [*map(weakref.ref, storages)]

    def _bandwidth(self, loop: Loop, device: torch.device) -> _core.Bandwidth:
        if device not in self._bandwidths:
            self._bandwidths[device] = self._places.on(device).measure_bandwidth(
                _expected_bytes(loop.model)
            )
        return self._bandwidths[device]

    def _take_over(self, loop: Loop, device: torch.device, found: Inventory) -> None:
        place = self._places.on(device)
        for name in found.aliased[:1]:
            loop.planner.say_once(
                f"the weight '{name}' is not offloaded, since other code shares its memory."
            )
        movers = [Mover(place, each, Kind.WEIGHT) for each in found.weights]
        movers += [Mover(place, each, Kind.STATE) for each in found.states]
        storages = [storage for each in movers for storage, _ in each.stored()]
        sizes = [
            e.nbytes() for e in storages if not (home := home_of(e)) or home.place is not place
        ]
        self._reserve(sum(sizes), len(sizes))
        self.inventory, self._movers, self._key, self._has_reserved = found, movers, None, False
        self.generation += 1
        self.offloader.set_residents(found.core, movers)
        _core.trim_heap()

    def _reserve(self, size: int, count: int) -> None:
        """Takes space in the file now, so that a full disk fails before anything has changed."""
        if self._places.file is not None:
            self._places.file.reserve(size, count)

    @property
    def resident_bytes(self) -> int:
        """The bytes that can move, including optimizer state that has yet to be made."""
        return self.inventory.weight_bytes + self.inventory.state_bytes

    def existing_bytes(self) -> int:
        return sum(storage.nbytes() for each in self._movers for storage, _ in each.stored())

    def away_bytes(self) -> int:
        return sum(each.away_bytes() for each in self._movers)

    def step_arguments(
        self, args: Any, kwargs: Any, refresh: Callable[[], None]
    ) -> update.Arguments | None:
        """Returns new arguments for the step of the optimizer `args[0]`, or None to keep them."""
        optimizer: Optimizer = args[0]

        def prepare() -> Inventory:
            with modes.suspended():
                refresh()
                if not self._has_reserved:
                    if (unmade := self.resident_bytes - self.existing_bytes()) > 0:
                        self._reserve(
                            unmade, _STATES_OF_A_WEIGHT * len(optimizers.parameters_of(optimizer))
                        )
                    self._has_reserved = True
            return self.inventory

        def load() -> None:
            if (own := prepare().whole.get(id(optimizer))) is not None:
                self.offloader.begin_update(own)
                self.offloader.settle()

        if id(optimizer) in self.inventory.chunks:
            return update.chunked(
                args, kwargs, self.offloader, lambda: prepare().chunks.get(id(optimizer))
            )
        return update.whole(args, kwargs, load) if id(optimizer) in self.inventory.whole else None

    def begin_backward(self, model: torch.nn.Module, has_tensor_hooks: bool) -> None:
        """On a GPU, stops copying weights in the background if a hook might write to one."""
        if isinstance(place := self._places.current, HostMemory):
            has_hooks = has_tensor_hooks or private.has_backward_hooks(model)
            place.overlaps_weights = not has_hooks
            if has_hooks:
                self.offloader.settle()

    def use(self, module: torch.nn.Module) -> None:
        """Loads a module's own weights for a call that is not on the tape, as in evaluation."""
        with modes.without_function_modes():
            if own := _sized(module.parameters(recurse=False)):
                self.offloader.use([*map(id, storages_of(own))])

    def end_use(self) -> None:
        self.offloader.use([])
        self.offloader.sweep()

    def stop(self, *, restores: bool) -> None:
        """Ends offloading. With `restores`, tensors come back if they fit. The rest stay usable."""
        place, movers, self._movers = self._places.current, self._movers, []
        self.inventory, self._key = Inventory(), None
        with modes.suspended():
            self.offloader.set_residents(self.inventory.core, [])
            if place is None or not restores:
                return
            room = _core.automatic_budget(devices.free_bytes(place.device))
            for mover in movers:
                if (room := room - sum(each.nbytes() for each, _ in mover.stored())) >= 0:
                    mover.restore()
        self._places.current = self._places.file = None


def make_offload(where: Where | None, backend: str) -> Offload | None:
    if where is not None and backend != "eager":
        raise ValueError(f'offload works with backend="eager", not {backend!r}')
    return None if where is None else Offload(where)


def _refuse_shards(model: torch.nn.Module) -> None:
    if distributed.has_shards(model):
        raise UnsupportedError(
            "Remate cannot offload what FSDP has sharded: leave out offload, and give fully_shard "
            "a CPUOffloadPolicy"
        )
