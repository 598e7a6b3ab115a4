"""Reorders the ops that read only a tensor's shape."""

from collections import defaultdict

from remate.tensorflow._trace.nodes import FlatStep, Node
from remate.tensorflow._trace.sizes import SHAPE_READERS


def read_shapes_early(step: FlatStep) -> None:
    """Moves each shape read up to its input's producer, so that the tensor can be freed early."""
    for each in step.with_bodies():
        made_at = {value: at for at, node in enumerate(each.nodes) for value in node.outputs}
        early = [node for node in each.nodes if node.kind in SHAPE_READERS and not node.after]
        early = [node for node in early if all(value.content is None for value in node.inputs)]
        follows: dict[int, list[Node]] = defaultdict(list)
        for node in early:
            follows[max(made_at.get(value, -1) for value in node.inputs)].append(node)
        moved = set(early)
        ordered = follows[-1]
        for at, node in enumerate(each.nodes):
            ordered += ([] if node in moved else [node]) + follows[at]
        each.nodes = ordered
