"""Hands a flat step to the core, and writes the plan that comes back into a function."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from remate import _core
from remate._probing import Probe
from remate.tensorflow._trace import variables
from remate.tensorflow._trace.function import Function, FunctionWriter, make_definition
from remate.tensorflow._trace.nodes import FlatStep, Node, Value
from remate.tensorflow._trace.sizes import SHAPE_READERS

_GRADIENT_SCOPES = ("gradient_tape/", "gradients/")
_MADE_EARLY = {"EmptyTensorList", *SHAPE_READERS}  # gradient ops that run in the forward pass


def _phases(nodes: Sequence[Node]) -> list[_core.Phase]:
    """The backward pass runs from the first op in a gradient's name scope to the last."""
    marked = [
        number
        for number, node in enumerate(nodes)
        if node.kind not in _MADE_EARLY and any(each in node.name for each in _GRADIENT_SCOPES)
    ]
    first, end = (marked[0], marked[-1] + 1) if marked else (len(nodes), len(nodes))
    return (
        [_core.Phase.FORWARD] * first
        + [_core.Phase.BACKWARD] * (end - first)
        + [_core.Phase.UPDATE] * (len(nodes) - end)
    )


def _layer(name: str) -> str:
    return name.removeprefix("gradient_tape/").rpartition("/")[0]


class _Bodies:
    """The bodies of a loop or conditional, planned without repeats so that their peak is known."""

    def __init__(self, node: Node) -> None:
        self._bodies = [CapturedStep(body, node.name) for body in node.bodies]
        self._plans = [_core.plan(body.graph, "100%") for body in self._bodies]
        self._is_loop = "While" in node.kind
        self._functions: list[Function] = []

    def probe(self, node: Node) -> Probe:
        costs = [plan.cost for plan in self._plans]
        peak = max(plan.peak_bytes - plan.resident_bytes for plan in self._plans)
        if self._is_loop:  # the loop's outputs account for the previous trip's state
            return Probe(node.trips * sum(costs), peak)
        return Probe(max(costs), max(0, peak - sum(value.bytes for value in node.outputs)))

    def write(self, node: Node) -> list[Function]:
        """Writes the bodies as functions, points the node at them and returns them."""
        if not self._functions:
            self._functions = list(map(CapturedStep.write_body, self._bodies, self._plans))
        definition = node.definition
        definition.op = definition.op.removeprefix("Stateless")
        attributes = definition.attr
        taken = [value.dtype.as_datatype_enum for value in node.inputs]
        given = [value.dtype.as_datatype_enum for value in node.outputs]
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
        self.bodies: dict[FlatStep, _Bodies] = {}
        """The key is a node's first body, so the segments of one loop share an entry."""
        self._numbers: dict[Node, int] = {}

    def add(self, node: Node, phase: _core.Phase) -> None:
        ids = self.ids
        if node.bodies and node.bodies[0] not in self.bodies:
            self.bodies[node.bodies[0]] = _Bodies(node)
        measured = self.bodies[node.bodies[0]].probe(node) if node.bodies else node.probe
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
            workspace=max(measured.workspace, node.least_workspace),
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
    """Returns the RUN instructions. TensorFlow itself frees a tensor after its last reader."""
    return [each for each in program.instructions if each.kind == _core.InstructionKind.RUN]


class _Accesses:
    """Keeps the order of a window's ops where one changes a variable that another uses."""

    def __init__(self, writer: FunctionWriter) -> None:
        self._writer = writer
        self._changers: dict[Value, list[str]] = defaultdict(list)
        self._readers: dict[Value, list[str]] = defaultdict(list)

    def add(self, node: Node, inputs: list[str], *, changes: bool) -> list[str]:
        used = [value.storage for value in node.inputs if value.storage.variable is not None]
        after = [name for each in used for name in self._changers[each]]
        if changes:
            after += [name for each in used for name in self._readers.pop(each, ())]
        count = self._writer.count
        outputs = self._writer.add_node(node, inputs, after=after)
        for each in used:
            if changes:
                self._changers[each].clear()
            (self._changers if changes else self._readers)[each] += self._writer.names_since(count)
        return outputs


class CapturedStep:
    """The core's graph for one device's part of a step, or for the body of a loop or branch."""

    def __init__(self, step: FlatStep, name: str) -> None:
        self._step = step
        self._residents = step.batch + step.captured
        records = Records(self._residents)
        for node, phase in zip(step.nodes, _phases(step.nodes), strict=True):
            records.add(node, phase)
        self._bodies = records.bodies
        self._capture = records.build(name, step.results, step.kept)
        self.graph = self._capture.graph

    def write(
        self,
        plan: _core.Plan,
        writer: FunctionWriter,
        arguments: dict[Value, str],
        *,
        is_serial: bool,
    ) -> dict[Value, str]:
        """Write the plan as a chain of windows, and return the names of the step's results."""
        program = self._capture.lower(plan)
        names: dict[int, str] = {}

        def name_of(slot: int) -> str:
            return names[slot] if slot in names else arguments[self._residents[slot]]

        writer.begin_chain()
        starts = list(range(len(plan.steps))) if is_serial else _core.window_starts(plan)
        lengths = {start: end - start for start, end in pairwise([*starts, len(plan.steps)])}
        accesses, step = _Accesses(writer), 0
        shared: set[int] = set()  # variables whose reads are known to be views
        for run in runs_of(program):
            # Views come just before the op that reads them, and belong to its window.
            if length := lengths.pop(step, 0):
                writer.begin_window(is_shared=length > 1)
                accesses = _Accesses(writer)
            node = self._step.nodes[run.node]
            step += not node.is_view
            inputs = list(map(name_of, run.inputs))
            if node.bodies:
                writer.callees += self._bodies[node.bodies[0]].write(node)
            if node.kind == "ReadVariableOp" and run.inputs[0] not in shared:
                share = Node(make_definition("DisableCopyOnRead", "share_reads"), node.inputs, [])
                accesses.add(share, inputs, changes=True)
                shared.add(run.inputs[0])
            copies_reads = variables.makes_reads_copy(node)
            outputs = accesses.add(node, inputs, changes=copies_reads or bool(node.writes))
            names.update(zip(run.outputs, outputs, strict=True))
            if copies_reads:
                shared.difference_update(run.inputs)
        return dict(zip(self._step.results, map(name_of, program.results), strict=True))

    def write_body(self, plan: _core.Plan) -> Function:
        writer = FunctionWriter(is_body=True)
        arguments = {each: writer.argument(each.dtype) for each in self._residents}
        names = self.write(plan, writer, arguments, is_serial=True)
        results = self._step.results
        return writer.finish([names[each] for each in results], [each.dtype for each in results])
