"""Makes a graph that is being built follow a plan, by adding repeats and control edges."""

from typing import Any

import tensorflow as tf

from remate import _core
from remate.tensorflow._compat import private
from remate.tensorflow._trace.function import copy_op
from remate.tensorflow._trace.nodes import Node, Value
from remate.tensorflow._trace.program import runs_of
from remate.tensorflow._trace.subgraph import Subgraph


def _gate(convolution: Any, bias: Any) -> Any:
    """Adds an Identity before a convolution and its bias, to take their control edge.

    oneDNN fuses the pair only if neither op has such an edge. A pair of gradients are the
    Identity's only readers, so that neither can be fused with another layer's.
    """
    position = len(convolution.inputs) - 1
    with convolution.graph.device(convolution.device or None):
        gate = tf.identity(convolution.inputs[position])
    private.replace_input(convolution, position, gate)
    if bias.type == "BiasAddGrad":
        private.replace_input(bias, 0, gate)
    return gate.op


class _Rewirer:
    def __init__(self, subgraph: Subgraph) -> None:
        self._subgraph = subgraph
        self._nodes = list(subgraph.ops)
        self._tensors: dict[int, Any] = {}  # by slot; residents never change and are left out
        self.last: Any = None

    def tensor(self, slot: int, original: Any) -> Any:
        return self._tensors.get(slot, original)

    def run(self, run: _core.Instruction, originals: dict[Any, list[Any]]) -> None:
        node = self._nodes[run.node]
        current = {
            value: self._tensors[slot]
            for value, slot in zip(node.inputs, run.inputs, strict=True)
            if slot in self._tensors
        }
        ran = [
            self._place(node, op, originals[op], current, run.repeat)
            for op in self._subgraph.ops[node]
        ]
        for value, slot in zip(node.outputs, run.outputs, strict=True):
            if value in current:
                self._tensors[slot] = current[value]
        if node.is_view or node in self._subgraph.loose:
            return
        first = _gate(*ran) if len(ran) == 2 else ran[0]
        if self.last is not None:
            private.run_after(first, self.last)
        self.last = ran[0] if ran[-1].type == "BiasAddGrad" else ran[-1]
        if self._subgraph.is_composite(node) and self.last.outputs:
            # Once a call or block is inlined, a control edge waits for its effects alone.
            self.last = tf.raw_ops.IdentityN(input=self.last.outputs)[0].op

    def _place(
        self, node: Node, op: Any, before: list[Any], current: dict[Value, Any], is_repeat: bool
    ) -> Any:
        """Makes the op, or a copy, read the tensors in `current`, and adds its outputs there."""
        values = self._subgraph.values
        inputs = [current.get(values[tensor.ref()], tensor) for tensor in before]
        changed = [at for at, tensor in enumerate(inputs) if tensor is not before[at]]
        placed = op
        if is_repeat or (node.is_view and changed):
            placed = copy_op(op, inputs)
        else:
            for position in changed:
                private.replace_input(op, position, inputs[position])
        for old, new in zip(op.outputs, placed.outputs, strict=True):
            if values[old.ref()].tensor is None:
                current[values[old.ref()]] = new
        return placed


def follow(subgraph: Subgraph, plan: _core.Plan, results: list[Any]) -> list[Any]:
    """Rewires the graph to follow the plan, and returns the tensors that replace `results`."""
    program = subgraph.capture.lower(plan)
    originals = {op: list(op.inputs) for ops in subgraph.ops.values() for op in ops}
    rewirer = _Rewirer(subgraph)
    with results[0].graph.as_default(), tf.control_dependencies(None), tf.name_scope("recomputed"):
        for run in runs_of(program):
            rewirer.run(run, originals)
        # No update may change a variable while a repeat has yet to read it.
        with tf.control_dependencies([] if rewirer.last is None else [rewirer.last]):
            return [
                tf.identity(rewirer.tensor(slot, result))
                for slot, result in zip(program.results, results, strict=True)
            ]
