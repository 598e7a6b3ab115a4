"""Works out how often a loop runs, from its counters and its condition."""

import math
from dataclasses import dataclass

from remate.tensorflow._trace.nodes import FlatStep, Value

_STEPS = {"AddV2": 1, "Add": 1, "Sub": -1}
# Each comparison maps to the counter's direction towards its limit, and whether the limit is
# inclusive.
_COMPARISONS = {
    "Less": (1, False),
    "LessEqual": (1, True),
    "Greater": (-1, False),
    "GreaterEqual": (-1, True),
}


@dataclass(frozen=True)
class Counter:
    start: int
    step: int


@dataclass(frozen=True)
class Trips:
    most: float  # infinite if nothing bounds it
    exact: bool


def _integer(value: Value) -> int | None:
    is_known = value.content is not None and value.dtype.is_integer and value.shape == ()
    return int(value.content) if is_known else None


def find_counters(starts: list[Value], body: FlatStep) -> dict[int, Counter]:
    """Finds the loop variables that have a constant start and a constant step, by position."""
    makers = {node.outputs[0]: node for node in body.nodes if node.kind in _STEPS}
    counters = {}
    for position, start in enumerate(starts):
        node = makers.get(body.results[position].storage)
        if node is None or node.inputs[0].storage is not body.batch[position]:
            continue
        first, change = _integer(start), _integer(node.inputs[1])
        if first is not None and change and start.exact and node.inputs[1].exact:
            counters[position] = Counter(first, change * _STEPS[node.kind])
    return counters


def _compare(counter: Counter, limit: Value, side: int, inclusive: bool) -> Trips:
    end = _integer(limit)
    # A limit that is not exact is an upper bound, which says nothing about counting down to it.
    if end is None or counter.step * side < 0 or not (limit.exact or side > 0):
        return Trips(math.inf, False)
    distance = (end - counter.start) * side + inclusive
    return Trips(max(0, -(-distance // abs(counter.step))), limit.exact)


def count_trips(condition: FlatStep, counters: dict[int, Counter]) -> Trips:
    makers = {value: node for node in condition.nodes for value in node.outputs}
    counter_of = {condition.batch[position]: each for position, each in counters.items()}

    def while_true(value: Value) -> Trips:
        if value.content is not None and value.exact:
            return Trips(math.inf if bool(value.content) else 0, True)
        node = makers.get(value.storage)
        if node is not None and node.kind in ("LogicalAnd", "LogicalOr"):
            first, second = map(while_true, node.inputs)
            exact = first.exact and second.exact
            return Trips((min if "And" in node.kind else max)(first.most, second.most), exact)
        if node is not None and node.kind in _COMPARISONS:
            side, inclusive = _COMPARISONS[node.kind]
            left, right = node.inputs
            if left.storage in counter_of:
                return _compare(counter_of[left.storage], right, side, inclusive)
            if right.storage in counter_of:
                return _compare(counter_of[right.storage], left, -side, inclusive)
        return Trips(math.inf, False)

    return while_true(condition.results[0])
