"""Reads the ops behind some tensors and their gradients, out of a graph that is being built.

Unlike a traced function, this graph is the user's and stays in use. So each node stands for an op
that remains, and the forward pass must not come to depend on anything that it did not before.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from remate import _core
from remate._errors import UnsupportedError
from remate._probing import Probe
from remate.tensorflow._compat import private
from remate.tensorflow._trace import blocks, effects, lists
from remate.tensorflow._trace.capture import Capturer
from remate.tensorflow._trace.flatten import CALLS, IDENTITIES, Flattener
from remate.tensorflow._trace.function import make_definition
from remate.tensorflow._trace.nodes import FlatStep, Node, Value, in_order, is_compiled
from remate.tensorflow._trace.onednn import FUSED_GRADIENTS, fuse_biases, pool_choices
from remate.tensorflow._trace.program import Records

_PLACEHOLDERS = {"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"}
# A repeat must see the value that the first run saw, so a variable's read is never made again.
_VARIABLES = {"Variable", "VariableV2", "VarHandleOp", "ReadVariableOp"}
_V1_CONTROL_FLOW = {"Switch", "RefSwitch", "Merge", "Enter", "RefEnter"}
_COMPOSITES = CALLS | blocks.CONDITIONALS | blocks.LOOPS
_GUESSED_SIZE = 32  # stands for an unknown dimension when there is no budget to keep
_LARGEST_FOLDED = 10 * 2**20  # bytes; the runtime folds no larger result into a constant


def _earlier(op: Any) -> list[Any]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def _is_resident(op: Any) -> bool:
    makes_resource = any(tensor.dtype == tf.resource for tensor in op.outputs)
    is_source = makes_resource and op.type not in _COMPOSITES | IDENTITIES
    return is_source or op.type in _PLACEHOLDERS | _VARIABLES


def _ancestors(tensors: Sequence[Any]) -> set[Any]:
    found, stack = set(), [tensor.op for tensor in tensors]
    while stack:
        op = stack.pop()
        if op.type in _V1_CONTROL_FLOW:
            raise UnsupportedError(
                f"Remate cannot plan op '{op.name}' ({op.type}): call "
                "tf.compat.v1.enable_control_flow_v2() before building the graph"
            )
        if op not in found:
            found.add(op)
            stack += _earlier(op)
    return found


def _unused_partners(ops: set[Any]) -> list[Any]:
    """Returns the filter and bias gradients that share an input with those in `ops`.

    oneDNN pairs a function's gradients before pruning it, so unused ones affect the pairs too.
    """
    shared = [op.inputs[-1] for op in ops if op.type in FUSED_GRADIENTS]
    return [
        reader.outputs[0]
        for tensor in shared
        for reader in tensor.consumers()
        if reader.type in FUSED_GRADIENTS and reader.graph.building_function
    ]


def _needs(ops: list[Any]) -> dict[Any, frozenset[Any]]:
    """Maps each op to its needs: the placeholders to feed and the stateful ops run to fetch it."""
    needs: dict[Any, frozenset[Any]] = {}
    for op in ops:
        needs[op] = frozenset().union(*(needs[other] for other in _earlier(op)))
        has_effect = op.op_def.is_stateful and op.type not in _VARIABLES
        if not op.graph.building_function and (has_effect or op.type in _PLACEHOLDERS):
            needs[op] |= {op}
    return needs


class Subgraph:
    def __init__(
        self, ys: Sequence[Any], results: Sequence[Any], *, exact: bool, batch_size: int | None
    ) -> None:
        """With `exact`, every size must be known, and each distinct op is measured."""
        self._exact = exact
        self._batch_size = batch_size
        self._capturer = Capturer()
        self.values: dict[Any, Value] = {}
        """Each tensor's value, keyed by the tensor's `ref()`."""
        self.ops: dict[Node, list[Any]] = {}
        """The ops that a node stands for: one, or a convolution and its bias."""
        self.residents: list[Value] = []
        self._waits: dict[Any, list[Node]] = {}
        self._pinned: list[Value] = []
        self._inner: dict[Node, tuple[list[Node], int]] = {}

        forward, everything = _ancestors(ys), _ancestors([*ys, *results])
        everything |= _ancestors(_unused_partners(everything))
        ops = in_order(op for op in ys[0].graph.get_operations() if op in everything)
        needs = _needs([op for op in ops if op in forward])
        for op in [
            *sorted(needs, key=lambda op: len(needs[op])),
            *(op for op in ops if op not in needs),
        ]:
            self._read(op)

        held = [self.values[tensor.ref()] for tensor in ys]
        self.results = [self.values[tensor.ref()] for tensor in results]
        step = FlatStep([], [], list(self.ops), [*held, *self.results])
        for gone, host in fuse_biases(step).items():
            (other,), (own,) = self.ops.pop(gone), self.ops[host]
            self.ops[host] = [other, own] if other.type == "Conv2D" else [own, other]
        self.ops = {node: self.ops[node] for node in step.nodes}
        self.residents += filter(None, map(pool_choices, self.ops))
        self._measure()
        self._count_folding()
        self._order(needs)

        self.residents += self._capturer.constants.values()
        records = Records(self.residents)
        for node, (op, *_) in self.ops.items():
            records.add(node, _core.Phase.FORWARD if op in needs else _core.Phase.BACKWARD)
        self.capture = records.build("gradients", self.results, held + self._pinned)

    def is_composite(self, node: Node) -> bool:
        return node in self._inner

    def _sized(self, tensor: Any) -> Value:
        """Sizes a tensor from its static shape, taking an open first dimension as the batch."""
        sizes = [None] if tensor.shape.rank is None else tensor.shape.as_list()
        if sizes[:1] == [None] and tensor.shape.rank is not None:
            sizes[0] = self._batch_size
        if tensor.shape.rank is None and tensor.op.type in _PLACEHOLDERS and not self._exact:
            sizes = []  # such as a dropout rate
        if None in sizes and self._exact:
            advice = (
                "pass batch_size=" if None not in sizes[1:] and tensor.shape.rank else "give it one"
            )
            raise ValueError(f"a budget needs the full shape of '{tensor.name}': {advice}")
        shape = tuple(_GUESSED_SIZE if size is None else size for size in sizes)
        return Value(tensor.dtype.base_dtype, shape, name=tensor.name)

    def _read_resident(self, op: Any) -> list[Value]:
        values = list(map(self._sized, op.outputs))
        if values[0].dtype == tf.resource:
            values[0].variable = private.variable_spec(op.outputs[0])
        if op.type == "ReadVariableOp" and self.values[op.inputs[0].ref()].variable is not None:
            values[0].view_of = self.values[op.inputs[0].ref()]  # so that it counts once
        self.residents += values
        return values

    def _read(self, op: Any) -> None:
        inputs = [self.values[tensor.ref()] for tensor in op.inputs]
        waits = [node for other in op.control_inputs for node in self._waits[other]]
        # An op folded to a constant still runs in the user's graph, so wait for what it reads.
        waits += [
            node
            for tensor, value in zip(op.inputs, inputs, strict=True)
            if value.tensor is not None
            for node in self._waits[tensor.op]
        ]
        node = None
        effects.refuse_if_in_place(Node(op.node_def, inputs, []))
        if _is_resident(op):
            values = self._read_resident(op)
        else:
            node, values = self._make_node(op, inputs)
        if node is None:
            waits += [each for tensor in op.inputs for each in self._waits[tensor.op]]
            self._waits[op] = list(dict.fromkeys(waits))
        else:
            node.after = list(dict.fromkeys(waits))
            self._waits[op] = [node]
            self.ops[node] = [op]
        self.values.update(
            (tensor.ref(), value) for tensor, value in zip(op.outputs, values, strict=True)
        )

    def _make_node(self, op: Any, inputs: list[Value]) -> tuple[Node | None, list[Value]]:
        flattener = Flattener(self._capturer.sizer, split_sums=False)
        try:
            values = flattener.add_op(op, list(inputs), [])
        except (UnsupportedError, tf.errors.OpError):
            if self._exact:
                raise
            node = Node(op.node_def, inputs, list(map(self._sized, op.outputs)))
            node.ordered = op.op_def.is_stateful or effects.may_hide_state(op.type)
            return node, node.outputs

        is_folded = values and all(value.tensor is not None for value in values)
        if is_folded and not flattener.nodes:
            return None, values
        if op.type in IDENTITIES:
            values = [replace(value, view_of=value, tensor=None) for value in inputs]
            return Node(make_definition("Identity", op.name), inputs, values), values
        if op.type in _COMPOSITES and not is_compiled(op.node_def):
            inner = FlatStep([], [], flattener.nodes, []).all_nodes()
            outputs = [
                lists.like(each) if each not in inputs else Value(each.dtype, (0,))
                for each in values
            ]
            node = Node(op.node_def, inputs, outputs)
            has_effect = op.op_def.is_stateful or any(each.ordered for each in inner)
            node.ordered = op.type not in CALLS or has_effect
            side_by_side = op.get_attr("parallel_iterations") if "While" in op.type else 1
            self._inner[node] = inner, side_by_side
            self._pinned += [each for each in values if each in inputs]
            is_known = [each in inputs or each.tensor is not None for each in values]
            return node, [
                v if known else o for v, o, known in zip(values, outputs, is_known, strict=True)
            ]

        (node,) = flattener.nodes
        if node.copies:  # the slice may be a view that keeps its parent alive
            self._pinned.append(node.inputs[-1 if node.kind == "Split" else 0])
        node.copies, node.writes = False, []
        node.ordered |= op.op_def.is_stateful or any(
            t.dtype != t.dtype.base_dtype for t in op.outputs
        )
        return node, values

    def _count_folding(self) -> None:
        """Counts the results that the runtime works out ahead and keeps, even without Grappler."""
        constant: set[Value] = set()
        read: dict[Value, None] = {}
        for node, (*_, op) in self.ops.items():
            is_static = all(tensor.shape.is_fully_defined() for tensor in op.outputs)
            is_known = all(each.content is not None or each in constant for each in node.inputs)
            if is_static and is_known and not node.ordered:
                constant.update(node.outputs)
                node.ordered = not node.is_view  # each repeat would be one more constant
            else:
                read.update((each, None) for each in node.inputs if each in constant)
        kept = [each for each in read if each.bytes <= _LARGEST_FOLDED]
        self.residents += [Value(each.dtype, each.shape, name="folded constant") for each in kept]
        # Before the first op, all of them are made at once and then copied.
        folding = 2 * sum(each.bytes for each in constant) - sum(each.bytes for each in kept)
        if first := next((node for node in self.ops if not node.is_view), None):
            first.least_workspace = folding

    def _measure(self) -> None:
        inner_nodes = [each for nodes, _ in self._inner.values() for each in nodes]
        if self._exact:
            nodes = [each for each in [*self.ops, *inner_nodes] if each not in self._inner]
            nodes = [each for each in nodes if all(v.dtype != tf.resource for v in each.inputs)]
            self._capturer.prober.measure(nodes, {})
        for node in self.ops:
            # Ops outside this subgraph may hold an input, so that it cannot be overwritten.
            node.probe = replace(node.probe, reusable=())
        for node, (nodes, side_by_side) in self._inner.items():
            # A call's or block's ops run in any order, so all their tensors may be alive at once.
            sizes = [
                each.probe.workspace + sum(value.bytes for value in each.outputs)
                for each in nodes
                if not each.is_view and each.name != node.name
            ]
            node.probe = Probe(workspace=side_by_side * sum(sizes))

    def _order(self, needs: dict[Any, frozenset[Any]]) -> None:
        """Fixes the order of the forward pass, and puts the backward pass after it.

        An op may wait for another only if that adds nothing to its `_needs`. Ops that fit no such
        chain, like the labels' one-hot, are `loose`: they run at any time and count throughout.
        """
        weight: Counter[frozenset[Any]] = Counter()
        need_of = {node: needs[ops[-1]] for node, ops in self.ops.items() if ops[-1] in needs}
        for node, need in need_of.items():
            weight[need] += sum(value.bytes for value in node.outputs)
        nested: list[frozenset[Any]] = []
        for need, _ in weight.most_common():
            if all(need <= other or other <= need for other in nested):
                nested.append(need)
        self.loose = {node for node, need in need_of.items() if need not in nested}

        previous: list[Node] = []
        for node in self.ops:
            if node.is_view:
                continue
            if node in self.loose:
                node.ordered = True
                size = node.probe.workspace + sum(value.bytes for value in node.outputs)
                self.residents.append(Value(tf.uint8, (size,), name=node.name))
            node.after += previous
            if node in need_of:
                previous = [node]
