"""Follows a schedule while autograd runs its backward."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from remate._errors import UnsupportedError
from remate.torch._compat import modes, private
from remate.torch._memory.loop import modified_in_place
from remate.torch._tape.backward import Stage
from remate.torch._tape.cells import Cell
from remate.torch._tape.repeat import held_storage, remake, repeat
from remate.torch._tape.schedule import Action, Schedule
from remate.torch._tape.tape import Pass, Saved, Tape


def abandoned() -> UnsupportedError:
    return UnsupportedError(
        "this backward belongs to a forward pass that was interrupted or refused: run forward again"
    )


def unpack(saved: Saved | torch.Tensor) -> torch.Tensor:
    if isinstance(saved, torch.Tensor):
        return saved
    if saved.stand_in is not None:
        return saved.stand_in
    if saved.watch is not None and saved.watch.has_changed:
        raise modified_in_place(saved.watch.shape)
    if saved.tape.is_abandoned:
        raise abandoned()
    with modes.unobserved():
        cell = saved.entry.cell
        storage = saved.entry.key() if cell.storage is None else cell.storage
        # No plan foresees a read by other code than backward's, as of `grad_fn._saved_result`.
        return saved.place.on(remake([cell])[cell] if storage is None else storage)


def _hold(made: dict[Cell, torch.UntypedStorage]) -> None:
    for cell, storage in made.items():
        if cell.storage is None:
            cell.storage = storage


class Replay:
    def __init__(
        self,
        tape: Tape,
        passes: Sequence[Pass],
        stages: Sequence[Stage],
        schedule: Schedule,
        in_hand: Collection[Cell],
    ) -> None:
        self.plan = schedule.plan
        self._tape, self._passes, self._stages, self._schedule = tape, passes, stages, schedule
        self._in_hand = in_hand
        self._next = 0
        self._handles: list[Any] = []

    def begin(self) -> None:
        schedule = self._schedule
        is_ready = schedule.is_ready
        for cell in self._tape.storages.kept.take_all():
            if not is_ready or cell not in schedule.kept:
                cell.storage = None
        if not is_ready:
            self._perform(schedule.forward)
        for number, stage in enumerate(self._stages):
            may_write = private.runs_foreign_code(stage.node)
            if schedule.before[number] or (may_write and schedule.read_again[number]):
                hook = functools.partial(self._reach, number)
                self._handles.append(stage.node.register_prehook(hook))

    def _perform(self, actions: Sequence[Action]) -> None:
        with modes.unobserved(), private.below_autograd():
            for call, frees in actions:
                if call is not None:
                    _hold(repeat(call, held_storage, frees))
                for cell in frees:
                    cell.storage = None

    def _reach(self, number: int, _gradients: Any) -> None:
        while self._next <= number:
            self._next += 1
            self._perform(self._schedule.before[self._next - 1])
        stage = self._stages[number]
        if private.runs_foreign_code(stage.node) and self._schedule.read_again[number]:
            self._lend_copies(stage, self._schedule.read_again[number])

    def _lend_copies(self, stage: Stage, cells: set[Cell]) -> None:
        """Some backward kernels leave their result in what they saved. Weights are spared."""
        entries = {each.entry for each in stage.saved if each.entry.cell in cells}
        with modes.unobserved():
            held = {each: each.cell.storage for each in entries if not each.is_weight}
            copies = {
                each: storage.clone() for each, storage in held.items() if storage is not None
            }
            for saved in stage.saved:
                if saved.entry in copies and not (saved.watch and saved.watch.has_changed):
                    saved.stand_in = saved.place.on(copies[saved.entry])

        def take_back(*_: Any) -> None:
            for saved in stage.saved:
                saved.stand_in = None

        self._handles.append(stage.node.register_hook(take_back))

    def end(self) -> None:
        """It lets go of everything, since a traceback may keep this object."""
        for handle in self._handles:
            handle.remove()
        for actions in (self._schedule.forward, *self._schedule.before):
            for cell in (cell for call, _ in actions if call for cell in call.made):
                cell.storage = None
        for owner in self._passes:
            owner.finish()
        storages = self._tape.storages
        storages.evict()
        for entry in storages:
            if entry.cell in self._in_hand and entry.key() is not None:
                storages.loosen(entry)
        storages.is_resting = True
        vars(self).clear()
