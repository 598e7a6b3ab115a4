"""Makes the saved tensors of one pass again, while autograd runs its backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remate._errors import UnsupportedError
from remate.torch._compat import private
from remate.torch._eager.backward import Saved
from remate.torch._eager.costs import results_of, stand_ins
from remate.torch._eager.schedule import Action, Schedule
from remate.torch._eager.tape import Call, Cell, Tape, View, map_arguments
from remate.torch._memory.exhaustion import explaining
from remate.torch._memory.loop import refuse_double_backward


def unpack(saved: Saved) -> torch.Tensor:
    view = saved.view
    if view in stand_ins:
        return stand_ins[view]
    if view.cell.storage is None:
        raise UnsupportedError(
            "a saved tensor was read outside the model's backward pass: Remate cannot plan a "
            "gradient that is taken inside forward"
        )
    view.cell.check_unchanged()
    return view.on(view.cell.storage)


def _repeat(call: Call, dying: Sequence[Cell]) -> None:
    storages = {cell: cell.storage for cell in call.inputs}
    for cell in (*call.writes, *call.statistics):
        storage = storages[cell]
        if storage is not None and cell not in dying:
            storages[cell] = storage.clone()
    arguments = map_arguments(View, lambda view: view.on(storages[view.cell]), call.arguments)
    if call.random is None:
        result = call.invoke(arguments)
    else:
        generator, then = call.random
        now = generator.clone_state()
        generator.set_state(then.get_state())
        try:
            result = call.invoke(arguments)
        finally:
            generator.set_state(now.get_state())
    for old, new in call.writes.items():
        if new.producer is not None:
            new.storage = storages[old]
    for position, cell in call.outputs.items():
        if cell.producer is not None:
            cell.storage = results_of(result)[position].untyped_storage()


class EagerPass:
    """Only the hooks on autograd's nodes hold it, so it lives as long as they do."""

    def __init__(
        self, tape: Tape, schedule: Schedule, revise: Callable[["EagerPass"], Schedule]
    ) -> None:
        """`revise` gives the schedule for things as they stand when backward begins."""
        self.tape, self.schedule = tape, schedule
        self.is_finished = False
        self._revise = revise
        self._next: int | None = None  # the stage whose actions are due, once backward has begun
        tape.drop(schedule.kept if schedule.is_ready else ())

    def attach(self, nodes: Sequence[Any]) -> None:
        for number, node in enumerate(nodes):
            node.register_prehook(functools.partial(self._reach, number))

    def evict(self) -> None:
        """Free all that backward needs. If it comes after all, forward is run again."""
        self.tape.drop()
        self._next = None

    def _perform(self, actions: Sequence[Action]) -> None:
        if not actions:
            return
        with private.below_autograd(), explaining(self.schedule.plan):
            for call, frees in actions:
                if call is not None:
                    _repeat(call, frees)
                for cell in frees:
                    cell.storage = None

    def _begin(self) -> None:
        refuse_double_backward()
        for action in self.schedule.forward:
            for cell in action.call.inputs if action.call else ():
                if action.call and cell not in action.call.statistics:
                    cell.check_unchanged()
        self.schedule = self._revise(self)
        private.after_backward(functools.partial(self._end, private.backward_keeps_graph()))
        if self.schedule.is_ready:
            self.tape.drop(self.schedule.kept)
        else:
            self.tape.drop()
            self._perform(self.schedule.forward)

    def _reach(self, number: int, _gradients: Any) -> None:
        if self.is_finished:
            return  # autograd says what is wrong, if the node has lost its saved tensors
        if self._next is None or number < self._next:
            self._begin()
            self._next = 0
        for stage in range(self._next, number + 1):
            self._perform(self.schedule.before[stage])
        self._next = number + 1

    def _end(self, keeps_graph: bool) -> None:
        is_whole = self._next == len(self.schedule.before)
        self.evict()
        if is_whole and not keeps_graph:
            self.is_finished = True
            self.tape = Tape()
            self.schedule = Schedule(self.schedule.plan, self.schedule.graph, set(), [], [])
