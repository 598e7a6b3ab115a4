"""From a concrete function to the core's graphs, and from their plans to a function that runs."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from remate import _core
from remate._probing import Probe
from remate.tensorflow._measure.probe import Prober
from remate.tensorflow._trace import replicas
from remate.tensorflow._trace.function import Function, FunctionWriter, LoneOps, make_definition
from remate.tensorflow._trace.layers import label_layers
from remate.tensorflow._trace.nodes import Constants, FlatStep, Node, Value
from remate.tensorflow._trace.onednn import fuse_biases, link_pools
from remate.tensorflow._trace.program import CapturedStep, _phases
from remate.tensorflow._trace.segments import cut_loops
from remate.tensorflow._trace.sizes import Sizer
from remate.tensorflow._trace.variables import keep_in_place

# This covers the scalars that TensorFlow caches while tracing, and later batch shapes' constants.
_BOOKKEEPING_BYTES = 8192
_BYTES_PER_OP = 16  # the traced graph keeps each shape that it has inferred, as a tensor


def _buffers(variables: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yields a Keras or TensorFlow variable's name and its `tf.Variable`, once for each device."""
    for variable in variables:
        is_own = isinstance(variable, tf.Variable)
        name, own = (variable.name, variable) if is_own else (variable.path, variable.value)
        for part in own.values if isinstance(own, tf.distribute.DistributedValues) else [own]:
            yield name, part


def _name_variables(step: FlatStep, variables: Iterable[Any]) -> None:
    """Names the step's variables, and adds the unused ones, which take memory all the same."""
    known = {id(value.tensor): value for value in step.captured}
    for name, variable in _buffers(variables):
        handle = variable.handle
        if id(handle) not in known and variable.shape.is_fully_defined():
            spec = tf.TensorSpec(variable.shape, variable.dtype)
            known[id(handle)] = Value(tf.resource, (), tensor=handle, variable=spec)
            step.captured.append(known[id(handle)])
        if id(handle) in known:
            known[id(handle)].name = name


def _keep_room_for_prelude(step: FlatStep) -> None:
    """Adds an op that stands for the early run, whose order a plan cannot improve."""
    early = [
        replace(node, after=[], ordered=not node.is_view, probe=replace(node.probe, reusable=()))
        for node in step.nodes
        if node.is_early
    ]
    if not early:
        return
    made = {value for node in early for value in node.outputs}
    given = dict.fromkeys(value for node in early for value in node.inputs if value not in made)
    graph = CapturedStep(FlatStep([], [*given], early, []), "prelude").graph
    room = Probe(workspace=graph.plain_peak_bytes - graph.resident_bytes)
    definition = make_definition("NoOp", "remate_prelude")
    step.nodes.insert(0, Node(definition, [], [], ordered=True, probe=room))


class _Arguments(dict[Value, str]):
    """Maps values to argument names, and adds an argument when a resident is first used."""

    def __init__(self, writer: FunctionWriter, batch: list[Value]) -> None:
        super().__init__({value: writer.argument(value.dtype) for value in batch})
        self._writer = writer
        self.fixed: list[Any] = []

    def __missing__(self, value: Value) -> str:
        self.fixed.append(value.tensor)
        return self.setdefault(value, self._writer.argument(value.dtype))


class Captured:
    """A step as one graph for each device."""

    def __init__(self, step: FlatStep, constants: Constants, name: str, reserve: int) -> None:
        self._step = step
        parts, self._received = replicas.split(step, constants)
        for part in parts:
            size = _BOOKKEEPING_BYTES + _BYTES_PER_OP * len(part.all_nodes())
            part.captured.append(Value(tf.uint8, (size,), name="bookkeeping"))
            if reserve:
                part.captured.append(Value(tf.uint8, (reserve // len(parts),), name="reserve"))
        self._parts = [CapturedStep(part, name) for part in parts]
        self._parts.sort(key=lambda part: -part.graph.plain_peak_bytes)
        self.graphs = [part.graph for part in self._parts]
        """The graph with the highest plain peak comes first."""
        self.nodes = step.needed_nodes()

    def write(self, plans: Sequence[_core.Plan], *, is_serial: bool) -> tuple[Function, list[Any]]:
        """Returns the function that follows the plans, and its arguments after the batch."""
        writer = FunctionWriter()
        arguments = _Arguments(writer, self._step.batch)
        arguments.update(self._received)
        names: dict[Value, str] = {}
        for part, plan in zip(self._parts, plans, strict=True):
            names.update(part.write(plan, writer, arguments, is_serial=is_serial))
        results = self._step.results
        function = writer.finish(
            [names[each] for each in results], [each.dtype for each in results]
        )
        return function, arguments.fixed


class Capturer:
    """Captures steps, and keeps the constants, sizes and probes that later captures reuse."""

    def __init__(self, most_probed_bytes: float = math.inf) -> None:
        self.constants = Constants()
        lone_ops = LoneOps()
        self.sizer = Sizer(self.constants, lone_ops)
        self.prober = Prober(lone_ops, most_probed_bytes)

    def capture(
        self,
        step: FlatStep,
        name: str,
        *,
        probe: bool,
        tensors: Sequence[Any] = (),
        variables: Iterable[Any] = (),
        reserve: int = 0,
        layers: Collection[str] = (),
    ) -> Captured:
        """Turns a flat step into graphs. `tensors` is the real batch, which probes may borrow."""
        fuse_biases(step)
        link_pools(step)
        if probe:
            # A dead op is in no plan, so its probe could need more than the budget.
            batch = dict(zip(step.batch, tensors, strict=False))
            self.prober.measure(step.needed_nodes(), batch)
        _keep_room_for_prelude(step)
        keep_in_place(step, self.constants)
        if layers:
            label_layers(step.nodes, _phases(step.nodes), layers)
        cut_loops(step, self.constants)
        _name_variables(step, variables)
        return Captured(step, self.constants, name, reserve)
