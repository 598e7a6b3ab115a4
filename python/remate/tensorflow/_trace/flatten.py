"""Turns a traced function into flat nodes: calls inlined, constants folded, views marked."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from remate._errors import UnsupportedError
from remate._probing import Probe
from remate.tensorflow._compat import private
from remate.tensorflow._trace import blocks, effects, gathers, lists
from remate.tensorflow._trace.function import NAME_PREFIX, make_definition, replace_definition
from remate.tensorflow._trace.nodes import XLA, FlatStep, Node, Value, in_order, unsupported
from remate.tensorflow._trace.prelude import Observed
from remate.tensorflow._trace.shape_reads import read_shapes_early
from remate.tensorflow._trace.sizes import Sizer

IDENTITIES = {"Identity", "IdentityN", "StopGradient", "PreventGradient"}
CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
_VIEWS = {"Reshape", "Squeeze", "ExpandDims", "Bitcast", "EnsureShape", "ReadVariableOp"}
_SLICES = {"Slice", "StridedSlice", "Split", "SplitV", "Unpack"}
_VARIABLE_READERS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_COLLECTIVES = ("Collective", "Nccl")
_LOWERING = "_lower_using_switch_merge"  # without it, oneDNN would not see a body's ops
_LONGEST_ORDERED_SUM = 9  # beyond this AddN adds in groups, not from left to right

Hint = Callable[[Node], list[Value] | None]
"""Looks up the outputs of an op that the `Sizer` could not size. Returns None if unknown."""


def _may_share_rows(part: Value, whole: Value) -> bool:
    """Whether a slice may be whole rows, which TensorFlow returns as a view of its parent."""
    row = [size for size in whole.shape[1:] if size != 1]
    sizes = [size for size in part.shape if size != 1]
    return not part.exact or sizes[len(sizes) - len(row) :] == row


def _mark_sharing(node: Node) -> None:
    if node.kind in _VIEWS | IDENTITIES and not node.ordered:
        for output, source in zip(node.outputs, node.inputs, strict=False):
            output.view_of = source
    if node.kind in _SLICES:
        whole = node.inputs[-1 if node.kind == "Split" else 0]
        node.copies = any(_may_share_rows(part, whole) for part in node.outputs)


class Flattener:
    def __init__(
        self,
        sizer: Sizer,
        *,
        split_sums: bool = True,
        observed: Observed | None = None,
        hint: Hint = lambda node: None,
        row_counts: gathers.RowCounts | None = None,
    ) -> None:
        self.nodes: list[Node] = []
        self._split_sums = split_sums
        self._constants = sizer.constants
        self._sizer = sizer
        self._observed = observed or Observed()
        self._hint = hint
        self._row_counts = row_counts

    def add_graph(
        self,
        graph: Any,
        arguments: Sequence[Value],
        caller: Node | None = None,
        after: Sequence[Node] = (),
    ) -> list[Value]:
        """Append the graph's ops and return its results."""
        values = {tensor.op: [value] for tensor, value in zip(graph.inputs, arguments, strict=True)}
        nodes_of: dict[Any, list[Node]] = defaultdict(list)
        for op in in_order(graph.get_operations()):
            if op in values:
                continue
            inputs = [values[tensor.op][tensor.value_index] for tensor in op.inputs]
            waits = [*after, *(node for other in op.control_inputs for node in nodes_of[other])]
            first = len(self.nodes)
            values[op] = self.add_op(op, inputs, waits, caller)
            nodes_of[op] = self.nodes[first:] or waits
            for node in self.nodes[first:] if op in self._observed.early else ():
                node.is_early = True
        return [values[tensor.op][tensor.value_index] for tensor in graph.outputs]

    def add_op(
        self, op: Any, inputs: list[Value], after: list[Node], caller: Node | None = None
    ) -> list[Value]:
        """Appends the op's nodes, which may be none, and returns its outputs."""
        name = f"{caller.name}/{op.name}" if caller else op.name
        if op.type == "Const":
            elements = tf.make_ndarray(op.get_attr("value"))
            return [self._constants.get(elements, op.outputs[0].dtype)]
        observed = self._observed.outputs.get(op)
        if op.type in IDENTITIES and observed is None:
            return [self._add_identity(name, value, after) for value in inputs]

        device = op.device or (caller.definition.device if caller else "")
        definition = tf.compat.v1.NodeDef(op=op.type, name=name, device=device)
        for key, attribute in op.node_def.attr.items():
            if key in (_LOWERING, XLA) or not key.startswith(
                "_"
            ):  # other private attributes describe the old graph
                definition.attr[key].CopyFrom(attribute)
        node = Node(definition, inputs, [], after)

        if observed is not None:
            return self._add_observed(node, observed)
        if op.type in CALLS and node.is_compiled:
            return self._add_compiled(node, op)
        if op.type in CALLS:
            return self._inline(node, op, op.get_attr("f").name, first_argument=0)
        # A `Defun`, as in tf.nn.ctc_loss, is called by its name.
        if private.op_def(op.type) is None:
            return self._inline(node, op, op.type, first_argument=0)
        if op.type in blocks.CONDITIONALS | blocks.LOOPS:
            return self._add_block(node, op)
        if any(tensor.dtype == tf.resource for tensor in op.outputs):
            raise unsupported(node, "it makes an object of unknown size; make that outside")
        self._describe(node, op)
        if node.outputs and all(value.tensor is not None for value in node.outputs):
            return node.outputs
        if op.type == "AddN" and self._split_sums and self._is_ordered_sum(node):
            return [self._add_pairwise(node)]
        values = node.outputs
        # Readers of a constant output use the constant, so the op's own output counts as empty.
        node.outputs = [each if each.tensor is None else Value(each.dtype, (0,)) for each in values]
        self.nodes.append(node)
        return values

    def _inline(self, node: Node, op: Any, name: str, first_argument: int) -> list[Value]:
        if name.startswith(NAME_PREFIX):
            raise unsupported(node, "it was planned with a budget of its own")
        body = private.called_graph(op, name, op.inputs[first_argument:])
        return self.add_graph(body, node.inputs[first_argument:], node, node.after)

    def _add_compiled(self, node: Node, op: Any) -> list[Value]:
        """Adds an XLA call as one op to probe, because XLA has its own rounding and buffers."""
        inner = Flattener(self._sizer, split_sums=False)
        results = inner._inline(node, op, op.get_attr("f").name, first_argument=0)
        if any(each.writes or each.ordered for each in inner.nodes):
            raise unsupported(
                node,
                "it is compiled and changes a state, so it cannot run once more to be measured; "
                "remove jit_compile=True",
            )
        # Probes are cached across processes, where function names can clash, so hash the body.
        ops = FlatStep([], [], inner.nodes, []).all_nodes()
        outline = [(each.signature(), [value.shape for value in each.outputs]) for each in ops]
        node.definition.attr["_body"].s = hashlib.sha256(repr(outline).encode()).digest()
        node.outputs = list(map(lists.like, results))
        self.nodes.append(node)
        values = []
        for result, output in zip(results, node.outputs, strict=True):
            is_shape = result.content is not None and result.dtype.is_integer
            output.content = result.content if is_shape and not result.exact else None
            is_known = result.dtype == tf.resource or (is_shape and result.tensor is not None)
            values.append(result if is_known else output)
        return values

    def _add_observed(self, node: Node, outputs: list[Value]) -> list[Value]:
        node.outputs, node.is_observed = outputs, True
        node.ordered = private.op_def(node.kind).is_stateful
        _mark_sharing(node)
        if not node.is_view:
            node.probe = Probe(workspace=sum(value.bytes for value in (*node.inputs, *outputs)))
        self.nodes.append(node)
        return outputs

    def _add_block(self, node: Node, op: Any) -> list[Value]:
        def flatten_body(graph: Any, arguments: list[Value]) -> tuple[list[Node], list[Value]]:
            inner = Flattener(self._sizer, hint=self._hint, row_counts=self._row_counts)
            return inner.nodes, inner.add_graph(graph, arguments, node)

        selector = node.inputs[0]
        if "If" in op.type and selector.tensor is not None and selector.content is not None:
            taken = blocks.branch_names(op)[0 if bool(selector.content) else 1]
            return self._inline(node, op, taken, first_argument=1)
        sizer = blocks.Blocks(self._constants, self._sizer, flatten_body)
        describe = sizer.describe_loop if op.type in blocks.LOOPS else sizer.describe_conditional
        values = describe(node, op)
        self.nodes.append(node)
        return values

    def _add_identity(self, name: str, value: Value, after: list[Node]) -> Value:
        if not after or value.tensor is not None:
            return value
        view = replace(value, view_of=value)
        definition = make_definition("Identity", name, T=value.dtype)
        self.nodes.append(Node(definition, [value], [view], after))
        return view

    def _describe(self, node: Node, op: Any) -> None:
        variables = [value for value in node.inputs if value.variable is not None]
        if variables and node.kind not in _VARIABLE_READERS:
            node.writes = variables
        effects.refuse_if_hidden(node)
        effects.isolate_callback(node)
        is_stateful = private.op_def(node.kind).is_stateful and not variables
        node.ordered = is_stateful or effects.may_hide_state(node.kind)
        leading = self._observed.leading_sizes.get(op, ())
        if node.kind == gathers.KIND:
            leading = (gathers.gathered_rows(node),)
        try:
            node.outputs = self._sizer.outputs(node, op.outputs, leading)
        except UnsupportedError:
            if (hinted := self._hint(node)) is None:
                raise
            node.outputs = list(map(lists.like, hinted))
        if node.kind == gathers.KIND and self._row_counts and node.inputs[0].content is not None:
            counts = self._row_counts.bound(node)
            node.outputs = [self._sizer.known(counts, node.inputs[0].dtype, exact=False)]
        if node.kind.startswith(_COLLECTIVES):
            node.ordered = True
            node.probe = Probe(workspace=node.inputs[0].bytes if node.inputs else 0)
        if node.outputs and node.outputs[0].tensor is None:
            _mark_sharing(node)

    @staticmethod
    def _is_ordered_sum(node: Node) -> bool:
        is_plain_float = node.outputs[0].dtype in (tf.float32, tf.float64)
        return is_plain_float and 2 < len(node.inputs) <= _LONGEST_ORDERED_SUM

    def _add_pairwise(self, node: Node) -> Value:
        """Replaces an AddN with a chain of additions, and returns the sum.

        AddN starts with whichever input it can overwrite, so a plan would change its rounding.
        Single additions keep their order, and need not hold all terms at once.
        """
        total, like = node.inputs[0], node.outputs[0]
        for index, term in enumerate(node.inputs[1:]):
            definition = replace_definition(node.definition, "AddV2", T=like.dtype)
            definition.name += f"/{index}"
            partial = Value(like.dtype, like.shape, like.exact)
            self.nodes.append(Node(definition, [total, term], [partial], node.after))
            total = partial
        return total


