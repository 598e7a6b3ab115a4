"""Arranges a model's trace into one turn of the user's loop: forward, loss, backward, step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from remate._core import Effect, Phase
from remate._probing import Probe
from remate.torch import _optimizer
from remate.torch._nodes import Layout, Node, Trace, Value, untyped_value
from remate.torch._planning import Outline, distinct_bytes
from remate.torch._trace import Tangents

_FEW_OUTPUTS = 4


@dataclass(frozen=True)
class Company:
    """What earlier passes have left in memory."""

    has_gradients: bool
    passes: int
    """Those that may still get a backward. Each keeps its batch, outputs and their gradients."""


def guess_tangents(outputs: Sequence[torch.Tensor]) -> Tangents:
    """Which outputs the loss will use. A wrong guess costs a second plan, on the first backward."""
    candidates = [at for at, output in enumerate(outputs) if output.requires_grad]
    scalars = [at for at in candidates if outputs[at].dim() == 0]
    if scalars:
        candidates = scalars
    elif len(candidates) > _FEW_OUTPUTS:  # a cache, or hidden states
        candidates = [max(candidates, key=lambda at: outputs[at].numel())]
    return {at: Layout.of(outputs[at].new_empty(outputs[at].shape)) for at in candidates}


@dataclass(frozen=True)
class _CrossEntropy:
    """What that loss takes on the outputs that get a gradient."""

    copy_bytes: int
    """It holds three such: the log-probabilities, their gradient and the output's gradient."""
    label_bytes: int

    @staticmethod
    def on(tangents: Sequence[Value]) -> "_CrossEntropy":
        copy_bytes = label_bytes = 0
        for layout in (value.layout for value in tangents if value.layout.shape):
            count = math.prod(layout.shape)
            classes = layout.shape[1 if len(layout.shape) > 3 else -1]
            copy_bytes += count * max(4, layout.dtype.itemsize)  # autocast computes it in float32
            label_bytes += 8 * count // max(1, classes)
        return _CrossEntropy(copy_bytes, label_bytes)


def written_inputs(trace: Trace) -> tuple[list[int], list[int]]:
    """The inputs that the trace changes: those that it also depends on, and running statistics."""
    nodes = trace.forward + trace.backward
    written = {value.storage for node in nodes for value in node.writes}
    advanced = {value for node in nodes for value in node.statistics}
    return (
        [at for at, value in enumerate(trace.inputs) if value in written],
        [at for at, value in enumerate(trace.inputs) if value in advanced],
    )


def _with_deliveries(trace: Trace, order: Sequence[int]) -> list[Node]:
    """Backward, with each gradient handed over once it and those before it are ready."""
    ready_at = {}
    for index, node in enumerate(trace.backward):
        ready_at.update(dict.fromkeys([*node.outputs, *(v.storage for v in node.writes)], index))
    nodes: list[Node] = []
    done = 0
    for gradient in (trace.gradients[at] for at in order if at in trace.gradients):
        needed = max(done, ready_at[gradient] + 1, ready_at[gradient.storage] + 1)
        nodes += trace.backward[done:needed]
        done = needed
        # Autograd takes over a gradient without a copy only if nothing else refers to the object.
        delivery = Node("deliver", torch.Tensor.detach, (gradient,), yields=True)
        delivery.effect, delivery.phase, delivery.probe = Effect.ORDERED, Phase.BACKWARD, Probe(0)
        nodes.append(delivery)
    return nodes + trace.backward[done:]


def outline_loop(
    model: torch.nn.Module,
    trace: Trace,
    inputs: Sequence[torch.Tensor],
    *,
    order: Sequence[int],
    optimizer: Optimizer,
    reserve: int | None,
    company: Company,
) -> Outline:
    accumulating = company.has_gradients
    tangents = list(trace.tangents.values())
    loss = _CrossEntropy.on(tangents if reserve is None else [])
    held = [*model.parameters(), *model.buffers(), *_optimizer.parameters_of(optimizer)]
    written, advanced = (sum(inputs[at].nbytes for at in each) for each in written_inputs(trace))

    # A loop's variables still hold the previous turn's outputs, loss and batch during forward.
    output_bytes = sum(value.bytes for value in {value.storage for value in trace.outputs})
    batch_bytes = distinct_bytes([*inputs, *held]) - distinct_bytes(held)
    previous = untyped_value(output_bytes + loss.copy_bytes + batch_bytes + written)
    start = Node("previous outputs", None, outputs=[previous], effect=Effect.OUTSIDE)
    handover = Node("return", None, (previous, trace.outputs), effect=Effect.ORDERED)
    caller = Node("your loss", None, (trace.outputs,), outputs=tangents, effect=Effect.OUTSIDE)
    caller.yields = True
    tangent_bytes = sum(value.bytes for value in tangents)
    start.probe = handover.probe = Probe(0)
    caller.probe = Probe(0, max(0, 3 * loss.copy_bytes - tangent_bytes))

    trainable = list({id(each): each for each in held if each.requires_grad}.values())
    footprint = _optimizer.footprint(optimizer, trainable)
    # It is never reached: the user's optimizer runs once backward has ended.
    step = Node("optimizer step", None, effect=Effect.OUTSIDE, phase=Phase.UPDATE)
    step.probe = Probe(0, footprint.workspace)

    # A new gradient stays. One that is added to an old one does not, but the old ones do.
    kept = {at: value for at, value in trace.gradients.items() if not accumulating}
    kept.update((at, value) for at, value in trace.gradients.items() if not inputs[at].is_leaf)
    made_here = {id(inputs[at]) for at in kept}
    in_model = set(map(id, model.parameters()))
    others = {id(each): each for each in (*trainable, *(inputs[at] for at in trace.gradients))}
    gradient_bytes = sum(
        each.nbytes
        for key, each in others.items()
        if key not in made_here and (accumulating or key not in in_model)
    )
    state_now = _optimizer.state_bytes_of(optimizer, list(optimizer.state))
    return Outline(
        name=type(model).__name__,
        trace=trace,
        nodes=[start, *trace.forward, handover, caller, *_with_deliveries(trace, order), step],
        inputs=inputs,
        held=held,
        kept=list(kept.values()),
        set_aside={
            "optimizer state": max(state_now, footprint.state_bytes),
            "earlier gradients": gradient_bytes,
            "earlier passes": company.passes * (batch_bytes + 2 * output_bytes + written),
            "reserve": loss.label_bytes if reserve is None else reserve,
            "buffers for a replay": 2 * written + advanced,
        },
    )
