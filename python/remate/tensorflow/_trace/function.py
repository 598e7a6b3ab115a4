"""Writes TensorFlow functions whose ops run in a given order."""

import copy
import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from remate.tensorflow._compat import private
from remate.tensorflow._trace.nodes import Node, parse_device

NAME_PREFIX = "remate_function_"
_serial = itertools.count()


def make_definition(kind: str, name: str, **types: Any) -> Any:
    """Returns a NodeDef with the given type attributes, and defaults for all the others."""
    definition = tf.compat.v1.NodeDef(op=kind, name=name)
    for attribute in private.op_def(kind).attr:
        if attribute.name in types:
            definition.attr[attribute.name].type = types[attribute.name].as_datatype_enum
        else:
            definition.attr[attribute.name].CopyFrom(attribute.default_value)
    return definition


def replace_definition(original: Any, kind: str, **types: Any) -> Any:
    """A definition of another kind, with the name and device of the original."""
    definition = make_definition(kind, original.name, **types)
    definition.device = original.device
    return definition


def copy_op(op: Any, inputs: list[Any]) -> Any:
    """Adds a copy of the op to the default graph, reading `inputs`."""
    graph = tf.compat.v1.get_default_graph()
    attributes = {key: value for key, value in op.node_def.attr.items() if key != "_class"}
    dtypes = [tensor.dtype for tensor in op.outputs]
    with graph.device(op.device or None):
        made = graph.create_op(op.type, inputs, dtypes, name=op.name, attrs=attributes)
    for new, old in zip(made.outputs, op.outputs, strict=True):
        new.set_shape(old.shape)
        private.copy_handle_data(old, new)
    return made


def _output_names(node: Any) -> list[str]:
    names = []
    for output in private.op_def(node.op).output_arg:
        count = 1
        if output.number_attr:
            count = node.attr[output.number_attr].i
        elif output.type_list_attr:
            count = len(node.attr[output.type_list_attr].list.type)
        names += [f"{node.name}:{output.name}:{index}" for index in range(count)]
    return names


class Function:
    """A written function, which stays registered with the runtime while this object lives."""

    def __init__(
        self, definition: Any, callees: Sequence["Function"], step_names: list[str]
    ) -> None:
        self.step_names = step_names
        """The node name of each step of the plan, as the profiler reports it."""
        self.name = definition.signature.name
        self._dtypes = [tf.as_dtype(output.type) for output in definition.signature.output_arg]
        self._callees = callees
        self._options = private.verbatim_options()
        private.add_function(definition)
        weakref.finalize(self, private.remove_function, self.name).atexit = False

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        return private.call_function(self.name, len(self._dtypes), arguments, self._options)

    def add_call(self, arguments: Sequence[Any]) -> list[Any]:
        """Adds a call to the graph being traced, which then keeps this function registered."""
        if not tf.compat.v1.executing_eagerly_outside_functions():
            # A session has neither the eager runtime's functions nor its tensors.
            private.add_to_library(self.name)
            arguments = [
                each if tf.is_symbolic_tensor(each) else tf.constant(each.numpy(), each.dtype)
                for each in arguments
            ]
        return private.add_call(self, self.name, self._dtypes, arguments, self._options)


