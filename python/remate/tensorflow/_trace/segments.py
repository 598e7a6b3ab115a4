"""Cuts a loop and its gradient into segments, so that a plan can drop a segment and run it again.

A loop pushes what its gradient needs onto lists, its stacks. Each segment gets stacks
of its own, and hands the loop's state to the next:

    loop -> stacks -> gradient        loop 0 -> loop 1 -> loop 2
                                        |         |         |
                                      grad 0 <- grad 1 <- grad 2

The trips, their order and their ops stay the same, and so do the bits.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from remate.tensorflow._trace import lists
from remate.tensorflow._trace.blocks import LOOPS
from remate.tensorflow._trace.function import make_definition, replace_definition
from remate.tensorflow._trace.nodes import Constants, FlatStep, Node, Value
from remate.tensorflow._trace.trips import Counter, find_counters

_MOST_SEGMENTS = 16  # each is another copy of the body for TensorFlow to set up
_SMALLEST_STACKS = 2**18  # bytes


def _readers(nodes: Sequence[Node]) -> dict[Value, list[Node]]:
    readers = defaultdict(list)
    for node in nodes:
        for value in () if node.is_view else node.inputs:
            readers[value.storage].append(node)
    return readers


def _only_changed_by(loop: Node, kind: str) -> dict[int, Node]:
    """Finds the lists that each trip uses in just one op, of this kind. Maps position to op."""
    condition, body = loop.bodies
    readers = _readers([*condition.nodes, *body.nodes])
    found = {}
    for at, parameter in enumerate(body.batch):
        users = readers[parameter] + readers[condition.batch[at]]
        if [user.kind for user in users] == [kind]:
            result = users[0].outputs[0]
            if body.results[at].storage is result and not readers[result]:
                found[at] = users[0]
    return found


def _counters(loop: Node) -> dict[int, Counter]:
    body = loop.bodies[1]
    return find_counters(loop.inputs[: len(body.batch)], body)


def _counts_trips(node: Node) -> bool:
    """Whether the node is a loop without effects whose first variable counts its trips."""
    if node.kind not in LOOPS or node.ordered or node.writes:
        return False
    is_boolean = node.bodies[0].results[0].dtype == tf.bool
    return is_boolean and _counters(node).get(0) == Counter(0, 1)


def _runs_as_often(gradient: Node, loop: Node) -> bool:
    condition = gradient.bodies[0]
    tests = [node for node in condition.nodes if not node.is_view]
    if [test.kind for test in tests] != ["Less"]:
        return False
    counter, limit = (value.storage for value in tests[0].inputs)
    given = dict(zip(condition.batch, gradient.inputs, strict=False)).get(limit, limit).storage
    is_equal = given.tensor is not None and int(given.content) == loop.trips
    return counter is condition.batch[0] and (is_equal or given is loop.outputs[0])


def _limited(loop: Node, *, keeps_condition: bool) -> list[FlatStep]:
    """Returns the loop's condition and body with an extra argument: the trip at which to stop."""
    condition, body = loop.bodies
    counter = condition.batch[0]
    limit, is_early = Value(counter.dtype, ()), Value(tf.bool, ())
    less = make_definition("Less", f"{loop.name}/is_in_segment", T=counter.dtype)
    nodes, result = [Node(less, [counter, limit], [is_early])], is_early
    if keeps_condition:
        result = Value(tf.bool, ())
        both = make_definition("LogicalAnd", f"{loop.name}/goes_on")
        nodes = [*condition.nodes, *nodes, Node(both, [*condition.results, is_early], [result])]
    captured = [*body.captured, limit]
    return [
        replace(condition, captured=captured, nodes=nodes, results=[result]),
        replace(body, captured=captured, results=[*body.results, limit]),
    ]


def _share(whole: Value, trips: int, all_trips: int, *, is_stack: bool) -> Value:
    """Returns the part of a list that `trips` of the loop's `all_trips` trips add to it."""
    if (held := whole.holding) is None:
        return lists.like(whole)
    part = replace(held, bytes=math.ceil(held.bytes * trips / all_trips))
    return Value(tf.variant, (), holding=replace(part, length=trips) if is_stack else part)


def _handed_on(start: Value, end: Value) -> Value:
    """Sizes a loop variable between two segments. A list may still hold its initial entries."""
    value = lists.like(end)
    if start.holding and end.holding:
        size = start.holding.bytes + end.holding.bytes
        borrowed = start.holding.borrowed | end.holding.borrowed
        value.holding = lists.capped(replace(end.holding, bytes=size, borrowed=borrowed))
    return value


