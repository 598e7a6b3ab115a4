"""Hands a flat step to the core, and writes the plan that comes back into a function."""

from collections.abc import Sequence
from typing import Any

from remate import _core
from remate.tensorflow import _variables
from remate.tensorflow._function import Function, FunctionWriter, make_definition
from remate.tensorflow._nodes import FlatStep, Node, Value

_GRADIENT_SCOPES = ("gradient_tape/", "gradients/")


def _phases(nodes: Sequence[Node]) -> list[_core.Phase]:
    """The backward pass runs from the first op in a gradient's name scope to the last."""
    marked = [
        number
        for number, node in enumerate(nodes)
        # A loop's lists are made for its gradient, but before the loop.
        if node.kind != "EmptyTensorList" and any(each in node.name for each in _GRADIENT_SCOPES)
    ]
    first, end = (marked[0], marked[-1] + 1) if marked else (len(nodes), len(nodes))
    return (
        [_core.Phase.FORWARD] * first
        + [_core.Phase.BACKWARD] * (end - first)
        + [_core.Phase.UPDATE] * (len(nodes) - end)
    )


def _layer(name: str) -> str:
    return name.removeprefix("gradient_tape/").rpartition("/")[0]


class _Block:
    """A loop or conditional whose bodies run in their plain order, so that their peak is known."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._bodies = [CapturedStep(body, node.name) for body in node.bodies]
        self._plans = [_core.plan(body.graph, "100%") for body in self._bodies]
        self._is_loop = "While" in node.kind
        self._functions: list[Function] = []

        costs = [plan.cost for plan in self._plans]
        self.seconds = node.trips * sum(costs) if self._is_loop else max(costs)
        peak = max(plan.peak_bytes - plan.resident_bytes for plan in self._plans)
        # A branch's results are the node's outputs. A loop's outputs stand for the previous trip.
        returned = 0 if self._is_loop else sum(value.bytes for value in node.outputs)
        self.workspace = max(0, peak - returned)

    def write(self) -> list[Function]:
        """Point the node at its new bodies, and return those."""
        if self._functions:
            return self._functions
        self._functions = list(map(CapturedStep.write_body, self._bodies, self._plans))
        definition = self._node.definition
        definition.op = definition.op.removeprefix("Stateless")
        attributes = definition.attr
        taken = [value.dtype.as_datatype_enum for value in self._node.inputs]
        given = [value.dtype.as_datatype_enum for value in self._node.outputs]
        for key, types in (
            {"T": taken} if self._is_loop else {"Tin": taken[1:], "Tout": given}
        ).items():
            attributes[key].list.type[:] = types
        del attributes["output_shapes"].list.shape[:]
        if self._is_loop:
            attributes["parallel_iterations"].i = 1
        if definition.op == "Case":
            targets: list[Any] = list(attributes["branches"].list.func)
        else:
            keys = ("cond", "body") if self._is_loop else ("then_branch", "else_branch")
            targets = [attributes[key].func for key in keys]
        for target, function in zip(targets, self._functions, strict=True):
            target.name = function.name
        return self._functions


class Records:
    """Describes values and nodes to the core's builder."""

    def __init__(self, residents: Sequence[Value]) -> None:
        self.builder = _core.GraphBuilder()
        self.ids = {}
        for value in residents:
            record = _core.ValueRecord(value.shape, 0 if value.view_of else value.bytes)
            self.ids[value] = self.builder.add_resident(value.name, record)
        self.blocks: dict[Node, _Block] = {}
        self._numbers: dict[Node, int] = {}

    def add(self, node: Node, phase: _core.Phase) -> None:
        ids = self.ids
        if node.bodies:
            self.blocks[node] = _Block(node)
        measured = self.blocks.get(node) or node.probe
        record = _core.NodeRecord(
            name=node.name,
            kind=node.kind,
            layer=node.layer or _layer(node.name),
            phase=phase,
            inputs=[ids[value] for value in node.inputs],
            outputs=[
                _core.ValueRecord(
                    value.shape, value.bytes, ids[value.view_of] if value.view_of else None
                )
                for value in node.outputs
            ],
            writes=[ids[value] for value in node.writes],
            after=[self._numbers[earlier] for earlier in node.after],
            effect=_core.Effect.ORDERED if node.ordered else _core.Effect.NONE,
            seconds=measured.seconds,
            workspace=measured.workspace,
            reusable=[ids[node.inputs[position]] for position in node.probe.reusable],
            is_block=bool(node.bodies),
        )
        self._numbers[node] = len(self._numbers)
        ids.update(zip(node.outputs, self.builder.add_node(record), strict=True))

    def build(self, name: str, results: Sequence[Value], kept: Sequence[Value]) -> _core.Capture:
        return self.builder.build(
            name, [self.ids[value] for value in results], [self.ids[value] for value in kept]
        )


def runs_of(program: _core.Program) -> list[_core.Instruction]:
    """An edge's tensor is freed after its last reader has run, so only the runs are written."""
    return [each for each in program.instructions if each.kind == _core.InstructionKind.RUN]


class CapturedStep:
    """The part of a step that runs on one device, or a body."""

    def __init__(self, step: FlatStep, name: str) -> None:
        self._step = step
        self._residents = step.batch + step.captured
        records = Records(self._residents)
        for node, phase in zip(step.nodes, _phases(step.nodes), strict=True):
            records.add(node, phase)
        self._blocks = records.blocks
        self._capture = records.build(name, step.results, step.kept)
        self.graph = self._capture.graph

    def write(
        self, plan: _core.Plan, writer: FunctionWriter, arguments: dict[Value, str]
    ) -> dict[Value, str]:
        """Write the plan as a chain of ops, and return the names of the step's results."""
        program = self._capture.lower(plan)
        names: dict[int, str] = {}

        def name_of(slot: int) -> str:
            return names[slot] if slot in names else arguments[self._residents[slot]]

        writer.begin_chain()
        share_reads = make_definition("DisableCopyOnRead", "share_reads")
        shared: set[int] = set()  # variables whose reads are known to be views
        for run in runs_of(program):
            node = self._step.nodes[run.node]
            inputs = list(map(name_of, run.inputs))
            if node.bodies:
                writer.callees += self._blocks[node].write()
            if node.kind == "ReadVariableOp" and run.inputs[0] not in shared:
                writer.add(share_reads, inputs)
                shared.add(run.inputs[0])
            names.update(zip(run.outputs, writer.add_node(node, inputs), strict=True))
            if _variables.makes_reads_copy(node):
                shared.difference_update(run.inputs)
        return dict(zip(self._step.results, map(name_of, program.results), strict=True))

    def write_body(self, plan: _core.Plan) -> Function:
        writer = FunctionWriter(is_body=True)
        names = self.write(
            plan, writer, {each: writer.argument(each.dtype) for each in self._residents}
        )
        results = self._step.results
        return writer.finish([names[each] for each in results], [each.dtype for each in results])
