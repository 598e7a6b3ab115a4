"""Checks that a step's sizes at a bound hold for every smaller batch, so one plan serves all."""

from collections import defaultdict
from collections.abc import Sequence

from remate.tensorflow._trace.nodes import FlatStep, Node, Value
from remate.tensorflow._trace.sizes import SHAPE_READERS

Extent = tuple[tuple[int, ...], ...]
"""All the sizes that a plan depends on: a call's tensor shapes, then what its `Prelude` finds."""

_FILLERS = {"BroadcastTo", "Fill", "Range", "Tile"}  # an input's elements set their size
# The elements of these ops' results rise with their inputs', except at the listed positions.
_RISING: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["Add", "AddV2", "Mul", "Maximum", "Minimum", "Prod", "Sum", "Max", "Min"], ()),
    **dict.fromkeys(["Pack", "Unpack", "ConcatV2", "Reshape", "ExpandDims", "Squeeze"], ()),
    **dict.fromkeys(["Cast", "Ceil", "Floor", "Identity", "DynamicStitch", "ConcatOffset"], ()),
    **dict.fromkeys(_FILLERS, ()),
    **dict.fromkeys(["Sub", "FloorDiv", "RealDiv", "Div", "GatherV2", "Slice"], (1,)),
    # A size of 1 adds an axis to this op's result, but that changes no other tensor's size.
    "BroadcastGradientArgs": (),
    "Range": (0, 2),
    "StridedSlice": (1, 3),
}


def _is_bound(value: Value) -> bool:
    return value.content is not None and not value.exact


def _has_negative(value: Value) -> bool:
    return value.content is not None and bool((value.content.numpy() < 0).any())


def _falling_inputs(node: Node) -> list[Value]:
    """The inputs whose growth may shrink the op's result, in its size or in its known elements."""
    is_arithmetic = not node.bodies and any(value.content is not None for value in node.outputs)
    is_cut = node.kind in ("Range", "StridedSlice")
    if not (is_arithmetic or is_cut or (node.kind == "Slice" and _has_negative(node.inputs[2]))):
        return []
    is_product = node.kind in ("Mul", "FloorDiv", "RealDiv", "Div")
    if node.kind not in _RISING or (is_product and any(map(_has_negative, node.inputs))):
        return node.inputs
    return [node.inputs[at] for at in _RISING[node.kind]]


def sizes_only_rise(step: FlatStep, handed_on: Sequence[Value] = ()) -> bool:
    """Whether the step's sizes bound those of every smaller batch. `512 - length` breaks this."""
    unsure: set[Value] = set()  # values whose `content` may not bound their real elements
    for node in step.nodes:
        if node.is_compiled and not all(value.exact for value in node.inputs):
            return False
        if node.kind in SHAPE_READERS or node.is_observed:
            continue
        is_falling = any(map(_is_bound, _falling_inputs(node)))
        doubted = [value for value in node.inputs if value in unsure]
        may_set_a_size = any(
            value.holding or (not value.exact and (value.content is None or node.kind in _FILLERS))
            for value in node.outputs
        )
        is_doubtful = is_falling or any(value.dtype.is_integer for value in doubted)
        if is_doubtful and (may_set_a_size or node.bodies):
            return False
        if is_falling or doubted:
            unsure.update(filter(_is_bound, node.outputs))
        if not all(sizes_only_rise(body, body.results) for body in node.bodies):
            return False
    return not any(value in unsure and value.dtype.is_integer for value in handed_on)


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
