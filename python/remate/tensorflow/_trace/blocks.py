"""Sizes a block: a conditional or loop that is planned as one node with flattened bodies."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from remate.tensorflow._compat import private
from remate.tensorflow._trace import lists, variables
from remate.tensorflow._trace.nodes import (
    Constants,
    FlatStep,
    Holding,
    Node,
    Value,
    parse_device,
    unsupported,
)
from remate.tensorflow._trace.sizes import Sizer
from remate.tensorflow._trace.trips import Trips, count_trips, find_counters

CONDITIONALS = {"If", "StatelessIf", "Case", "StatelessCase"}
LOOPS = {"While", "StatelessWhile"}
_MOST_PASSES = 4  # sizes that still change after this many passes over a body never settle

FlattenBody = Callable[[Any, list[Value]], tuple[list[Node], list[Value]]]


def branch_names(op: Any) -> list[str]:
    if "Case" in op.type:
        return [function.name for function in op.get_attr("branches")]
    return [op.get_attr("then_branch").name, op.get_attr("else_branch").name]


def _parameter(value: Value, *, varies: bool) -> Value:
    """Returns the value that a body sees for an input. A list's bytes count outside the body."""
    inner = lists.like(value)
    inner.content = None if varies else value.content
    if held := value.holding:
        inner.holding = replace(held, bytes=0, borrowed=frozenset(), origin=inner, pushed=0)
    return inner


def _in_branch(value: Value, name: str, index: int) -> Value:
    """A gradient's branch reads what the same forward branch stored, so pick that Optional."""
    choices = value.holding.by_branch if value.holding and "_grad" in name else ()
    return choices[index] if index < len(choices) else value


def _alias(value: Value) -> Value:
    """Returns an empty output in place of one that forwards an input. Readers use the input."""
    return Value(value.dtype, (0,))


def _passes_through(graph: Any, position: int) -> bool:
    tensor = graph.outputs[position]
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor is graph.inputs[position]


def _unstable_variables(body: FlatStep) -> set[Value]:
    """Returns the variables that the body writes or copies on read: their buffer may change."""
    changers = [node for node in body.nodes if node.writes or variables.makes_reads_copy(node)]
    return {value for node in changers for value in node.inputs}


def _grown(outer: Holding, inner: Holding, times: int, *, is_read: bool = True) -> Holding:
    """Sizes the list `outer` after `times` runs of a body. `inner` is the result of one run."""
    pushed = times * max(0, inner.pushed)
    grown = replace(
        inner,
        length=outer.length + pushed,
        exact=outer.exact and inner.pushed == 0,
        # The input's entries are freed with the input, unless the result is read later.
        bytes=outer.bytes * is_read + times * inner.bytes,
        borrowed=inner.borrowed | (outer.borrowed if is_read else frozenset()),
        origin=outer.origin,
        pushed=outer.pushed + pushed,
    )
    return lists.capped(grown)