def _captured(tensor: Any) -> Value:
    variable = private.variable_spec(tensor) if tensor.dtype == tf.resource else None
    if variable is not None and not variable.shape.is_fully_defined():
        variable = tf.TensorSpec(tf.raw_ops.VariableShape(input=tensor).numpy(), variable.dtype)
    name = "captured tensor" if variable is None else "variable"
    return Value(tensor.dtype, tuple(tensor.shape), tensor=tensor, variable=variable, name=name)


def flatten(
    function: Any,
    sizer: Sizer,
    batch: Sequence[Value] = (),
    observed: Observed | None = None,
    hint: Hint = lambda node: None,
) -> FlatStep:
    """Flatten a concrete function. `batch` sizes its first arguments, if their shapes are open.

    Its late arguments, which TensorFlow makes for each call, come last in the step's batch.
    """
    graph = function.graph
    observed = observed or Observed()
    outside = dict(zip(map(id, graph.internal_captures), graph.external_captures, strict=True))
    arguments = []
    for at, tensor in enumerate(graph.inputs):
        if id(tensor) in outside:
            arguments.append(_captured(outside[id(tensor)]))
            continue
        value = batch[at] if at < len(batch) else Value(tensor.dtype, tuple(tensor.shape))
        (seen,) = observed.outputs.get(tensor.op, [value])
        arguments.append(replace(value if seen.content is None else seen, name="input"))
    row_counts, is_settled = gathers.RowCounts(), False
    while not is_settled:
        flattener = Flattener(sizer, observed=observed, hint=hint, row_counts=row_counts)
        results = flattener.add_graph(graph, arguments)
        is_settled = row_counts.settle()
    given = [value for value in arguments if value.tensor is None]
    captured = [value for value in arguments if value.tensor is not None]
    step = FlatStep(given, captured, flattener.nodes, results)
    read_shapes_early(step)
    return step
