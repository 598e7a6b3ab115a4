"""Checks that sizes which were worked out from upper bounds are upper bounds themselves.

That fails where one size grows as another shrinks, as `512 - length` does.
"""

import functools
import operator
from collections.abc import Callable, Sequence

from remate.tensorflow._trace.nodes import FlatStep, Node, Value, unsupported
from remate.tensorflow._trace.sizes import SHAPE_READERS

Extent = tuple[tuple[int, ...], ...]
"""All the sizes that a plan depends on: a call's tensor shapes, then what its `Prelude` finds."""

_Varies = Callable[[Value], bool]
"""Says whether a value's real size or elements may be smaller than those on record."""

_Taken = set[tuple[int, frozenset[Value]]]
"""The numbers that a difference took away, each with the selections that it comes from."""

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
    "Transpose": (1,),
    "Range": (0, 2),
    "StridedSlice": (1, 3),
}
# A dilated convolution pads to a multiple under this name, and the padded size only rises.
_ROUNDING_UP = "/required_space_to_batch_paddings"
# These ops carry a difference into a `Pad` or a `Fill` without scaling it.
_UNSCALED = {"AddV2", "Sub", "Maximum", "Cast", "Identity", "Pack", "ConcatV2", "Reshape"}


def _has_negative(value: Value) -> bool:
    return value.content is not None and bool((value.content.numpy() < 0).any())


def _numbers(value: Value) -> set[int]:
    is_known = value.content is not None and value.dtype.is_integer
    return set(value.content.numpy().ravel().tolist()) if is_known else set()


def _only_indexes(node: Node) -> bool:
    """Whether each start of a strided slice is left out or picks one index, as in `x[:, k]`."""
    attributes, starts = node.definition.attr, node.inputs[1].shape[0]
    masks = ("begin_mask", "shrink_axis_mask", "ellipsis_mask", "new_axis_mask")
    unused = functools.reduce(operator.or_, (attributes[key].i for key in masks))
    return unused == 2**starts - 1 and node.inputs[3].exact


def _infers_a_size(node: Node) -> bool:
    """In `reshape(x, [-1, k])` the first size falls as k rises, unless x rises with k."""
    return node.kind == "Reshape" and _has_negative(node.inputs[1])


def _falling_inputs(node: Node) -> list[Value]:
    """The inputs whose growth may shrink the op's result, in its size or in its known elements."""
    is_arithmetic = not node.bodies and any(value.content is not None for value in node.outputs)
    is_cut = node.kind == "Range" or (node.kind == "StridedSlice" and not _only_indexes(node))
    if node.kind == "SplitV" and _has_negative(node.inputs[1]):
        return node.inputs[1:2]
    if not (is_arithmetic or is_cut or (node.kind == "Slice" and _has_negative(node.inputs[2]))):
        return []
    is_product = node.kind in ("Mul", "FloorDiv", "RealDiv", "Div")
    if node.kind not in _RISING or (is_product and any(map(_has_negative, node.inputs))):
        return node.inputs
    return [node.inputs[at] for at in _RISING[node.kind]]


