"""Opens a limited model's steps, and plans each one when its backward is called."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from remate import _core
from remate._batches import batch_size_of
from remate._errors import BudgetError, UnsupportedError
from remate.torch import _advice, _ops
from remate.torch._compat import distributed, private
from remate.torch._memory import devices
from remate.torch._memory.loop import Company, Loop
from remate.torch._planning import distinct_bytes
from remate.torch._tape import node_costs
from remate.torch._tape.backward import Backward, Walk
from remate.torch._tape.cells import Cell
from remate.torch._tape.costs import Costs
from remate.torch._tape.recorder import Experience, Recorder, parts_of
from remate.torch._tape.repeat import changed_input, is_intact
from remate.torch._tape.replay import Replay
from remate.torch._tape.request import Request
from remate.torch._tape.schedule import Frame, Schedule, TapeGraph
from remate.torch._tape.storages import Allowance, Residents, Storages
from remate.torch._tape.tape import Pass, Tape

_MOST_PATHS = 8
_MOST_SITUATIONS = 1024
_ALONE = Company(has_gradients=False, passes=0)


@dataclass
class _Habit:
    """What the latest plans for one size of batch kept."""

    marks: dict[int, set[int]] = field(default_factory=dict)
    """By the last mark of each path through the code."""
    keeps_all: bool = False
    budget_bytes: int = 0


@dataclass(frozen=True)
class _Forward:
    """The memory of the user's forward as it ran, above what is still held at backward."""

    levels: list[tuple[int, int]]
    carried_bytes: int
    """What the loop holds during the next forward only: these outputs and this batch."""
    peak_bytes: int
    """With all that it kept, which an earlier plan chose."""

    def workspace(self, kept: Iterable[Cell]) -> int:
        """The most that it takes beside these cells, if it keeps them."""
        waiting = sorted(kept, key=lambda cell: cell.retired_at, reverse=True)
        to_come, peak = sum(cell.bytes for cell in waiting), 0
        for clock, level in self.levels:
            while waiting and waiting[-1].retired_at <= clock:
                to_come -= waiting.pop().bytes
            peak = max(peak, level - to_come)
        return peak + self.carried_bytes


def _gradient_bytes(tensors: Iterable[torch.Tensor]) -> int:
    gradients = {id(each): each.grad for each in tensors if each.is_leaf and each.grad is not None}
    return sum(_ops.bytes_of(private.local_part(each)) for each in gradients.values())