class _Cutter:
    def __init__(self, loop: Node, gradient: Node, stacks: dict[int, int | None]) -> None:
        """`stacks` maps a stack's position in the loop to that in the gradient; None if unread."""
        self._loop, self._gradient, self._stacks = loop, gradient, stacks
        self._trips = math.ceil(loop.trips / min(_MOST_SEGMENTS, math.isqrt(loop.trips)))
        self._count = math.ceil(loop.trips / self._trips)

    def _segment(
        self, whole: Node, bodies: list[FlatStep], number: int, given: dict[int, Value]
    ) -> Node:
        """Makes one segment. `given` replaces inputs by position, and `given[-1]` is the limit."""
        definition = copy.deepcopy(whole.definition)
        definition.name += f"_segment_{number}"
        inputs = [given.get(at, value) for at, value in enumerate(whole.inputs)] + [given[-1]]
        varying = len(_varying(whole))
        outputs = list(map(_handed_on, whole.inputs[:varying], whole.outputs))
        outputs += [Value(value.dtype, (0,)) for value in inputs[varying:]]
        trips = min(self._trips, self._loop.trips - number * self._trips)
        return replace(
            whole, definition=definition, inputs=inputs, outputs=outputs, bodies=bodies, trips=trips
        )

    def forward(self, constants: Constants, written: list[int]) -> list[Node]:
        """Returns the loop's segments, followed by the ops that join the lists in `written`."""
        loop = self._loop
        bodies = _limited(loop, keeps_condition=True)
        carried = [at for at in _varying(loop) if at not in self._stacks and at not in written]
        segments: list[Node] = []
        for number in range(self._count):
            given = {at: segments[-1].outputs[at] for at in carried} if segments else {}
            given[-1] = constants.get((number + 1) * self._trips, loop.inputs[0].dtype)
            segment = self._segment(loop, bodies, number, given)
            for at in [*self._stacks, *written]:
                is_stack = at in self._stacks
                segment.outputs[at] = _share(
                    loop.outputs[at], segment.trips, loop.trips, is_stack=is_stack
                )
            segments.append(segment)
        for at in carried:
            segments[-1].outputs[at] = loop.outputs[at]
        return segments + [self._join(segments, at) for at in written]

    def _join(self, segments: list[Node], at: int) -> Node:
        """Merges the segments' lists by AddN, which is exact as at most one sets each entry."""
        definition = replace_definition(self._loop.definition, "AddN", T=tf.variant)
        definition.name += f"_joined_{at}"
        definition.attr["N"].i = len(segments)
        parts = [segment.outputs[at] for segment in segments]
        return Node(definition, parts, [self._loop.outputs[at]], layer=self._loop.layer)

    def backward(self, forward: list[Node]) -> list[Node]:
        """Returns the gradient's segments. Each runs as many trips as its forward segment did."""
        gradient = self._gradient
        bodies = _limited(gradient, keeps_condition=False)
        segments: list[Node] = []
        for number in reversed(range(self._count)):
            own = forward[number]
            given = {at: segments[-1].outputs[at] for at in _varying(gradient)} if segments else {}
            given |= {0: own.inputs[0], -1: own.outputs[0]}
            popped = {to: own.outputs[at] for at, to in self._stacks.items() if to is not None}
            segment = self._segment(gradient, bodies, number, given | popped)
            if number == 0:
                segment.outputs[:-1] = gradient.outputs
            for at in popped:
                segment.outputs[at] = Value(tf.variant, ())
            segments.append(segment)
        return segments


def _varying(loop: Node) -> list[int]:
    """Returns the positions of the loop variables that a trip changes, which come first."""
    body = loop.bodies[1]
    fixed = [
        result is parameter for parameter, result in zip(body.batch, body.results, strict=False)
    ]
    return list(range(max(at for at, is_fixed in enumerate(fixed) if not is_fixed) + 1))


def _find_gradient(step: FlatStep, loop: Node) -> tuple[Node, dict[int, int | None]] | None:
    """Finds the loop that pops this loop's stacks, and each stack's position among its inputs."""
    readers = _readers(step.nodes)
    returned = {value.storage for value in (*step.results, *step.kept)}
    pushed = [
        at
        for at in _only_changed_by(loop, "TensorListPushBack")
        if (held := loop.inputs[at].holding) and not held.length
        if loop.outputs[at] not in returned
    ]
    others = {reader for at in pushed for reader in readers[loop.outputs[at]]}
    if len(others) != 1 or sum(loop.outputs[at].bytes for at in pushed) < _SMALLEST_STACKS:
        return None
    (gradient,) = others
    if not (_counts_trips(gradient) and _runs_as_often(gradient, loop)):
        return None
    popped = {
        gradient.inputs[at].storage: at
        for at in _only_changed_by(gradient, "TensorListPopBack")
        if not readers[gradient.outputs[at]] and gradient.outputs[at] not in returned
    }
    stacks = {at: popped.get(loop.outputs[at]) for at in pushed}
    if any(len(readers[loop.outputs[at]]) != (to is not None) for at, to in stacks.items()):
        return None
    return gradient, stacks


def _written_once(step: FlatStep, loop: Node) -> list[int]:
    """Finds the lists that start unset and get one entry on each trip, as an RNN's outputs do."""
    unset = {node.outputs[0] for node in step.nodes if node.kind == "TensorListReserve"}
    counters = {loop.bodies[1].batch[at] for at in _counters(loop)}
    return [
        at
        for at, setter in _only_changed_by(loop, "TensorListSetItem").items()
        if loop.inputs[at].storage in unset and setter.inputs[1].storage in counters
    ]


def _replace(step: FlatStep, whole: Node, parts: list[Node], gone: set[Value]) -> None:
    at = step.nodes.index(whole)
    step.nodes[at : at + 1] = parts
    views = [node for node in step.nodes if any(each.storage in gone for each in node.outputs)]
    step.nodes = [node for node in step.nodes if node not in views]
    for node in step.nodes:
        node.after = [parts[-1] if each is whole or each in views else each for each in node.after]


def cut_loops(step: FlatStep, constants: Constants) -> None:
    """Cut the step's own loops. One inside another loop or a branch stays whole."""
    for loop in [node for node in step.nodes if node.trips >= 4 and _counts_trips(node)]:
        found = _find_gradient(step, loop) if loop in step.nodes else None
        if found is None:
            continue
        gradient, stacks = found
        cutter = _Cutter(loop, gradient, stacks)
        forward = cutter.forward(constants, _written_once(step, loop))
        emptied = {gradient.outputs[at] for at in stacks.values() if at is not None}
        _replace(step, gradient, cutter.backward(forward), emptied)
        _replace(step, loop, forward, {loop.outputs[at] for at in stacks})