class _Walk:
    """Follows the numbers that are not upper bounds through one step or body."""

    def __init__(self, varies: _Varies, *, is_one_batch: bool) -> None:
        """In one batch only selections vary, and a size is known by those that it comes from."""
        self._varies, self._is_one_batch = varies, is_one_batch
        self._unsure: set[Value] = set()  # their `content` may not bound their real elements
        self._subtracted: dict[Value, _Taken] = {}
        self._origins: dict[Value, frozenset[Value]] = {}

    def _is_bound(self, value: Value) -> bool:
        return value.content is not None and self._varies(value)

    def _origin(self, value: Value) -> frozenset[Value]:
        if not (self._is_one_batch and self._varies(value)):
            return frozenset()
        return self._origins.get(value) or frozenset([value])

    def _note_origins(self, node: Node) -> None:
        origins = frozenset[Value]().union(*map(self._origin, node.inputs))
        for value in node.outputs:
            self._origins[value] = origins | {value} if node.makes_bound else origins

    def _infers_a_falling_size(self, node: Node) -> bool:
        if not _infers_a_size(node):
            return False
        return not self._origin(node.inputs[1]) <= self._origin(node.inputs[0])

    def _is_length_of(self, value: Value, taken: _Taken) -> bool:
        """Two selections can have one bound, so an equal number is not enough."""
        own = self._origin(value)
        lengths = [(number, origin) for number, origin in taken if number]
        return bool(own) and all(n in value.shape and origin <= own for n, origin in lengths)

    def _pads_to_a_total(self, node: Node) -> bool:
        """Padding x by `total - len(x)` gives `total`, whatever the length."""
        if node.kind not in ("Pad", "PadV2") or node.inputs[1] not in self._subtracted:
            return False
        return self._is_length_of(node.inputs[0], self._subtracted[node.inputs[1]])

    def _fills_to_a_total(self, node: Node, step: FlatStep) -> bool:
        """Joining x and a filler of `total - len(x)` is padding too. Either may take the total."""
        is_filler = self._is_one_batch and node.kind == "Fill"
        if not is_filler or (taken := self._subtracted.get(node.inputs[0])) is None:
            return False
        (filler,) = node.outputs
        readers = [each for each in step.nodes if filler in each.inputs]
        joins = [each for each in readers if each.kind not in SHAPE_READERS]
        if len(joins) != 1 or joins[0].kind != "ConcatV2":
            return False
        others = [each for each in joins[0].inputs if each is not filler]
        filler.spare_bytes = joins[0].outputs[0].bytes
        return any(self._is_length_of(each, taken) for each in others)

    def _note_difference(self, node: Node, falling: list[Value], doubted: list[Value]) -> None:
        is_unscaled = node.kind in _UNSCALED and all(each in self._subtracted for each in doubted)
        if is_unscaled and not any(each in self._unsure for each in falling):
            taken = {(number, self._origin(each)) for each in falling for number in _numbers(each)}
            self._subtracted[node.outputs[0]] = taken.union(*(self._subtracted[e] for e in doubted))

    def _passes(self, node: Node) -> bool:
        if node.is_observed or _ROUNDING_UP in f"/{node.name}":
            return True
        self._note_origins(node)
        if node.kind in SHAPE_READERS or self._pads_to_a_total(node):
            return True
        falling = list(filter(self._is_bound, _falling_inputs(node)))
        doubted = [value for value in node.inputs if value in self._unsure]
        if node.kind == "Slice" and node.outputs[0].content is None and not _falling_inputs(node):
            doubted = [value for value in doubted if value is node.inputs[2]]  # only it sets a size
        may_set_a_size = any(
            value.holding or (not value.exact and (value.content is None or node.kind in _FILLERS))
            for value in node.outputs
        )
        is_doubtful = bool(falling) or any(value.dtype.is_integer for value in doubted)
        is_doubtful = is_doubtful or self._infers_a_falling_size(node)
        if falling or doubted:
            self._note_difference(node, falling, doubted)
            self._unsure.update(filter(self._is_bound, node.outputs))
        return not (is_doubtful and (may_set_a_size or node.bodies))

    def first_unbounded(self, step: FlatStep) -> Node | None:
        needed = set(step.needed_nodes())
        for node in filter(needed.__contains__, step.nodes):
            if not (self._fills_to_a_total(node, step) or self._passes(node)):
                return node
            for body in node.bodies:
                if inner := self.first_unbounded(body):
                    return inner
                if any(each in self._unsure and each.dtype.is_integer for each in body.results):
                    return node
        return None


def sizes_only_rise(step: FlatStep) -> bool:
    """Whether the step's sizes bound every smaller batch's, if its `inferred_sizes` do."""
    for node in step.all_nodes():
        if node.is_compiled and not all(value.exact for value in node.inputs):
            return False
    return _Walk(lambda value: not value.exact, is_one_batch=False).first_unbounded(step) is None


def contradict(step: FlatStep) -> bool:
    """Whether a bound's sizes did not fit together, though no size in the step depends on data."""
    nodes = step.all_nodes()
    has_loose_sizes = any(node.makes_bound or node.bodies for node in nodes)
    return not has_loose_sizes and any(node.raises_bounds for node in nodes)


def inferred_sizes(step: FlatStep) -> list[int]:
    """Returns the size that each reshape infers beside sizes that vary."""
    reshapes = [n for n in step.needed_nodes() if _infers_a_size(n) and not n.inputs[1].exact]
    return [node.outputs[0].shape[node.inputs[1].content.numpy().argmin()] for node in reshapes]


def _mark_loose(nodes: Sequence[Node], loose: set[Value]) -> None:
    """Finds the values of one batch's step whose sizes are only bounds, as after `tf.where`."""
    for node in nodes:
        is_loose = node.makes_bound or not loose.isdisjoint(node.inputs)
        if node.bodies or node.is_compiled:  # branches and numbers of trips make bounds too
            is_loose |= all(value.exact for value in node.inputs)
        for body in node.bodies:
            loose.update(value for value in body.batch if is_loose and not value.exact)
            _mark_loose(body.nodes, loose)
        if is_loose or any(not loose.isdisjoint(body.results) for body in node.bodies):
            loose.update(value for value in node.outputs if value.holding or not value.exact)


def refuse_if_unbounded(step: FlatStep) -> None:
    """Checks the step of one batch, whose own sizes are known."""
    loose: set[Value] = set()
    _mark_loose(step.nodes, loose)
    walk = _Walk(loose.__contains__, is_one_batch=True)
    if loose and (node := walk.first_unbounded(step)):
        raise unsupported(
            node,
            "its size grows as a size that depends on data shrinks, as `n - len(selected)` does; "
            "keep the whole tensor and mask it, or select the other rows with tf.boolean_mask",
        )