class TapeEngine:
    def __init__(self, loop: Loop, on_backward: Callable[[], None] = lambda: None) -> None:
        """`on_backward` is called when a backward has its plan."""
        self.loop, self._on_backward = loop, on_backward
        self.layer_names: dict[weakref.ref[torch.nn.Module], str] = {}
        self._sketch: tuple[_core.Graph, torch.device] | None = None
        """Of the first pass, with no loss and nothing probed, until a backward has been planned."""
        self._costs, self._experience = Costs(), Experience()
        self._habits: dict[Hashable, _Habit] = {}
        self._latest = _Habit()
        self._situation: Hashable = None
        self._batch_size: int | None = None
        self._previous: list[tuple[weakref.ref[torch.UntypedStorage], int]] = []
        self._graphless_peak = 0
        self._large_outputs: dict[str, int] | None = None

    @property
    def latest(self) -> tuple[_core.Plan, _core.Graph] | None:
        if self._sketch is not None and self.loop.latest is None:
            self.loop.latest = self.loop.planner.estimate(*self._sketch), self._sketch[0]
        return self.loop.latest

    def name_layers(self) -> None:
        modules = self.loop.model.named_modules()
        self.layer_names = {weakref.ref(module): name for name, module in modules}

    def recorder(self, tape: Tape, owner: Pass | None = None) -> Recorder:
        owner = owner or (tape.pending or [tape.add_pass()])[-1]
        return Recorder(tape, owner, self._costs, self._experience)

    def begin_call(self, tape: Tape | None, inputs: Sequence[torch.Tensor]) -> Recorder:
        """For a call of the model or of a part of it."""
        batch = parts_of(inputs)
        if tape is not None and not tape.storages.is_resting and tape.has_made(batch):
            recorder = self.recorder(tape)
        else:
            recorder = self._begin_pass(tape, batch)
        for tensor in batch:
            recorder.tape.storages.meet(tensor, recorder.owner)
        return recorder

    def _begin_pass(self, tape: Tape | None, batch: Sequence[torch.Tensor]) -> Recorder:
        loop, model = self.loop, self.loop.model
        device = devices.training_device([*batch, *model.parameters()])
        is_first = tape is None or not tape.is_open
        if tape is None:
            tape = Tape(self, Storages(self._experience.suspect_sites), device)
        else:
            tape.storages.forget_past()
            tape.storages.settle()
        tape.is_wrapped = loop.note_wrapper()
        gradient_bytes = _gradient_bytes(model.parameters())
        if is_first:
            self._open_step(tape, batch, gradient_bytes)
        owner = tape.add_pass()
        owner.gradient_bytes = gradient_bytes
        return self.recorder(tape, owner)

    def _open_step(self, tape: Tape, batch: Sequence[torch.Tensor], gradient_bytes: int) -> None:
        loop, model, storages = self.loop, self.loop.model, tape.storages
        around = loop.surroundings(_ALONE, ())
        buffers = {private.storage_id(each) for each in parts_of(list(model.buffers()))}
        weights = set(map(private.storage_id, parts_of(around.held))) - buffers
        storages.residents = Residents(weights, buffers, distributed.has_shards(model))
        storages.is_resting, tape.mark = False, 0

        self._situation = tuple(each.shape for each in batch), gradient_bytes > 0, model.training
        self._batch_size = batch_size_of(each.shape for each in batch)
        habit = self._habits.get(self._situation, self._latest)
        room = habit.budget_bytes - distinct_bytes(around.held) - gradient_bytes
        room -= sum(around.set_aside.values()) + devices.overhead_bytes(tape.device)
        room -= loop.fetched_batches() * distinct_bytes(batch)
        # The loop's variables may still hold the previous batch and outputs.
        counted = {entry.key() for entry in storages} | {each.untyped_storage() for each in batch}
        room -= sum(size for key, size in self._previous if key() not in counted | {None})
        storages.allowance = Allowance(room, set().union(*habit.marks.values()), habit.keeps_all)

    def end_call(self, recorder: Recorder, outputs: Any) -> None:
        tape, owner, tensors = recorder.tape, recorder.owner, private.tensors_in(outputs)
        tape.hand_over(tensors, owner)
        tape.storages.advance()
        roots = [each for each in tensors if each.grad_fn is not None]
        if not roots and not owner.saved:  # so the pass dies here, as a frozen encoder's does
            peak = max((level for _, level in owner.levels), default=0)
            self._graphless_peak = max(self._graphless_peak, peak)
        if roots and self._large_outputs is None:
            self._large_outputs = _advice.output_sizes(outputs)
            self._draw_sketch(tape, [each for each in roots if each.dim() == 0] or roots)

    def _draw_sketch(self, tape: Tape, roots: Sequence[torch.Tensor]) -> None:
        request = Request([(each.grad_fn, each.output_nr) for each in roots])
        walk = self._walk(tape, request, ())
        if walk.passes and (saved := walk.find_saved()):
            backward, forward = walk.stages(saved, node_costs.sketch), self._forward(tape, walk)
            graph = self._graph(tape, backward, forward, request)[0]
            self._sketch = graph.build(forward.workspace(graph.saved)), tape.device

    def _walk(self, tape: Tape, request: Request, other_tapes: Iterable[Tape]) -> Walk:
        return Walk(tape, request, set(map(id, self.loop.model.parameters())), other_tapes)

    def plan_backward(
        self, tape: Tape, request: Request, other_tapes: Iterable[Tape]
    ) -> Replay | None:
        """None if there is nothing to plan. A refusal puts buffers and random state back."""
        walk = self._walk(tape, request, other_tapes)
        if not walk.passes:
            return None
        try:
            if request.refusal:
                raise UnsupportedError(request.refusal)
            return self._plan_walk(tape, request, walk)
        except (BudgetError, UnsupportedError):
            for owner in reversed(tape.passes[tape.passes.index(walk.passes[0]) :]):
                if owner.undo:
                    owner.undo.apply()
            tape.abandon()
            raise

    def _plan_walk(self, tape: Tape, request: Request, walk: Walk) -> Replay | None:
        storages = tape.storages
        saved = walk.find_saved()
        if saved is None:
            return None
        storages.settle()
        in_hand = {entry.cell: entry.storage for entry in storages if entry.owner is not None}
        for cell, storage in in_hand.items():
            cell.storage = storage
        forward = self._forward(tape, walk)
        prober = node_costs.NodeProber(self._costs, tape, forward.workspace(()))
        backward = walk.stages(saved, prober)
        graph, own_bytes = self._graph(tape, backward, forward, request)
        for call in graph.calls:
            if not all(is_intact(cell) for cell in call.inputs if cell.producer is None):
                raise changed_input(call)

        best, usable = self._plan(tape, graph, forward, own_bytes + storages.kept.bytes)
        self._learn(tape, best, graph)
        shown = graph.with_forward(usable, forward.peak_bytes + forward.carried_bytes)
        self.loop.latest, self._sketch = shown, None
        for line in _advice.pinned_outputs(self._large_outputs or {}, usable.plan):
            self.loop.planner.say_once(line)
        self._large_outputs, self._graphless_peak = {}, 0
        self._on_backward()
        return Replay(tape, walk.passes, backward.stages, usable, set(in_hand))

    def _carried(self, tape: Tape) -> list[tuple[weakref.ref[torch.UntypedStorage], int]]:
        entries = [entry for entry in tape.storages if not entry.is_weight]
        return [
            (each.key, each.cell.bytes if each.owner else each.outside_bytes) for each in entries
        ]

    def _forward(self, tape: Tape, walk: Walk) -> _Forward:
        passes = tape.passes[tape.passes.index(walk.passes[0]) :]
        held = tape.storages.level + _gradient_bytes(self.loop.model.parameters())
        levels = [(0, self._graphless_peak + passes[0].gradient_bytes - held)]
        levels += sorted(
            (clock, level + owner.gradient_bytes - held)
            for owner in passes
            for clock, level in owner.levels
        )
        peak = max(owner.peak_bytes + owner.gradient_bytes for owner in passes) - held
        return _Forward(levels, sum(size for _, size in self._carried(tape)), peak)

    def _graph(
        self, tape: Tape, backward: Backward, forward: _Forward, request: Request
    ) -> tuple[TapeGraph, int]:
        """The graph, and the bytes of its residents that exist already."""
        loop, storages = self.loop, tape.storages
        weights, leaves = list(loop.model.parameters()), backward.leaves
        if storages.residents.is_sharded:  # FSDP's gradients are among the surroundings
            weights, leaves, backward = [], [], replace(backward, lasting=[])
        around = loop.surroundings(_ALONE, leaves)
        gradient_bytes = _gradient_bytes([*weights, *leaves])
        if any(stage.name == node_costs.REENTRANT for stage in backward.stages):
            planned = set(map(id, leaves))  # its inner backward makes gradients out of sight
            unseen = (each for each in weights if each.grad is None and id(each) not in planned)
            gradient_bytes += sum(each.nbytes for each in unseen if each.requires_grad)
        held_ids = set(map(private.storage_id, parts_of(around.held)))
        made = [entry for entry in storages if entry.owner is not None]
        batch_bytes = sum(entry.outside_bytes for entry in storages if not entry.is_weight)
        existing = {
            "weights and batch": distinct_bytes(around.held) + storages.outside_bytes,
            "outputs": sum(e.cell.bytes for e in made if private.id_of(e.storage) not in held_ids),
            "tensors that cannot be recomputed": storages.pinned.bytes,
            "output gradients": request.given_bytes,
        }
        retained = itertools.chain.from_iterable(p.retained_bytes.values() for p in tape.pending)
        residents = {
            **existing,
            "the next batch": loop.fetched_batches() * batch_bytes,
            "retained gradients": sum(retained),
            "bookkeeping": devices.overhead_bytes(tape.device),
            **around.set_aside,
        }
        residents["earlier gradients"] += gradient_bytes
        frame = Frame(
            type(loop.model).__name__, residents, forward.workspace(()), around.step_workspace
        )
        graph = TapeGraph(backward, {entry.cell for entry in made}, frame)
        return graph, around.owned_bytes + sum(existing.values())

    def _plan(
        self, tape: Tape, source: TapeGraph, forward: _Forward, own_bytes: int
    ) -> tuple[Schedule, Schedule]:
        """The best schedule, and the one to follow with the cells that are at hand."""
        planner = self.loop.planner
        orders = source.orders_by_segment() if tape.storages.residents.is_sharded else None

        def plan(workspace: int, orders: list[list[int]] | None, is_revision: bool) -> Schedule:
            graph = source.build(workspace)
            found = planner.plan_graph(
                graph,
                tape.device,
                own_bytes,
                batch_size=self._batch_size,
                orders=orders,
                is_revision=is_revision,
            )
            return source.schedule(found, graph, workspace)

        most = forward.workspace(())
        try:
            # What forward takes depends on what it keeps. The first guess is right if it keeps all.
            guess = forward.workspace(source.saved)
            best = plan(guess, orders, is_revision=False)
            for is_last in (False, True):
                if (actual := forward.workspace(best.kept)) <= guess:
                    break
                if actual - guess <= source.room_at_cut(best.plan):
                    graph = source.build(actual)
                    best = replace(
                        best, plan=_core.follow(graph, best.plan), graph=graph, cut_workspace=actual
                    )
                    break
                guess = most if is_last else actual
                best = plan(guess, orders, is_revision=True)
        except BudgetError:
            if guess == most:
                raise
            best = plan(most, orders, is_revision=False)  # its error names a budget that will work
        if orders and not best.is_ready:  # the weights are not there to run forward again
            return best, plan(most, orders[-1:], is_revision=True)
        return best, best

    def _learn(self, tape: Tape, schedule: Schedule, graph: TapeGraph) -> None:
        if len(self._habits) > _MOST_SITUATIONS:
            self._habits.clear()
        habit = self._latest = self._habits.setdefault(self._situation, _Habit())
        habit.marks.pop(tape.mark, None)
        habit.marks[tape.mark] = {cell.mark for cell in schedule.kept}
        if len(habit.marks) > _MOST_PATHS:
            del habit.marks[next(iter(habit.marks))]
        habit.keeps_all = schedule.kept == graph.saved
        habit.budget_bytes = schedule.plan.budget_bytes
        self._previous = self._carried(tape)