class FunctionWriter:
    """Builds a function as a chain of windows: groups of ops that may run side by side."""

    def __init__(self, *, is_body: bool = False) -> None:
        self._definition = private.FunctionDef()
        self._definition.signature.name = f"{NAME_PREFIX}{next(_serial)}"
        self._definition.signature.is_stateful = True
        # Grappler would optimise this function after all if a caller inlined or specialised it.
        self._definition.attr["_noinline"].b = not is_body
        self._definition.attr["_nospecialize"].b = True
        self.callees: list[Function] = []
        self._step_names: list[str] = []
        self._names: set[str] = set()
        self._previous: str | None = None
        self._window: list[str] | None = None

    def argument(self, dtype: Any) -> str:
        arguments = self._definition.signature.input_arg
        name = f"remate_argument_{len(arguments)}"
        arguments.add(name=name, type=dtype.as_datatype_enum)
        return name

    def begin_chain(self) -> None:
        """Starts another device's chain of ops, which runs in parallel with earlier chains."""
        self.begin_window(is_shared=False)
        if self._previous is not None:
            name = f"remate_done_{len(self._definition.control_ret)}"
            self._definition.signature.control_output.append(name)
            self._definition.control_ret[name] = self._previous
        self._previous = None

    def begin_window(self, *, is_shared: bool) -> None:
        """Starts a window after all ops of the chain. With `is_shared` its ops run side by side."""
        finished, self._window = self._window, None
        # A NoOp gates even the first window, as oneDNN would fuse ops that have no control edge.
        if finished or (is_shared and self._previous is None):
            gate = make_definition("NoOp", "remate_gate")
            gate.device = self._definition.node_def[-1].device if finished else ""
            self.add(gate, [], after=finished or ())
        self._window = [] if is_shared else None

    @property
    def count(self) -> int:
        return len(self._definition.node_def)

    def names_since(self, count: int) -> list[str]:
        return [node.name for node in self._definition.node_def[count:]]

    def add(
        self,
        definition: Any,
        inputs: Sequence[str],
        name: str | None = None,
        after: Sequence[str] = (),
    ) -> list[str]:
        """Appends an op and returns its output names. It waits for the ops named in `after`."""
        node = self._definition.node_def.add()
        node.CopyFrom(definition)
        node.name = name or definition.name
        while node.name in self._names:
            node.name += f"_{len(self._names)}"
        self._names.add(node.name)
        node.input.extend(inputs)
        # Without the chain the executor runs each op as early as it can, and the plan is lost.
        awaited = dict.fromkeys([self._previous, *after])
        node.input.extend(f"^{each}" for each in awaited if each is not None)
        if self._window is None:
            self._previous = node.name
        else:
            self._window.append(node.name)
        return _output_names(node)

    def add_node(
        self, node: Node, inputs: Sequence[str], name: str | None = None, after: Sequence[str] = ()
    ) -> list[str]:
        outputs = self.add(node.definition, inputs, name, after)
        if not node.is_view:
            self._step_names.append(self._definition.node_def[-1].name)
        if not node.copies:
            return outputs
        copy_name = f"{name or node.name}/copy"
        return [
            self.add(
                replace_definition(node.definition, "DeepCopy", T=value.dtype), [output], copy_name
            )[0]
            for output, value in zip(outputs, node.outputs, strict=True)
        ]

    def finish(self, results: Sequence[str], dtypes: Sequence[Any]) -> Function:
        signature = self._definition.signature
        for index, (result, dtype) in enumerate(zip(results, dtypes, strict=True)):
            signature.output_arg.add(name=f"remate_result_{index}", type=dtype.as_datatype_enum)
            self._definition.ret[f"remate_result_{index}"] = result
        self.begin_chain()
        return Function(self._definition, self.callees, self._step_names)


class LoneOps:
    """Runs single ops, through the same executor and kernels as a planned step."""

    NAME = "remate_lone_op"

    def __init__(self) -> None:
        self._functions: dict[tuple[Any, ...], Function] = {}

    def run(self, node: Node, arguments: Sequence[Any], dying: int | None = None) -> list[Any]:
        """Runs the op. For the input at position `dying`, pass a shape in place of a tensor.

        That input is made inside the function, so nothing else holds it and the op may reuse it.
        """
        # The profiler skips a kernel that has been quick, so large inputs get a separate function.
        is_large = sum(value.bytes for value in (*node.inputs, *node.outputs)) > 2**16
        key = (node.signature(), dying, is_large)
        if key not in self._functions:
            self._functions[key] = self._write(node, dying)
        if dying is not None:
            arguments = [*arguments, tf.zeros((), node.inputs[dying].dtype)]
        return self._functions[key](arguments)

    def _write(self, node: Node, dying: int | None) -> Function:
        writer = FunctionWriter()
        inputs = [
            writer.argument(tf.int64 if position == dying else value.dtype)
            for position, value in enumerate(node.inputs)
        ]
        if dying is not None:
            dtype = node.inputs[dying].dtype
            fill = make_definition("Fill", "dying_input", T=dtype, index_type=tf.int64)
            (inputs[dying],) = writer.add(fill, [inputs[dying], writer.argument(dtype)])
        # Only the first device of each type is measured.
        device_type = parse_device(node.definition.device)[0]
        placed = dataclasses.replace(node, definition=copy.deepcopy(node.definition))
        placed.definition.device = f"/device:{device_type}:0" if device_type else ""
        outputs = writer.add_node(placed, inputs, self.NAME)
        return writer.finish(outputs, [value.dtype for value in node.outputs])
