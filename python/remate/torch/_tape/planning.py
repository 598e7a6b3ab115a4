"""Describes a recorded step to the core, with its backward and resident tensors, for planning."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from remate import _core
from remate._batches import batch_size_of
from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._measure.calls import tick
from remate.torch._memory import devices
from remate.torch._memory.loop import Loop
from remate.torch._memory.offload.movables import take_inventory
from remate.torch._tape import node_costs
from remate.torch._tape.backward import Walk
from remate.torch._tape.costs import Costs
from remate.torch._tape.survey import ALONE
from remate.torch._tape.tape import Pass, Tape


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
    """The bytes of the step's tensors that exist already."""
    with_movables: Callable[[_core.Movables | None], tuple[_core.StepGraph, _core.Forward]]
    """Describes the same step as if it offloaded the given tensors, or nothing for None."""

    def find_plan(self, graph: _core.Graph, **options: Any) -> _core.Plan:
        batch_size = batch_size_of(self.tape.batch_shapes)
        return self.loop.planner.find_plan(
            graph, self.tape.device, self.own_bytes, batch_size=batch_size, **options
        )

    def plan(
        self, surroundings: int, is_reusable: bool, has_erratic_node: bool = False
    ) -> _core.Plan:
        """Chooses the step's plan, and prepares the tape's backward to follow it."""

        def find(request: _core.PlanRequest) -> _core.Plan:
            if request.wants_smallest:
                return self.loop.planner.smallest(request.graph)
            if request.own_budget is not None:
                return self.loop.planner.plan_apart(request.graph, request.own_budget)
            return self.find_plan(request.graph, orders=request.orders, revision=request.revision)

        unsplit_peak = self.source.unsplit_peak()
        if (offload := self.loop.offload) is not None:
            offload.planned = offload.inventory.needs
            unsplit_peak = max(unsplit_peak, self.plain_peak())
        self.loop.planner.set_plain_peak(unsplit_peak)
        lesson = _core.Lesson(surroundings, is_reusable, tick(self.tape.device), has_erratic_node)
        plan, has_overshot = self.tape.plan_backward(
            self.source, self.forward, find, lesson, unsplit_peak
        )
        if has_overshot:
            warnings.warn(
                "An op took more than the room that Remate had left for it, as one whose size is "
                "in its data can, so this forward went over the budget.",
                RuntimeWarning,
                stacklevel=1,
            )
        return plan

    def sketch(self) -> _core.Graph:
        return self.source.sketch(self.forward)

    def plain_peak(self) -> int:
        source, forward = self.with_movables(None)
        return source.sketch(forward).plain_peak_bytes

    def smallest_with_offload(self) -> int | None:
        """The smallest budget with offloading, or None if the step offloads already or cannot."""
        loop, device = self.loop, self.tape.device
        if loop.offload is not None or self.tape.is_sharded:
            return None
        found = take_inventory(
            loop.model, device, loop.stepping, loop.trained_weights(), 0, is_supposed=True
        )
        found.core.bandwidth = _core.Bandwidth(1, 1, 1, 0)  # any bandwidth gives the same peak
        source, forward = self.with_movables(found.core)
        return loop.planner.smallest(source.roomy_sketch(forward)).peak_bytes


def describe(loop: Loop, walk: Walk, passes: list[Pass], costs: Costs | None) -> Step | None:
    """Returns None if an earlier backward has freed part of the graph, which autograd will report.

    Without `costs` no node is probed, and none has a workspace.
    """
    tape, weights = walk.tape, list(loop.model.parameters())
    if not passes or (saved := walk.find_saved()) is None:
        return None
    forward = _core.Forward(tape, passes[0], gradient_bytes(weights), loop.offload is not None)
    prober = costs and node_costs.NodeProber(costs, tape, forward.workspace)
    backward, leaves = walk.stages(saved, prober or node_costs.assume)
    backward.has_wild_guess = bool(prober and prober.has_wild_guess)
    if tape.is_sharded:  # `loop.surroundings` counts FSDP's gradients
        weights, leaves, backward.lasting = [], [], []
    around, held = loop.surroundings(ALONE, leaves), tape.holdings()
    gradients = gradient_bytes([*weights, *leaves])
    if any(node.name() == node_costs.REENTRANT for node in saved):
        # A reentrant checkpoint's inner backward makes gradients that the walk cannot see.
        planned = set(map(id, leaves))
        unseen = (each for each in weights if each.grad is None and id(each) not in planned)
        gradients += sum(each.nbytes for each in unseen if each.requires_grad)
    splitter = tape.engine.splitter
    existing = {
        "input": held.batch,
        "other weights": held.outside - held.batch,
        "outputs": held.outputs,
        "tensors that cannot be recomputed": held.pinned,
        "earlier outputs": splitter.read_bytes,
        "output gradients": walk.request.given_bytes,
    }
    residents = {
        **around.resident_bytes(),
        **existing,
        "batches fetched ahead": loop.fetched.bytes(held.batch),
        "earlier passes": tape.count_earlier_steps(),
        "retained gradients": sum(sum(each.retained_bytes.values()) for each in tape.pending),
        "bookkeeping": devices.overhead_bytes(tape.device),
    }
    residents["earlier gradients"] += gradients
    unit = tick(tape.device)

    def make_frame(offloads: bool) -> _core.Frame:
        """With offloading, each update has its own workspace, so the frame leaves that out."""
        return _core.Frame(
            type(loop.model).__name__,
            [*residents.items()],
            (0 if offloads else around.step_workspace) + splitter.dropped_bytes,
            around.footprint.seconds(tape.device, unit),
            unit,
            splitter.saved_bytes,
        )

    def with_movables(movables: _core.Movables | None) -> tuple[_core.StepGraph, _core.Forward]:
        other, own_forward = make_frame(movables is not None), forward.copy(movables is not None)
        if movables is not None:
            other.suppose(movables)
        return _core.StepGraph(tape, backward, other, own_forward), own_forward

    own_bytes = around.owned_bytes + residents["weights"] + sum(existing.values()) + held.kept
    frame = make_frame(loop.offload is not None)
    if loop.offload is not None:
        loop.refresh_offload(tape.device)  # the walk may have found another optimizer
        frame.use_offloader(loop.offload.offloader)
        own_bytes -= loop.offload.existing_bytes()
    source = _core.StepGraph(tape, backward, frame, forward)
    return Step(loop, tape, source, forward, leaves, own_bytes, with_movables)
