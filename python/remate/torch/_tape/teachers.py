"""Counts the calls that serve a step without building a graph, such as a teacher model's.

They run as they would without Remate, and their peak is measured once for each size of input.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from remate._batches import batch_size_of
from remate.torch import _ops
from remate.torch._compat import modes, private
from remate.torch._measure import meter
from remate.torch._tape.cleanup import Cleanup
from remate.torch._tape.tape import Pass, Tape

if TYPE_CHECKING:
    from remate.torch._tape.engine import TapeEngine

_MOST_READINGS = 4  # between two backwards, since generation has new sizes in every call
_MOST_SIZES = 32
_ALL_THE_ROOM = 2**60


@dataclass
class SideCall:
    """A module's call that builds no graph, and that may turn out to serve a training step."""

    module: weakref.ref[torch.nn.Module]
    inputs: list[tuple[weakref.ref[torch.UntypedStorage], int, int]]
    """Each input's storage, with the offset and the length of its bytes there."""
    batch_size: int | None
    looks_like_teacher: bool
    """False for what looks like evaluation: a module with trainable weights in `eval()` mode."""
    during: weakref.ref[Pass] | None
    storages: list[weakref.ref[torch.UntypedStorage]] = field(default_factory=list)
    peak_bytes: int = 0

    def touch(self, values: Any) -> None:
        with modes.without_function_modes():
            parts = [part for each in private.tensors_in(values) for part in _ops.dense_parts(each)]
            self.storages += [weakref.ref(each.untyped_storage()) for each in parts]

    def unread_inputs(self, tape: Tape) -> list[torch.Tensor]:
        """Returns byte views of the inputs that still exist and that the tape has not counted."""
        found = []
        for reference, start, size in self.inputs:
            if (storage := reference()) is not None and tape.counted_bytes(storage) < size:
                stand_in = torch.empty(0, dtype=torch.uint8, device=storage.device)
                found.append(stand_in.set_(storage, start, (size,), (1,)))
        return found

    def shares_with(self, tape: Tape) -> bool:
        """Whether the step has read one of this call's inputs or outputs."""
        storages = (each() for each in self.storages)
        return any(each is not None and tape.counted_bytes(each) for each in storages)


class Teachers:
    def __init__(self) -> None:
        self.peak_bytes = 0
        """The highest peak of a call that served a step, but ran before the step began."""
        self._calls: dict[int, SideCall] = {}
        self._peaks: dict[int, list[tuple[list[int], int]]] = {}
        self._readings = 0

    def begin(
        self,
        engine: TapeEngine,
        tape: Tape | None,
        module: torch.nn.Module,
        inputs: Any,
        undo: Cleanup,
    ) -> SideCall:
        """Notes a call of `module` as it starts. `tape` is the open step's, if there is one."""
        with modes.suspended():
            tensors = private.tensors_in(inputs)
            shapes = [each.shape for each in tensors if not each.is_nested]
            call = SideCall(
                weakref.ref(module),
                [_place_of(each) for each in tensors if _ops.is_plain(each)],
                batch_size_of(shapes),
                module.training or not any(each.requires_grad for each in module.parameters()),
                None if tape is None else weakref.ref(tape.pending[-1]),
            )
            call.touch(tensors)
            self._calls = {key: each for key, each in self._calls.items() if each.module()}
            self._calls[id(module)] = call
            if tape is not None or _is_known(engine, module):
                sizes = [size for shape in shapes for size in shape]
                self._measure(call, sizes, engine.survey.device_for(tensors), tape, undo)
        return call

    def _measure(
        self,
        call: SideCall,
        sizes: list[int],
        device: torch.device,
        tape: Tape | None,
        undo: Cleanup,
    ) -> None:
        known = self._peaks.setdefault(id(call.module()), [])
        bounds = [peak for limits, peak in known if _is_within(sizes, limits)]
        reader = meter.meter_for(device)
        if bounds or self._readings == _MOST_READINGS or not reader.can_read_here:
            call.peak_bytes = min(bounds, default=0)
            if tape is not None:
                tape.engine.recorder(tape, "loss").allow(call.peak_bytes)
            return
        self._readings += 1
        if tape is not None:
            tape.make_room(_ALL_THE_ROOM)
        level = tape.level if tape is not None else 0

        def finish() -> None:
            call.peak_bytes = reading.peak_bytes
            known[:] = [*known[-_MOST_SIZES:], (sizes, reading.peak_bytes)]
            if tape is not None and not tape.is_abandoned:
                with modes.suspended():
                    tape.engine.recorder(tape, "loss").allow(call.peak_bytes + level - tape.level)

        undo.callback(finish)
        reading = undo.enter_context(reader.read())

    def take(self, engine: TapeEngine, tape: Tape) -> list[SideCall]:
        """Returns the calls since the last backward that may have served this step."""
        if not tape.passes:
            return []
        calls, self._calls, self._readings = self._calls, {}, 0
        found = []
        for call in calls.values():
            if (module := call.module()) is None:
                continue
            is_alike = call.batch_size == batch_size_of(tape.batch_shapes)
            is_likely = is_alike and call.looks_like_teacher and _is_known(engine, module)
            if call.during is not None or is_likely or call.shares_with(tape):
                found.append(call)
        for call in found:
            if call.during is None:
                self.peak_bytes = max(self.peak_bytes, call.peak_bytes)
            tape.meet(call.unread_inputs(tape), tape.passes[-1])
        return found


def adopt(calls: Sequence[SideCall], tape: Tape, passes: Sequence[Pass]) -> None:
    """Counts the called modules' weights from now on, unless their pass had no backward."""
    engine = tape.engine
    for call in calls:
        module = call.module()
        if module is None or (call.during is not None and call.during() not in passes):
            continue
        if not _is_known(engine, module) and not tape.knows([*module.parameters()]):
            engine.loop.add_teacher(module)


def _place_of(tensor: torch.Tensor) -> tuple[weakref.ref[torch.UntypedStorage], int, int]:
    storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
    return weakref.ref(storage), start, min(tensor.nbytes, storage.nbytes() - start)


def _is_known(engine: TapeEngine, module: torch.nn.Module) -> bool:
    return weakref.ref(module) in engine.survey.modules or module in engine.loop.teachers


def _is_within(sizes: Sequence[int], limits: Sequence[int]) -> bool:
    return len(sizes) == len(limits) and all(map(int.__le__, sizes, limits))
