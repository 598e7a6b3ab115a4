"""Settles which storages a trace shares with its caller, and how it may change them."""

from collections.abc import Sequence

import torch

from remate._core import Effect, Phase
from remate._errors import UnsupportedError
from remate.torch._compat import private
from remate.torch._layout import Layout
from remate.torch._trace.nodes import Node, Trace, Value


def copy_as(layout: Layout, tensor: torch.Tensor) -> torch.Tensor:
    return layout.empty().copy_(tensor)


def own_gradients(trace: Trace) -> None:
    """Give each gradient a storage of its own in its input's layout, as `.grad` must have."""
    made_at = {}
    read_at = {}
    for index, node in enumerate(trace.backward):
        made_at.update(dict.fromkeys(node.outputs, index))
        made_at.update(dict.fromkeys((value.storage for value in node.writes), index))
        if not node.is_view:
            read_at.update(dict.fromkeys((value.storage for value in node.inputs), index))

    def ready_at(gradient: Value) -> int:
        return max(made_at.get(gradient, -1), made_at.get(gradient.storage, -1))

    order = sorted(trace.gradients, key=lambda position: ready_at(trace.gradients[position]))
    gradients, taken, copies = {}, set(), []
    for position in order:
        gradient = trace.gradients[position]
        storage = gradient.storage
        wanted = trace.inputs[position].layout.dense()
        is_alone = storage in made_at and read_at.get(storage, -1) <= made_at[storage]
        if not (is_alone and storage not in taken and _fills(gradient, wanted)):
            copy = Node("clone", copy_as, (wanted, gradient), phase=Phase.BACKWARD)
            copies.append((ready_at(gradient) + 1, copy))
            gradient = Value(wanted, wanted.bytes)
            copy.outputs.append(gradient)
        taken.add(storage)
        gradients[position] = gradient
    for index, copy in reversed(copies):
        trace.backward.insert(index, copy)
    trace.gradients = gradients


def _fills(gradient: Value, wanted: Layout) -> bool:
    return gradient.layout.steps_like(wanted) and gradient.storage.bytes == wanted.bytes


def settle_statistics(trace: Trace) -> None:
    """A norm may repeat on copies of its statistics only if nothing else depends on them."""
    nodes = trace.forward + trace.backward
    used_otherwise = {
        value.storage
        for node in nodes
        if not node.is_view and not _ignores_statistics(node)
        for value in node.inputs
        if value not in node.statistics
    }
    used_otherwise.update(value.storage for value in trace.outputs)
    inputs = set(trace.inputs)
    for node in nodes:
        if all(value in inputs and value not in used_otherwise for value in node.statistics):
            node.effect = Effect.FIRST if node.statistics else node.effect
        else:
            node.writes, node.statistics = node.writes + node.statistics, []


def _ignores_statistics(node: Node) -> bool:
    is_backward = node.kind.endswith("batch_norm_backward")
    return is_backward and (node.kind != "native_batch_norm_backward" or bool(node.args[7]))


def check_written_inputs(trace: Trace, inputs: Sequence[torch.Tensor]) -> None:
    written = {
        value.storage
        for node in trace.forward + trace.backward
        for value in node.writes + node.statistics
    }
    owners: dict[int, Value] = {}
    for value, tensor in zip(trace.inputs, inputs, strict=True):
        owner = owners.setdefault(private.storage_id(tensor), value)
        if owner is not value and written.intersection((owner, value)):
            raise UnsupportedError("the model writes to a tensor that shares another's memory")
        if value in written and tensor.requires_grad and not tensor.is_leaf:
            raise UnsupportedError(
                "the model changes, in place, an input that needs a gradient: "
                "use inplace=False in its first layer"
            )
