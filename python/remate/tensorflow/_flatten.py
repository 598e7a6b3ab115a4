"""Turns a traced function into flat nodes: calls inlined, constants folded, views marked."""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from remate._core import Phase
from remate.tensorflow import _private
from remate.tensorflow._function import make_definition
from remate.tensorflow._nodes import Constants, FlatStep, Node, Value
from remate.tensorflow._sizes import Sizer, unsupported

_IDENTITIES = {"Identity", "IdentityN", "StopGradient", "PreventGradient"}
_VIEWS = {"Reshape", "Squeeze", "ExpandDims", "Bitcast", "EnsureShape", "ReadVariableOp"}
_SLICES = {"Slice", "StridedSlice", "Split", "SplitV", "Unpack"}
_VARIABLE_READERS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_CONDITIONALS = {"If", "StatelessIf", "Case", "StatelessCase"}
_PHASES = (Phase.FORWARD, Phase.BACKWARD, Phase.UPDATE)
_LONGEST_ORDERED_SUM = 9  # beyond this AddN adds in groups, not from left to right


def _in_order(graph: Any) -> list[Any]:
    """The graph's ops in their own order, as far as their edges allow."""
    ops = graph.get_operations()
    position = {op: index for index, op in enumerate(ops)}
    followers = defaultdict(list)
    waiting = []
    for index, op in enumerate(ops):
        earlier = {position[tensor.op] for tensor in op.inputs}
        earlier.update(position[control] for control in op.control_inputs)
        waiting.append(len(earlier))
        for other in earlier:
            followers[other].append(index)
    ready = [index for index, count in enumerate(waiting) if count == 0]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(ops[index])
        for follower in followers[index]:
            waiting[follower] -= 1
            if waiting[follower] == 0:
                heapq.heappush(ready, follower)
    return ordered


def _may_share_rows(part: Value, whole: Value) -> bool:
    """TensorFlow returns a slice of whole rows as a window that keeps all of its parent alive."""
    row = [size for size in whole.shape[1:] if size != 1]
    sizes = [size for size in part.shape if size != 1]
    return not part.exact or sizes[len(sizes) - len(row) :] == row


