"""Records, plans and hands over each eager pass."""

import functools
import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from remate.torch._compat import distributed, private
from remate.torch._eager import hooks
from remate.torch._eager.backward import Saved, add_backward
from remate.torch._eager.costs import Costs
from remate.torch._eager.forward import ForwardRecorder
from remate.torch._eager.replay import EagerPass, unpack
from remate.torch._eager.schedule import Schedule, TapeGraph
from remate.torch._eager.tape import Tape
from remate.torch._memory import devices
from remate.torch._memory.loop import Company, CrossEntropy, Loop
from remate.torch._planning import distinct_bytes
from remate.torch._trace import dynamo

_MOST_PATHS = 8
_MOST_SITUATIONS = 1024


@dataclass
class _Habit:
    """What the latest plans for one size of batch kept."""

    marks: dict[int, set[int]] = field(default_factory=dict)
    """By the last mark of each path through the code."""
    output_bytes: int = 0
    budget_bytes: int = 0


class EagerEngine:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self._costs = Costs()
        self._habits: dict[Hashable, _Habit] = {}
        self._latest = _Habit()
        self._is_new = True

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        loop = self.loop
        if self._is_new:
            self._is_new = False
            gc.collect()  # Dynamo's error holds the caller's frames, and would keep its outputs
        batch = private.tensors_in((args, kwargs))
        device = devices.training_device([*batch, *loop.model.parameters()])
        company = loop.begin_pass(batch)
        situation = tuple(tensor.shape for tensor in batch), company, loop.model.training
        habit = self._habits.get(situation, self._latest)
        around = loop.surroundings(company, ())
        # The loop's variables still hold the previous batch and outputs.
        room = habit.budget_bytes - distinct_bytes([*around.held, *batch])
        room -= (1 + loop.fetched_batches()) * distinct_bytes(batch)
        room -= sum(around.set_aside.values()) + devices.overhead_bytes(device)
        room -= (1 + 2 * company.passes) * habit.output_bytes
        recorder = ForwardRecorder(self._costs, device, set().union(*habit.marks.values()), room)
        saved: weakref.WeakSet[Saved] = weakref.WeakSet()
        recording = weakref.ref(recorder)  # autograd keeps the hook for as long as what it packed

        def pack(tensor: torch.Tensor) -> Saved:
            view = recording().save(tensor)  # type: ignore[union-attr]
            saved.add(packed := Saved(view, private.next_backward_number() - 1))
            return packed

        first_number = private.next_backward_number()
        with (
            dynamo.running(),
            hooks.following(loop.model, recorder),
            private.without_checkpoints(loop.planner.note_checkpoints),
            torch.autograd.graph.saved_tensors_hooks(pack, unpack),
            recorder,
        ):
            outputs = function(*args, **kwargs)
        tape = recorder.tape
        nodes = add_backward(
            tape,
            recorder.finish(),
            private.tensors_in(outputs),
            first_number=first_number,
            saved=saved,
            layers=recorder.layer_of_backward,
            costs=self._costs,
            device=device,
            make_room=recorder.make_room,
        )
        if not nodes:
            return outputs

        ideal, schedule = self._plan(tape, batch, company)
        self._learn(situation, recorder.mark, tape, ideal)
        owner = EagerPass(tape, schedule, functools.partial(self._revise, company))
        owner.attach(nodes)
        loop.add_pass(owner)
        return outputs

    def _learn(self, situation: Hashable, path: int, tape: Tape, schedule: Schedule) -> None:
        if len(self._habits) > _MOST_SITUATIONS:
            self._habits.clear()
        habit = self._latest = self._habits.setdefault(situation, _Habit())
        habit.marks.pop(path, None)
        habit.marks[path] = {cell.mark for cell in schedule.kept}
        if len(habit.marks) > _MOST_PATHS:
            del habit.marks[next(iter(habit.marks))]
        habit.output_bytes, habit.budget_bytes = tape.output_bytes, schedule.plan.budget_bytes

    def _revise(self, planned_for: Company, owner: EagerPass) -> Schedule:
        company = self.loop.resume_pass(owner, ())
        if planned_for.covers(company) and (owner.schedule.is_ready or not self._is_sharded):
            return owner.schedule
        return self._plan(owner.tape, (), company)[1]

    @property
    def _is_sharded(self) -> bool:
        return distributed.has_shards(self.loop.model)

    def _graph(self, tape: Tape, device: torch.device, company: Company) -> tuple[TapeGraph, int]:
        """The graph, and the bytes of its residents that exist already."""
        loop = self.loop
        is_kept = company.keeps_gradients and not self._is_sharded
        leaves = [] if self._is_sharded else [leaf for leaf, _ in tape.leaf_gradients]
        around = loop.surroundings(company, leaves)
        # FSDP's gathered weights are among the surroundings.
        read = [each for each in tape.outside if not isinstance(each, torch.nn.Parameter)]
        read += [] if self._is_sharded else tape.outside
        held_bytes = distinct_bytes([*around.held, *read])
        batch_bytes = held_bytes - distinct_bytes(around.held)
        loss = CrossEntropy.on([view.layout for view in tape.tangents], loop.reserve)
        each_pass = batch_bytes + 2 * tape.output_bytes + tape.pinned_bytes
        residents = {
            "weights and batch": held_bytes,
            "outputs": tape.output_bytes,
            "tensors that cannot be recomputed": tape.pinned_bytes,
            "earlier passes": company.passes * each_pass,
            "the next batch": loop.fetched_batches() * batch_bytes,
            "labels": loss.label_bytes,
            "bookkeeping": devices.overhead_bytes(device),
            **around.set_aside,
        }
        tangent_bytes = sum(view.cell.bytes for view in tape.tangents)
        graph = TapeGraph(
            tape,
            type(loop.model).__name__,
            residents=residents,
            kept=[*tape.input_gradients, *(cell for _, cell in tape.leaf_gradients if is_kept)],
            loss_workspace=max(
                tape.forward_peak + batch_bytes, 3 * loss.copy_bytes - tangent_bytes
            ),
            step_workspace=around.step_workspace,
        )
        return graph, around.owned_bytes + held_bytes + tape.output_bytes + tape.pinned_bytes

    def _plan(
        self, tape: Tape, batch: Sequence[torch.Tensor], company: Company
    ) -> tuple[Schedule, Schedule]:
        """The best schedule, and the one to follow with the cells that are at hand."""
        loop = self.loop
        device = devices.training_device(tape.outside)
        graph, ours = self._graph(tape, device, company)
        orders = graph.orders_by_segment() if self._is_sharded else None
        plan = functools.partial(loop.planner.plan_graph, graph.graph, device, ours, batch=batch)
        best = usable = graph.schedule(plan(orders=orders))
        if orders and not best.is_ready:  # the weights are not there to run forward again
            usable = graph.schedule(plan(orders=orders[-1:]))
        loop.latest = usable.plan, usable.graph
        return best, usable