class Blocks:
    def __init__(self, constants: Constants, sizer: Sizer, flatten_body: FlattenBody) -> None:
        self._constants = constants
        self._sizer = sizer
        self._flatten_body = flatten_body

    def describe_conditional(self, node: Node, op: Any) -> list[Value]:
        """Fill in the node, and return the values that stand for the op's outputs."""
        selector, *arguments = node.inputs
        passed = [value for value in dict.fromkeys(arguments) if value.tensor is None]
        choices = []
        for index, name in enumerate(branch_names(op)):
            inner = {
                value: _parameter(_in_branch(value, name, index), varies=False) for value in passed
            }
            graph = private.called_graph(op, name, op.inputs[1:])
            nodes, results = self._flatten_body(
                graph, [inner.get(each, each) for each in arguments]
            )
            node.bodies.append(FlatStep(list(inner.values()), [], nodes, results))
            outer = {parameter: value for value, parameter in inner.items()}
            choices.append([self._leave_branch(result, outer) for result in results])
        node.inputs = [selector, *passed]

        values = []
        for candidates in zip(*choices, strict=True):
            if any(each.holding and each.holding.is_optional for each in candidates):
                value = lists.one_of_branches(candidates)
            else:
                value = functools.reduce(functools.partial(lists.either, node), candidates)
            is_input = value.tensor is not None or value in passed
            if not is_input and value.dtype == tf.resource:
                raise unsupported(node, "its branches return different variables")
            values.append(value if is_input else replace(value, view_of=None))
            node.outputs.append(_alias(value) if is_input else values[-1])
        self._close(node)
        return values

    @staticmethod
    def _leave_branch(result: Value, outer: dict[Value, Value]) -> Value:
        if result in outer:
            return outer[result]
        held = result.holding
        if held is None or held.origin is None:
            return result
        source = outer[held.origin].holding or Holding()
        return replace(result, holding=_grown(source, held, 1), view_of=None)

    def describe_loop(self, node: Node, op: Any) -> list[Value]:
        """Fill in the node, and return the values that stand for the op's outputs."""
        condition_graph, body_graph = (
            private.called_graph(op, op.get_attr(name).name, op.outputs)
            for name in ("cond", "body")
        )
        values = list(node.inputs)
        varying = [at for at in range(len(values)) if not _passes_through(body_graph, at)]
        fixed = [at for at, each in enumerate(values) if each.tensor is None and at not in varying]
        starts = [values[at] for at in varying]

        def flatten(graph: Any, largest: list[Value]) -> FlatStep:
            arguments = list(node.inputs)
            for at, value in zip(varying, largest, strict=True):
                arguments[at] = _parameter(value, varies=True)
            for at in fixed:
                arguments[at] = _parameter(arguments[at], varies=False)
            nodes, results = self._flatten_body(graph, arguments)
            if graph is body_graph:
                results = [results[at] for at in varying] + [arguments[at] for at in fixed]
            return FlatStep([arguments[at] for at in varying + fixed], [], nodes, results)

        largest = list(map(lists.like, starts))
        for _ in range(_MOST_PASSES):
            condition, body = flatten(condition_graph, largest), flatten(body_graph, largest)
            counters = find_counters(starts, body)
            trips = count_trips(condition, counters)
            ends = [
                self._leave_loop(node, start, body, index, trips, bool(op.outputs[at].consumers()))
                for index, (at, start) in enumerate(zip(varying, starts, strict=True))
            ]
            if list(map(lists.outline, ends)) == list(map(lists.outline, largest)):
                break
            largest = ends
        else:
            raise unsupported(node, "a loop variable grows on every trip; give it a fixed shape")

        for index, at in enumerate(varying):
            values[at] = ends[index]
            if index in counters and trips.most < math.inf and (trips.exact or at == 0):
                last = counters[index].start + counters[index].step * int(trips.most)
                values[at] = self._sizer.known(last, ends[index].dtype, trips.exact)
                ends[index] = ends[index] if trips.exact else values[at]
        node.inputs = [node.inputs[at] for at in varying + fixed]
        node.outputs = ends
        node.bodies = [condition, body]
        node.trips = int(trips.most) if trips.most < math.inf else 1
        self._close(node)
        node.outputs += map(_alias, node.inputs[len(ends) :])
        body.results += body.captured
        return values

    @staticmethod
    def _leave_loop(
        node: Node, start: Value, body: FlatStep, index: int, trips: Trips, is_read: bool
    ) -> Value:
        """Returns a value as large as the loop variable at `index` can be on any trip."""
        result, parameter = body.results[index], body.batch[index]
        if result.dtype == tf.resource:
            raise unsupported(node, "a loop variable stands for different variables")
        inner = result.holding
        if inner is None or start.holding is None:
            return lists.like(lists.either(node, start, result))
        if inner.origin is not parameter:
            if inner.pushed > 0 and inner.origin:
                raise unsupported(node, "its lists grow and change places")
            alone = replace(result, holding=lists.standing_alone(inner))
            return lists.like(lists.either(node, start, alone))

        if inner.pushed > 0 and trips.most == math.inf:
            raise unsupported(
                node, "it keeps tensors from an unknown number of trips; give maximum_iterations"
            )
        copied = sum(each.bytes for each in inner.borrowed & _unstable_variables(body))
        inner = replace(inner, bytes=inner.bytes + copied * max(1, inner.pushed))
        times = int(trips.most) if trips.most < math.inf else start.holding.length
        return Value(tf.variant, (), holding=_grown(start.holding, inner, times, is_read=is_read))

    def _close(self, node: Node) -> None:
        """Adds the residents that the bodies use to the node's inputs, and copies their effects."""
        inner = [each for body in node.bodies for each in body.nodes]
        devices = {parse_device(each.definition.device) for each in inner}
        if len({device for device in devices if device[0]}) > 1:
            raise unsupported(
                node,
                "it runs on several devices; move it inside strategy.run. If it is Keras's loss "
                "scaling, use mixed_bfloat16, or compile with auto_scale_loss=False",
            )
        node.writes = list(dict.fromkeys(value for each in inner for value in each.writes))
        node.ordered = any(each.ordered for each in inner)
        used = [value for each in inner for value in each.inputs]
        used += [value for body in node.bodies for value in body.results]
        used += [variables.whole_range(self._constants)] if node.writes else []
        residents = [value for value in dict.fromkeys(used) if value.tensor is not None]
        node.inputs += residents
        for body in node.bodies:
            body.captured = residents