class _Flattener:
    def __init__(self, constants: Constants, sizer: Sizer, phase: Phase = Phase.FORWARD) -> None:
        self.nodes: list[Node] = []
        self._constants = constants
        self._sizer = sizer
        self._phase = phase

    def add_graph(
        self,
        graph: Any,
        arguments: Sequence[Value],
        *,
        prefix: str = "",
        after: Sequence[Node] = (),
        phase_starts: Sequence[int] = (),
    ) -> list[Value]:
        """Append the graph's ops and return its results. `phase_starts` are op counts."""
        values = {tensor.op: [value] for tensor, value in zip(graph.inputs, arguments, strict=True)}
        created = {op: index for index, op in enumerate(graph.get_operations())}
        nodes_of: dict[Any, list[Node]] = defaultdict(list)
        for op in _in_order(graph):
            if op in values:
                continue
            if phase_starts:
                self._phase = _PHASES[bisect.bisect_right(phase_starts, created[op])]
            inputs = [values[tensor.op][tensor.value_index] for tensor in op.inputs]
            waits = [*after, *(node for other in op.control_inputs for node in nodes_of[other])]
            first = len(self.nodes)
            values[op] = self._add_op(op, prefix + op.name, inputs, waits)
            nodes_of[op] = self.nodes[first:] or waits
        return [values[tensor.op][tensor.value_index] for tensor in graph.outputs]

    def _add_op(self, op: Any, name: str, inputs: list[Value], after: list[Node]) -> list[Value]:
        if op.type == "Const":
            elements = tf.make_ndarray(op.get_attr("value"))
            return [self._constants.get(elements, op.outputs[0].dtype)]
        if op.type in _IDENTITIES:
            return [self._add_identity(name, value, after) for value in inputs]

        definition = tf.compat.v1.NodeDef(op=op.type, name=name, device=op.device)
        for key, attribute in op.node_def.attr.items():
            if not key.startswith("_"):  # placement and lowering hints about the old graph
                definition.attr[key].CopyFrom(attribute)
        node = Node(definition, inputs, [], self._phase, after)
        self._check_supported(node, op)

        if op.type in _CALLS:
            body = _private.called_graph(op, op.get_attr("f").name, op.inputs)
            return self.add_graph(body, inputs, prefix=f"{name}/", after=after)
        if op.type in _CONDITIONALS:
            self._add_branches(node, op)
        else:
            self._describe(node, op)
            if node.outputs and all(value.tensor is not None for value in node.outputs):
                return node.outputs
        if op.type == "AddN" and self._is_ordered_sum(node):
            return [self._add_pairwise(node)]
        self.nodes.append(node)
        return node.outputs

    def _add_identity(self, name: str, value: Value, after: list[Node]) -> Value:
        if not after or value.tensor is not None:
            return value
        view = Value(value.dtype, value.shape, value.exact, value.content, view_of=value)
        definition = make_definition("Identity", name, T=value.dtype)
        self.nodes.append(Node(definition, [value], [view], self._phase, after))
        return view

    @staticmethod
    def _check_supported(node: Node, op: Any) -> None:
        if "While" in op.type or op.type.startswith("TensorList"):
            raise unsupported(
                node, "a loop holds memory that the graph does not show; unroll it (unroll=True)"
            )
        if any(tensor.dtype in (tf.variant, tf.resource) for tensor in op.outputs):
            raise unsupported(node, "its output is an opaque object of unknown size")
        if op.type in _CALLS and op.node_def.attr["_XlaMustCompile"].b:
            raise unsupported(node, "XLA hides its memory; remove jit_compile=True")

    def _describe(self, node: Node, op: Any) -> None:
        variables = [value for value in node.inputs if value.variable is not None]
        if variables and node.kind not in _VARIABLE_READERS:
            node.writes = variables
        node.ordered = _private.op_def(node.kind).is_stateful and not variables
        node.outputs = self._sizer.outputs(node, op.outputs)
        if not node.outputs or node.outputs[0].tensor is not None:
            return
        if node.kind in _VIEWS and not node.ordered:
            node.outputs[0].view_of = node.inputs[0]
        if node.kind in _SLICES:
            whole = node.inputs[-1 if node.kind == "Split" else 0]
            node.copies = any(_may_share_rows(part, whole) for part in node.outputs)

    def _add_branches(self, node: Node, op: Any) -> None:
        """A conditional stays one node; its branches are flattened only to size it."""
        if "Case" in op.type:
            functions = op.get_attr("branches")
        else:
            functions = [op.get_attr("then_branch"), op.get_attr("else_branch")]
        results = []
        for function in functions:
            body = _private.called_graph(op, function.name, op.inputs[1:])
            branch = _Flattener(self._constants, self._sizer, self._phase)
            results.append(branch.add_graph(body, node.inputs[1:], prefix=f"{node.name}/"))
            node.branches.append(branch.nodes)
        inner = [each for branch_nodes in node.branches for each in branch_nodes]
        node.writes = list(dict.fromkeys(value for each in inner for value in each.writes))
        node.ordered = any(each.ordered for each in inner)
        for choices in zip(*results, strict=True):
            shapes = {value.shape for value in choices}
            if len({len(shape) for shape in shapes}) > 1:
                raise unsupported(node, "its branches return tensors of different ranks")
            largest = tuple(max(sizes) for sizes in zip(*shapes, strict=True))
            exact = len(shapes) == 1 and all(value.exact for value in choices)
            node.outputs.append(Value(choices[0].dtype, largest, exact))

    @staticmethod
    def _is_ordered_sum(node: Node) -> bool:
        is_plain_float = node.outputs[0].dtype in (tf.float32, tf.float64)
        return is_plain_float and 2 < len(node.inputs) <= _LONGEST_ORDERED_SUM

    def _add_pairwise(self, node: Node) -> Value:
        """AddN starts with whichever input it can overwrite, so a plan would change its rounding.

        Single additions keep their order, and need not hold all terms at once.
        """
        total, like = node.inputs[0], node.outputs[0]
        for index, term in enumerate(node.inputs[1:]):
            definition = make_definition("AddV2", f"{node.name}/{index}", T=like.dtype)
            partial = Value(like.dtype, like.shape, like.exact)
            self.nodes.append(Node(definition, [total, term], [partial], node.phase, node.after))
            total = partial
        return total


def flatten(
    function: Any, phase_starts: Sequence[int], constants: Constants, sizer: Sizer
) -> FlatStep:
    """Flatten a concrete function whose own arguments have static shapes."""
    variables = {id(variable.handle): variable for variable in function.variables}
    captured = []
    for tensor in function.captured_inputs:
        variable = variables.get(id(tensor))
        name = "captured tensor" if variable is None else variable.name
        captured.append(
            Value(tensor.dtype, tuple(tensor.shape), tensor=tensor, variable=variable, name=name)
        )
    own_inputs = function.graph.inputs[: len(function.graph.inputs) - len(captured)]
    batch = [Value(tensor.dtype, tuple(tensor.shape), name="batch") for tensor in own_inputs]
    flattener = _Flattener(constants, sizer)
    results = flattener.add_graph(function.graph, batch + captured, phase_starts=phase_starts)
    return FlatStep(batch, captured, flattener.nodes, results)
