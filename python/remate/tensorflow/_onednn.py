"""Makes the changes that oneDNN makes to the plain step, even with Grappler off.

It fuses a convolution with its bias, which changes the rounding, and a planned function's chain of
control edges would prevent that. It also hands a max pool's choices to its gradient, in a tensor
that a plan has to count.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from remate.tensorflow import _device, _private
from remate.tensorflow._function import replace_definition
from remate.tensorflow._nodes import FlatStep, Node, Value

FUSED_GRADIENTS = ("Conv2DBackpropFilter", "BiasAddGrad")
_POOLED = (tf.float32, tf.bfloat16, tf.float16)
_POOL_GRADIENTS = ("MaxPoolGrad", "MaxPool3DGrad")


def _can_fuse(convolution: Node, bias: Node) -> bool:
    formats = {node.definition.attr["data_format"].s for node in (convolution, bias)}
    is_float = bias.outputs[0].dtype in (tf.float32, tf.bfloat16)
    return is_float and len(formats) == 1


def _become(node: Node, kind: str, convolution: Node, inputs: list[Value]) -> None:
    definition = replace_definition(convolution.definition, kind)
    for key in list(definition.attr):
        if key in convolution.definition.attr:
            definition.attr[key].CopyFrom(convolution.definition.attr[key])
    definition.attr["_kernel"].s = b"MklNameChangeOp"
    node.definition, node.inputs = definition, inputs


def _is_active() -> bool:
    return not _device.on_gpu() and _private.uses_onednn()


def pool_choices(pool: Node) -> Value | None:
    """The tensor in which oneDNN notes where each maximum was, if it runs this op."""
    if pool.kind not in ("MaxPool", "MaxPool3D") or not _is_active():
        return None
    attributes, output = pool.definition.attr, pool.outputs[0]
    channels = 1 if attributes["data_format"].s.startswith(b"NC") else -1
    window, strides = attributes["ksize"].list.i, attributes["strides"].list.i
    is_spatial = all(sizes[axis] == 1 for sizes in (window, strides) for axis in (0, channels))
    if not is_spatial or attributes["padding"].s == b"EXPLICIT" or output.dtype not in _POOLED:
        return None
    return Value(tf.uint8, (math.prod(output.shape) * (1 if math.prod(window) < 256 else 4),))


def link_pools(step: FlatStep) -> None:
    """Narrow floats are linked only on some CPUs, so their choices just count throughout."""
    for each in step.with_bodies():
        makers = {node.outputs[0]: node for node in each.nodes if node.outputs}
        for node in each.nodes:
            pool = makers.get(node.inputs[1]) if node.kind in _POOL_GRADIENTS else None
            choices = pool_choices(pool) if pool else None
            if pool is None or choices is None:
                continue
            if node.outputs[0].dtype != tf.float32:
                step.captured.append(choices)
                continue
            for part, inputs in ((pool, pool.inputs), (node, [*node.inputs, choices])):
                _become(part, f"_MklNative{part.kind}", part, inputs)
                part.definition.attr["workspace_enabled"].b = True
            pool.outputs.append(choices)


def fuse_biases(step: FlatStep, plain_graph: Callable[[], Any] | None = None) -> dict[Node, Node]:
    """Returns each node that is gone, with the one that took over its work.

    `plain_graph` traces the plain step, if that leaves shapes open which are fixed in this one.
    """
    absorbed: dict[Node, Node] = {}
    if _is_active():
        for each in step.with_bodies():
            absorbed.update(_fuse_forward(each))
            absorbed.update(_fuse_backward(each, plain_graph if each is step else None))
    return absorbed


def _readers(step: FlatStep) -> dict[Value, list[Node]]:
    readers = defaultdict(list)
    for node in step.nodes:
        for value in node.inputs:
            readers[value].append(node)
    return readers


def _fuse_forward(step: FlatStep) -> dict[Node, Node]:
    awaited = {earlier for node in step.nodes for earlier in node.after}
    readers = _readers(step)
    absorbed: dict[Node, Node] = {}
    for node in step.nodes:
        if node.kind == "Conv2D" and node not in awaited and node.outputs[0] not in step.results:
            users = readers[node.outputs[0]]
            if len(users) != 1 or users[0].kind != "BiasAdd" or node.after or users[0].after:
                continue
            if _can_fuse(node, users[0]):
                inputs = [*node.inputs, users[0].inputs[1]]
                _become(users[0], "_MklNativeConv2DWithBias", node, inputs)
                absorbed[node] = users[0]
    step.nodes = [node for node in step.nodes if node not in absorbed]
    return absorbed


def _groups(ops: Iterable[tuple[str, str, Sequence[Any]]]) -> list[tuple[list[str], list[str]]]:
    """The names of the filter gradients and of the bias gradients that read each gradient."""
    groups: dict[int, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for name, kind, inputs in ops:
        if kind in FUSED_GRADIENTS:
            groups[id(inputs[-1])][FUSED_GRADIENTS.index(kind)].append(name)
    return [group for group in groups.values() if all(group)]


def _pairs(step: FlatStep, plain_graph: Callable[[], Any] | None) -> list[tuple[str, str]]:
    """Layers whose outputs are added have the same gradient, unless a shape is open.

    TensorFlow then pairs their filters with their biases in the order of the graph, whichever layer
    each belongs to, and whether or not its gradient is used.
    """
    groups = _groups((node.name, node.kind, node.inputs) for node in step.nodes)
    is_shared = any(
        len(filters + biases) > 2 or filters[0].split("/")[:-2] != biases[0].split("/")[:-2]
        for filters, biases in groups
    )
    if plain_graph is not None and is_shared:
        ops = plain_graph().get_operations()
        own = {op.name for op in ops}
        groups = [group for group in groups if group[0][0] not in own]  # those in inner functions
        groups += _groups((op.name, op.type, op.inputs) for op in ops)
    return [pair for filters, biases in groups for pair in zip(filters, biases, strict=False)]


def _fuse_backward(step: FlatStep, plain_graph: Callable[[], Any] | None) -> dict[Node, Node]:
    named = {node.name: node for node in step.nodes}
    absorbed: dict[Node, Node] = {}
    for names in _pairs(step, plain_graph):
        node, bias = map(named.get, names)
        if node is None or bias is None or node.inputs[2] is not bias.inputs[0]:
            continue
        if node.definition.attr["padding"].s == b"EXPLICIT" or not _can_fuse(node, bias):
            continue
        if set(bias.after) <= set(node.after) and _put_before_readers(step, node, bias):
            _become(node, "_MklNativeConv2DBackpropFilterWithBias", node, node.inputs)
            node.outputs += bias.outputs
            absorbed[bias] = node
            step.nodes.remove(bias)
    for node in step.nodes if absorbed else ():
        node.after = [absorbed.get(earlier, earlier) for earlier in node.after]
    return absorbed


def _put_before_readers(step: FlatStep, node: Node, bias: Node) -> bool:
    """Move the node up to the first op that needs the bias gradient, if its inputs allow that."""
    start, end = step.nodes.index(bias), step.nodes.index(node)
    for at, other in enumerate(step.nodes[start:end], start):
        if bias.outputs[0] in other.inputs or bias in other.after:
            passed = step.nodes[at:end]
            if any(each in node.after or set(each.outputs) & set(node.inputs) for each in passed):
                return False
            step.nodes.insert(at, step.nodes.pop(end))
            break
    return True
