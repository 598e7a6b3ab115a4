"""Lists what could leave the device: each large weight, and the optimizers' state in chunks."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from remate import _core
from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._memory import optimizers
from remate.torch._memory.offload.place import Storage, Stored, has_other_users, home_of
from remate.torch._memory.optimizers import Footprint
from remate.torch._memory.stepping import Stepping
from remate.torch._planning import distinct_bytes


@dataclass(frozen=True)
class Chunk:
    """Parameters that are updated together."""

    update: int
    """The index of the chunk's update in the core's `Movables`."""
    group: int
    positions: slice


@dataclass
class Inventory:
    """The weights and optimizer state that can be offloaded. It keeps none of them alive."""

    core: _core.Movables = field(default_factory=_core.Movables)
    weights: list[Callable[[], Stored]] = field(default_factory=list)
    states: list[Callable[[], Stored]] = field(default_factory=list)
    weight_bytes: int = 0
    largest_weight_bytes: int = 0
    state_bytes: int = 0
    chunks: dict[int, list[Chunk]] = field(default_factory=dict)
    """The chunks of each optimizer that can be run in chunks, by the optimizer's id."""
    whole: dict[int, int] = field(default_factory=dict)
    """The index of the single update of each other optimizer, by the optimizer's id."""
    needs: Footprint = field(default_factory=Footprint)
    """The state that cannot move, and the most that one update needs on the device beside it."""
    aliased: list[str] = field(default_factory=list)
    """The names of the weights that stay, since other code may hold their addresses."""


def storages_of(tensors: Iterable[torch.Tensor]) -> list[Storage]:
    return [part.untyped_storage() for each in tensors for part in _ops.dense_parts(each)]


def _living(reference: weakref.ref[Storage], users: int) -> Stored:
    """Returns the storage unless it has died, or has been shared since it was listed."""
    storage = reference()
    return [(storage, users)] if storage is not None and _is_free_to_move(storage, users) else []


def _is_free_to_move(storage: Storage, users: int) -> bool:
    """NumPy or a mapped checkpoint may own an unresizable storage, so it moves only if unshared."""
    if storage.device.type == "cpu" and storage.is_shared():
        return False
    return bool(home_of(storage)) or storage.resizable() or not has_other_users(storage, users)


def _state_of(reference: weakref.ref[Optimizer], group: int, positions: slice | None) -> Stored:
    if (optimizer := reference()) is None:
        return []
    if positions is None:
        tables = [
            own
            for each in (optimizer, *optimizers.inside(optimizer))
            for own in each.state.values()
        ]
    else:
        parameters = (own["params"][positions] for own in optimizer.param_groups[group : group + 1])
        tables = [optimizer.state.get(each, {}) for own in parameters for each in own]
    storages = storages_of(filter(optimizers.is_movable, private.tensors_in(tables)))
    return [(each, 1) for each in storages if _is_free_to_move(each, 1)]


class _Lister:
    def __init__(self, device: torch.device, tick: float) -> None:
        self.found = Inventory()
        self._device, self._tick = device, tick
        self._residents: dict[int, tuple[int, int]] = {}
        """Each weight's index in the core's `Movables` and its size, by its storage's id."""

    def add_weights(self, model: torch.nn.Module, is_supposed: bool) -> None:
        parts: dict[Storage, tuple[str, list[torch.Tensor]]] = {}
        for name, weight in model.named_parameters():
            for part in () if torch.nn.parameter.is_lazy(weight) else _ops.dense_parts(weight):
                parts.setdefault(part.untyped_storage(), (name, []))[1].append(part)
        for storage, (name, users) in parts.items():
            size, is_here = storage.nbytes(), storage.device == self._device
            if not is_here or size < _core.LEAST_MOVED_BYTES or distinct_bytes(users) < size:
                continue
            if not is_supposed and not _is_free_to_move(storage, len(users)):
                self.found.aliased.append(name)
                continue
            self._residents[id(storage)] = (
                self.found.core.add_resident(name, id(storage), size),
                size,
            )
            self.found.weights.append(functools.partial(_living, weakref.ref(storage), len(users)))
            self.found.weight_bytes += size
            self.found.largest_weight_bytes = max(self.found.largest_weight_bytes, size)

    def _add_update(
        self, weights: Sequence[torch.Tensor], size: Footprint, stored: Callable[[], Stored]
    ) -> int:
        found, keys = self.found, dict.fromkeys(map(id, storages_of(weights)))
        residents = [self._residents[key] for key in keys if key in self._residents]
        if size.movable_bytes:
            position = found.core.add_resident("optimizer state", 0, size.movable_bytes)
            residents.append((position, size.movable_bytes))
            found.states.append(stored)
            found.state_bytes += size.movable_bytes
        most = size.workspace + sum(own for _, own in residents)
        found.needs += Footprint(size.state_bytes - size.movable_bytes, most)
        seconds = size.seconds(self._device, self._tick)
        return found.core.add_update([at for at, _ in residents], seconds, size.workspace)

    def add_optimizer(
        self, optimizer: Optimizer, weights: Sequence[torch.Tensor], stepping: Stepping
    ) -> None:
        reference = weakref.ref(optimizer)
        if not optimizers.steps_by_group(optimizer):
            stored = functools.partial(_state_of, reference, 0, None)
            update = self._add_update(weights, stepping.size(optimizer, weights), stored)
            self.found.whole |= dict.fromkeys(
                map(id, (optimizer, *optimizers.inside(optimizer))), update
            )
            return
        sizes = {id(each): _ops.bytes_of(each) for each in weights}
        groups = [group["params"] for group in optimizer.param_groups]
        cuts = _core.update_chunks(
            [[sizes.get(id(each), 0) for each in group] for group in groups],
            _core.LEAST_MOVED_BYTES,
        )
        footprints: dict[Any, Footprint] = {}
        chunks = self.found.chunks[id(optimizer)] = []
        for number, group in enumerate(groups):
            for run in itertools.starmap(slice, cuts[number]):
                own = [each for each in group[run] if id(each) in sizes]
                key = number, *((each.shape, each.dtype, each.stride()) for each in own)
                if key not in footprints:
                    footprints[key] = stepping.size(optimizer, own)
                stored = functools.partial(_state_of, reference, number, run)
                chunks.append(Chunk(self._add_update(own, footprints[key], stored), number, run))


def take_inventory(
    model: torch.nn.Module,
    device: torch.device,
    stepping: Stepping,
    trained: Sequence[torch.Tensor],
    tick: float,
    *,
    is_supposed: bool = False,
) -> Inventory:
    """Lists what can move. If `trained` is empty, optimizer state is left out.

    `is_supposed` asks what would move if the step offloaded. That is asked during a step, whose own
    views make a weight look shared, so sharing is ignored.
    """
    lister = _Lister(device, tick)
    lister.add_weights(model, is_supposed)
    for optimizer, weights in stepping.shares(trained) if trained else ():
        lister.add_optimizer(optimizer, weights, stepping)
    return lister.found
