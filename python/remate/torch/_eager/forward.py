"""Writes the tape while the user's forward pass runs, and frees what the plan will not keep."""

import functools
import weakref
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch

from remate._errors import UnsupportedError
from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._eager.costs import Costs, results_of
from remate.torch._eager.tape import Call, Cell, Tape, View, map_arguments
from remate.torch._layout import Layout
from remate.torch._memory import devices


@dataclass(eq=False, slots=True)
class _Entry:
    """A storage that the user's code can still reach."""

    cell: Cell
    is_outside: bool = False
    is_read: bool = False
    is_changing: bool = False
    """It is from outside and forward writes to it, so another pass will too."""
    is_opaque: bool = False
    """Made in a custom Function, whose kernels may write to it unseen."""
    tensors: list[weakref.ref[torch.Tensor]] = field(default_factory=list)


class ForwardRecorder(private.TorchDispatchMode):
    def __init__(
        self, costs: Costs, device: torch.device, wanted: Container[int], room: int
    ) -> None:
        """It keeps the cells with `wanted` marks while all that it holds fits in `room`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape = Tape()
        self.layers = [""]
        self.layer_of_backward: dict[int, str] = {}
        self.pauses = 0
        self.mark = 0
        self._costs, self._device, self._wanted, self._room = costs, device, wanted, room
        self._segment = 0
        self._entries: dict[int, _Entry] = {}
        self._loose: dict[int, Cell] = {}  # those among the entries that can be made again
        self._loose_bytes = 0
        self._kept: list[Cell] = []
        self._kept_bytes = 0

    def _entry(self, tensor: torch.Tensor) -> _Entry:
        if not _ops.is_dense(tensor) or tensor.is_neg():
            kind = type(tensor).__name__ if tensor.layout == torch.strided else "sparse tensor"
            raise UnsupportedError(
                f"Remate plans dense tensors, and {self.layers[-1] or 'the model'} uses a {kind}"
            )
        key = private.storage_id(tensor)
        if key not in self._entries:
            storage = tensor.untyped_storage()
            self._entries[key] = _Entry(Cell(storage.nbytes(), storage), is_outside=True)
            self._entries[key].cell.watch(tensor)
            # Any other may get a gradient history that leads back here, and so never be freed.
            is_weight = isinstance(tensor, torch.nn.Parameter)
            self.tape.outside.append(tensor if is_weight else tensor.detach())
        return self._entries[key]

    def _view(self, tensor: torch.Tensor) -> View:
        offset = int(tensor.storage_offset())
        return View(self._entry(tensor).cell, Layout.of(tensor), offset, tensor.is_conj())

    def save(self, tensor: torch.Tensor) -> View:
        """What autograd holds in place of the tensor."""
        entry = self._entry(tensor)
        entry.is_read = True
        if entry.is_opaque:
            self._pin(entry.cell)
        if entry.is_changing:
            entry.cell.watch(tensor.detach())
        return self._view(tensor)

    def _pin(self, cell: Cell) -> None:
        if cell.producer is not None and cell.storage is not None:
            cell.producer = None
            del self._loose[private.id_of(cell.storage)]
            self._loose_bytes -= cell.bytes
            self.tape.pinned_bytes += cell.bytes

    def cross_border(self) -> None:
        """A sharded module's weights are there for its own backward only: no repeat may cross."""
        self._release_unused()
        for cell in list(self._loose.values()):
            self._pin(cell)
        self._segment += 1

    def _retire(self, cell: Cell, storage: torch.UntypedStorage | None) -> None:
        self._loose_bytes -= cell.bytes
        cell.storage = storage
        if storage is not None:
            self._kept.append(cell)
            self._kept_bytes += cell.bytes

    def _release_unused(self) -> None:
        for key in [key for key in self._loose if private.is_ours_alone(key)]:
            cell = self._loose.pop(key)
            del self._entries[key]
            self._retire(cell, cell.storage if cell.mark in self._wanted else None)

    def make_room(self, size: int) -> None:
        """Backward then starts by running forward again."""
        held = self._loose_bytes + self._kept_bytes + self.tape.pinned_bytes
        if held + size > self._room:
            for cell in self._kept:
                cell.storage = None
            self._kept, self._kept_bytes, self._wanted = [], 0, ()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.pauses or op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        self._release_unused()
        self.layer_of_backward.setdefault(private.next_backward_number() - 1, self.layers[-1])
        if _ops.only_views(op):
            self._entry(args[0])  # now, since the view has yet to get its base's version
            result = op(*args, **kwargs)
        else:
            result = self._record(op, args, kwargs)
        for tensor in results_of(result):
            if isinstance(tensor, torch.Tensor):
                self._entry(tensor).tensors.append(weakref.ref(tensor))
        return result

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        layer, kind = self.layers[-1], _ops.kind_of(op)
        tensors: list[torch.Tensor] = []
        map_arguments(torch.Tensor, tensors.append, [*args, *kwargs.values()])
        effects = _ops.effects_of(op, args, kwargs)
        if _ops.is_collective(op):
            effects.writes = tensors
        arguments = map_arguments(torch.Tensor, self._view, [*args, *kwargs.values()])
        call = Call(kind, op, arguments, list(kwargs), layer, self._segment)
        call.inputs = list(dict.fromkeys(self._entry(tensor).cell for tensor in tensors))
        if effects.draws:
            device = tensors[0].device if tensors else kwargs.get("device") or torch.device("cpu")
            generator = effects.generator or devices.generator(device)
            call.random = generator, generator.clone_state()

        may_repeat = self._note_reads(op, call, tensors, effects)
        written = list(dict.fromkeys(map(self._entry, effects.writes)))
        may_repeat &= all(entry.cell.producer is not None for entry in written)
        self.mark = hash((self.mark, op))
        for entry in written:
            old = entry.cell
            call.writes[old] = self._overwrite(entry, len(call.writes))
        for entry in map(self._entry, effects.statistics):
            call.statistics.append(entry.cell)
            if entry.is_read and not entry.is_changing:
                self._overwrite(entry, 0)
            entry.is_changing = True

        run = functools.partial(op, *args, **kwargs)
        guard = self.make_room if self._kept else None
        result = (
            run()
            if _ops.is_collective(op)
            else self._costs.run_call(call, run, self._device, guard)
        )
        self._add_outputs(call, result)
        if kind in _ops.FILLERS:
            call.function, call.inputs, call.keywords = _ops.filled, [], []
            call.arguments = [Layout.of(result), _ops.FILLERS[kind]]
        peak = self._loose_bytes + call.workspace
        self.tape.forward_peak = max(self.tape.forward_peak, peak)
        self.tape.calls.append(call)
        if not may_repeat or _ops.is_decision(op, results_of(result)):
            for cell in call.made:
                self._pin(cell)
        return result

    def _note_reads(
        self, op: Any, call: Call, tensors: list[torch.Tensor], effects: _ops.Effects
    ) -> bool:
        """Whether the call would find the same inputs later."""
        may_repeat = not _ops.is_collective(op)
        changed = set(map(id, effects.writes + effects.statistics))
        for tensor in tensors:
            entry = self._entry(tensor)
            selects = private.has_dynamic_shape(op) and tensor.dtype == torch.bool
            if selects or (entry.is_opaque and not private.is_in_custom_function()):
                self._pin(entry.cell)
            if id(tensor) not in changed and call.kind not in _ops.FILLERS:
                entry.is_read = True
                may_repeat &= not entry.is_changing
        return may_repeat

    def _overwrite(self, entry: _Entry, number: int) -> Cell:
        """Give the storage to a new cell. The old one gets a copy if it may be needed."""
        old = entry.cell
        storage = old.storage
        assert storage is not None
        new = entry.cell = Cell(old.bytes, storage, mark=hash((self.mark, -2 - number)))
        if old.producer is not None:
            if old.mark in self._wanted:
                self.make_room(old.bytes)
            self._retire(old, storage.clone() if old.mark in self._wanted else None)
            self._add_loose(entry)
        elif entry.is_read and not entry.is_changing:
            self.make_room(old.bytes)
            old.storage, old.watched = storage.clone(), None
            self.tape.pinned_bytes += old.bytes
        else:
            old.watched = old.watched if entry.is_changing else None
        entry.is_read, entry.is_changing = False, entry.is_outside
        return new

    def _add_loose(self, entry: _Entry) -> None:
        cell = entry.cell
        assert cell.storage is not None
        cell.producer = len(self.tape.calls)
        entry.is_opaque = private.is_in_custom_function()
        self._entries[private.id_of(cell.storage)] = entry
        self._loose[private.id_of(cell.storage)] = cell
        self._loose_bytes += cell.bytes

    def _add_outputs(self, call: Call, result: Any) -> None:
        for cell in call.writes.values():
            assert cell.storage is not None
            grown = cell.storage.nbytes() - cell.bytes  # an `out=` argument may be resized
            if grown:
                self._pin(cell)
                cell.bytes += grown
                self.tape.pinned_bytes += grown
        for position, tensor in enumerate(results_of(result)):
            is_tensor = isinstance(tensor, torch.Tensor) and _ops.is_dense(tensor)
            if is_tensor and private.storage_id(tensor) not in self._entries:
                storage = tensor.untyped_storage()
                cell = Cell(storage.nbytes(), storage, mark=hash((self.mark, position)))
                call.outputs[position] = cell
                self._add_loose(_Entry(cell))

    def finish(self) -> list[torch.Tensor]:
        """Returns the tensors that outlive the pass. The caller holds them, so they are pinned."""
        self._release_unused()
        self.tape.output_bytes = self._loose_bytes
        alive = []
        for entry in self._entries.values():
            tensors = [tensor for each in entry.tensors if (tensor := each()) is not None]
            alive += tensors
            if not entry.is_outside:
                entry.cell.producer = None
                if tensors:
                    entry.cell.watch(tensors[0].detach())
        self._entries, self._loose = {}, {}
        return alive
