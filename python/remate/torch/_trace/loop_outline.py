"""Arranges a model's trace into one turn of the user's loop: forward, loss, backward, step."""

from collections.abc import Sequence

import torch

from remate._core import Effect, Phase
from remate._probing import Probe
from remate.torch._layout import Layout
from remate.torch._memory.loop import FEW_OUTPUTS, Company, CrossEntropy, Loop
from remate.torch._planning import Outline, distinct_bytes
from remate.torch._trace.loss_watch import LossCost
from remate.torch._trace.nodes import Node, Trace, untyped_value
from remate.torch._trace.tracing import Tangents


def guess_tangents(outputs: Sequence[torch.Tensor]) -> Tangents:
    """Guesses which outputs the loss uses. A wrong guess costs a second plan, at backward."""
    candidates = [at for at, output in enumerate(outputs) if output.requires_grad]
    scalars = [at for at in candidates if outputs[at].dim() == 0]
    if scalars:
        candidates = scalars
    elif len(candidates) > FEW_OUTPUTS:  # the smaller ones are taken for a cache or hidden states
        candidates = [max(candidates, key=lambda at: outputs[at].numel())]
    return {at: Layout.of(outputs[at].new_empty(outputs[at].shape)) for at in candidates}


def written_inputs(trace: Trace) -> tuple[list[int], list[int]]:
    """Lists the inputs that the trace changes: the ordinary ones, and the running statistics."""
    nodes = trace.forward + trace.backward
    written = {value.storage for node in nodes for value in node.writes}
    advanced = {value for node in nodes for value in node.statistics}
    return (
        [at for at, value in enumerate(trace.inputs) if value in written],
        [at for at, value in enumerate(trace.inputs) if value in advanced],
    )


def _with_deliveries(trace: Trace, order: Sequence[int]) -> list[Node]:
    """Returns backward's nodes, with one to hand over each gradient as soon as `order` allows."""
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


def drop_previous_outputs(outline: Outline) -> None:
    """Changes the outline for a loop that keeps only the loss of the previous turn's outputs."""
    (previous,) = outline.nodes[0].outputs
    storages = {value.storage for value in outline.trace.outputs if value.layout.shape}
    previous.bytes -= sum(value.bytes for value in storages)


def outline_turn(
    loop: Loop,
    trace: Trace,
    inputs: Sequence[torch.Tensor],
    order: Sequence[int],
    company: Company,
    measured: LossCost | None,
) -> tuple[Outline, int]:
    """The outline, and the bytes of the optimizer state and gradients that exist already."""
    around = loop.surroundings(
        company, [inputs[at] for at in trace.gradients if inputs[at].is_leaf]
    )
    tangents = list(trace.tangents.values())
    loss = CrossEntropy.on(value.layout for value in tangents)
    measured = measured or LossCost()
    written, advanced = (sum(inputs[at].nbytes for at in each) for each in written_inputs(trace))

    # A loop's variables still hold the previous turn's outputs, loss and batch during forward.
    output_bytes = sum(value.bytes for value in {value.storage for value in trace.outputs})
    batch_bytes = distinct_bytes([*inputs, *around.held]) - distinct_bytes(around.held)
    held_outputs = 0 if company.is_replay else output_bytes
    previous = untyped_value(held_outputs + loss.copy_bytes + batch_bytes + written)
    start = Node("previous outputs", None, outputs=[previous], effect=Effect.OUTSIDE)
    handover = Node("return", None, (previous, trace.outputs), effect=Effect.ORDERED)
    caller = Node("your loss", None, (trace.outputs,), outputs=tangents, effect=Effect.OUTSIDE)
    caller.yields = True
    tangent_bytes = sum(value.bytes for value in tangents)
    start.probe = handover.probe = Probe(0)
    caller.probe = Probe(0, max(0, max(measured.peak_bytes, 3 * loss.copy_bytes) - tangent_bytes))
    # This node only reserves memory: the user's optimizer runs once backward has ended.
    step = Node("optimizer step", None, effect=Effect.OUTSIDE, phase=Phase.UPDATE)
    step.probe = Probe(0, max(around.step_workspace, loop.fetched.refill_bytes))

    gradients = trace.gradients.items()
    outline = Outline(
        name=type(loop.model).__name__,
        trace=trace,
        nodes=[start, *trace.forward, handover, caller, *_with_deliveries(trace, order), step],
        inputs=inputs,
        held=around.held,
        kept=[
            value for at, value in gradients if company.keeps_gradients or not inputs[at].is_leaf
        ],
        set_aside={
            **around.set_aside,
            "earlier passes": company.passes * (batch_bytes + 2 * output_bytes + written),
            "the first run's outputs": company.is_replay * output_bytes,
            "batches fetched ahead": loop.fetched.bytes(batch_bytes),
            "labels": max(loss.label_bytes, measured.input_bytes - output_bytes),
            "buffers for a replay": 2 * written + advanced,
        },
    )
    return outline, around.owned_bytes
