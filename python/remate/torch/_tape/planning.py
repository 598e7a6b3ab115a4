"""Describes a walked step to the core, with all that is resident, and has it planned."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from remate import _core
from remate._batches import batch_size_of
from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._memory import devices
from remate.torch._memory.loop import Loop
from remate.torch._planning import distinct_bytes
from remate.torch._tape import node_costs
from remate.torch._tape.backward import Walk
from remate.torch._tape.costs import Cost, Costs, tick
from remate.torch._tape.survey import ALONE
from remate.torch._tape.tape import Tape


def gradient_bytes(tensors: Iterable[torch.Tensor]) -> int:
    gradients = {id(each): each.grad for each in tensors if each.is_leaf and each.grad is not None}
    return sum(_ops.bytes_of(private.local_part(each)) for each in gradients.values())


@dataclass(frozen=True)
class Step:
    loop: Loop
    tape: Tape
    source: _core.StepGraph
    forward: _core.Forward
    leaves: list[torch.Tensor]
    own_bytes: int
    """Of the tensors that exist already."""

    def plan(self, surroundings: int, is_reusable: bool) -> _core.Plan:
        """It also prepares the backward."""
        planner, tape = self.loop.planner, self.tape

        def find(graph: _core.Graph, orders: Any, is_revision: bool) -> _core.Plan:
            return planner.find_plan(
                graph,
                tape.device,
                self.own_bytes,
                batch_size=batch_size_of(tape.batch_shapes),
                orders=orders,
                is_revision=is_revision,
            )

        lesson = _core.Lesson(surroundings, is_reusable, tick(tape.device))
        return planner.show(tape.plan_backward(self.source, self.forward, find, lesson))


def _describe(
    loop: Loop, walk: Walk, prober_for: Callable[[int], Callable[[node_costs.Task], Cost]]
) -> Step | None:
    tape, weights = walk.tape, list(loop.model.parameters())
    if not walk.passes or (saved := walk.find_saved()) is None:
        return None
    forward = _core.Forward(tape, walk.passes[0], gradient_bytes(weights))
    backward, leaves = walk.stages(saved, prober_for(forward.workspace))
    if tape.is_sharded:  # FSDP's gradients are among the surroundings
        weights, leaves, backward.lasting = [], [], []
    around, held = loop.surroundings(ALONE, leaves), tape.holdings()
    gradients = gradient_bytes([*weights, *leaves])
    if any(node.name() == node_costs.REENTRANT for node in saved):
        planned = set(map(id, leaves))  # its inner backward makes gradients out of sight
        unseen = (each for each in weights if each.grad is None and id(each) not in planned)
        gradients += sum(each.nbytes for each in unseen if each.requires_grad)
    existing = {
        "weights and batch": distinct_bytes(around.held) + held.outside,
        "outputs": held.outputs,
        "tensors that cannot be recomputed": held.pinned,
        "output gradients": walk.request.given_bytes,
    }
    residents = {
        **existing,
        "the next batch": loop.fetched_batches() * held.batch,
        "retained gradients": sum(sum(each.retained_bytes.values()) for each in tape.pending),
        "bookkeeping": devices.overhead_bytes(tape.device),
        **around.set_aside,
    }
    residents["earlier gradients"] += gradients
    unit = tick(tape.device)
    frame = _core.Frame(
        type(loop.model).__name__,
        [*residents.items()],
        around.step_workspace,
        around.footprint.seconds(tape.device, unit),
        unit,
    )
    source = _core.StepGraph(tape, backward, frame, forward)
    own_bytes = around.owned_bytes + sum(existing.values()) + held.kept
    return Step(loop, tape, source, forward, leaves, own_bytes)


def measured(loop: Loop, walk: Walk, costs: Costs) -> Step | None:
    """None if an earlier backward has freed some of its graph, which autograd will say."""
    return _describe(loop, walk, lambda peak: node_costs.NodeProber(costs, walk.tape, peak))


def sketch(loop: Loop, walk: Walk) -> _core.Graph | None:
    """The step's graph, without running anything."""
    step = _describe(loop, walk, lambda _: node_costs.sketch)
    return step.source.sketch(step.forward) if step else None
