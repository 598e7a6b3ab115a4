"""Applies the rewrites that oneDNN makes to the plain step, even with Grappler off.

oneDNN fuses a convolution with its bias, which changes the rounding, and a planned function's
control edges would prevent that. It also passes a max pool's choices (the positions of the maxima)
to the pool's gradient, in a tensor that a plan has to count.
"""

import math
from collections import defaultdict

import tensorflow as tf

from remate.tensorflow._compat import private
from remate.tensorflow._memory import devices
from remate.tensorflow._trace.function import replace_definition
from remate.tensorflow._trace.nodes import FlatStep, Node, Value

FUSED_GRADIENTS = ("Conv2DBackpropFilter", "BiasAddGrad")
_POOLED = (tf.float32, tf.bfloat16, tf.float16)
_POOL_GRADIENTS = ("MaxPoolGrad", "MaxPool3DGrad")


def _can_fuse(convolution: Node, bias: Node) -> bool:
    formats = {node.definition.attr["data_format"].s for node in (convolution, bias)}
    is_float = bias.outputs[0].dtype in (tf.float32, tf.bfloat16)
    return is_float and len(formats) == 1 and private.onednn_takes(bias.outputs[0].dtype)


def _become(node: Node, kind: str, convolution: Node, inputs: list[Value]) -> None:
    definition = replace_definition(convolution.definition, kind)
    for key in list(definition.attr):
        if key in convolution.definition.attr:
            definition.attr[key].CopyFrom(convolution.definition.attr[key])
    definition.attr["_kernel"].s = b"MklNameChangeOp"
    node.definition, node.inputs = definition, inputs


def _is_active() -> bool:
    return not devices.on_gpu() and private.uses_onednn()


def runs(convolution: Node) -> bool:
    """Whether oneDNN's kernel takes the place of TensorFlow's for a convolution's gradient."""
    is_explicit = convolution.definition.attr["padding"].s == b"EXPLICIT"
    return _is_active() and not is_explicit and private.onednn_takes(convolution.outputs[0].dtype)


def pool_choices(pool: Node) -> Value | None:
    """Returns the tensor in which oneDNN records a max pool's choices, or None if it makes none."""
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
    """Makes each max pool's choices an output of the pool and an input of its gradient.

    oneDNN links 16-bit pools only on some CPUs, so their choices count as resident instead.
    """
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


def fuse_biases(step: FlatStep) -> dict[Node, Node]:
    """Fuses convolutions with biases, and maps each removed node to the node that absorbed it."""
    absorbed: dict[Node, Node] = {}
    if _is_active():
        for each in step.with_bodies():
            absorbed.update(_fuse_forward(each))
            absorbed.update(_fuse_backward(each))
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


def _pairs(step: FlatStep) -> list[tuple[Node, Node]]:
    """Pairs filter gradients with the bias gradients that read the same tensor, as oneDNN does.

    Layers whose outputs are added share that tensor, unless a shape is open. They are then paired
    in graph order, whichever layer each op belongs to, and whether or not its result is used.
    """
    groups: dict[Value, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
    for node in step.nodes:
        if node.kind in FUSED_GRADIENTS:
            groups[node.inputs[-1]][FUSED_GRADIENTS.index(node.kind)].append(node)
    return [pair for group in groups.values() for pair in zip(*group, strict=False)]


def _fuse_backward(step: FlatStep) -> dict[Node, Node]:
    absorbed: dict[Node, Node] = {}
    for node, bias in _pairs(step):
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
