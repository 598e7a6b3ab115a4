"""Hands a flat step to the core, and writes the plan that comes back as a function."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from remate import _core
from remate.tensorflow import _variables
from remate.tensorflow._function import Function, FunctionWriter, make_definition
from remate.tensorflow._nodes import Constants, FlatStep, Node, Value, size_in_bytes

# For scalars that TensorFlow caches while it traces, and the constants of later batch shapes.
_BOOKKEEPING_BYTES = 8192


def _workspace(node: Node) -> int:
    """A branch's ops may run in any order, so all that they allocate may be alive at once."""
    totals = [
        sum(
            _workspace(inner) + sum(value.bytes for value in inner.outputs)
            for inner in branch
            if not inner.is_view or inner.kind == "ReadVariableOp"
        )
        for branch in node.branches
    ]
    return max(totals, default=node.probe.workspace)


def _layer(name: str) -> str:
    return name.removeprefix("gradient_tape/").rpartition("/")[0]


class CapturedStep:
    def __init__(
        self, step: FlatStep, constants: Constants, variables: Sequence[Any], name: str
    ) -> None:
        """`variables` are Keras's; they count as resident even if the step does not use them."""
        _variables.copy_stale_reads(step)
        swapped_in = _variables.assign_in_place(step, constants)
        self._step = step
        self._residents = step.batch + step.captured + constants.values()

        builder = _core.GraphBuilder()
        paths = {id(variable.value): variable.path for variable in variables}
        ids = {}
        for value in self._residents:
            record = _core.ValueRecord(value.shape, value.bytes)
            ids[value] = builder.add_resident(paths.get(id(value.variable), value.name), record)
        counted = {id(value.variable) for value in step.captured}
        for variable in variables:
            if id(variable.value) not in counted:
                counted.add(id(variable.value))
                shape = tuple(variable.shape)
                size = size_in_bytes(tf.as_dtype(variable.dtype), shape)
                builder.add_resident(variable.path, _core.ValueRecord(shape, size))
        builder.add_resident("bookkeeping", _core.ValueRecord((), _BOOKKEEPING_BYTES))

        numbers = {node: number for number, node in enumerate(step.nodes)}
        for node in step.nodes:
            outputs = builder.add_node(self._record(node, ids, numbers))
            ids.update(zip(node.outputs, outputs, strict=True))
        self._capture = builder.build(
            name, [ids[value] for value in step.results], [ids[value] for value in swapped_in]
        )
        self.graph = self._capture.graph

    @staticmethod
    def _record(node: Node, ids: dict[Value, int], numbers: dict[Node, int]) -> _core.NodeRecord:
        return _core.NodeRecord(
            name=node.name,
            kind=node.kind,
            layer=_layer(node.name),
            phase=node.phase,
            inputs=[ids[value] for value in node.inputs],
            outputs=[
                _core.ValueRecord(
                    value.shape, value.bytes, ids[value.view_of] if value.view_of else None
                )
                for value in node.outputs
            ],
            writes=[ids[value] for value in node.writes],
            after=[numbers[earlier] for earlier in node.after],
            effect=_core.Effect.ORDERED if node.ordered else _core.Effect.NONE,
            seconds=node.probe.seconds,
            workspace=_workspace(node),
            reusable=[ids[node.inputs[position]] for position in node.probe.reusable],
        )

    def write(self, plan: _core.Plan) -> tuple[Function, list[Any]]:
        """The function that follows the plan, and the arguments that come after the batch."""
        program = self._capture.lower(plan)
        # An edge's tensor is freed after its last reader has run, so only the runs are written.
        runs = [each for each in program.instructions if each.kind == _core.InstructionKind.RUN]
        used = {slot for run in runs for slot in run.inputs}.union(program.results)

        writer = FunctionWriter()
        names: dict[int, str] = {}
        fixed = []
        for slot, value in enumerate(self._residents):
            if value.tensor is None or slot in used:
                names[slot] = writer.argument(value.dtype)
                fixed += [] if value.tensor is None else [value.tensor]

        share_reads = make_definition("DisableCopyOnRead", "share_reads")
        shared: set[int] = set()  # variables whose reads are known to be views
        for run in runs:
            node = self._step.nodes[run.node]
            if node.kind == "ReadVariableOp" and run.inputs[0] not in shared:
                writer.add(share_reads, [names[run.inputs[0]]])
                shared.add(run.inputs[0])
            outputs = writer.add_node(node, [names[slot] for slot in run.inputs])
            names.update(zip(run.outputs, outputs, strict=True))
            if _variables.makes_reads_copy(node):
                shared.difference_update(run.inputs)
        results = [names[slot] for slot in program.results]
        return writer.finish(results, [value.dtype for value in self._step.results]), fixed
