"""Makes the changes that oneDNN makes to the plain step, even with Grappler off.

It fuses a convolution with its bias, which changes the rounding, and a planned function's chain of
control edges would prevent that. It also hands a max pool's choices to its gradient, in a tensor
that a plan has to count.
"""

import functools
import math
from collections import defaultdict

import tensorflow as tf

from remate.tensorflow import _device, _private
from remate.tensorflow._function import replace_definition
from remate.tensorflow._nodes import FlatStep, Node, Value

_POOLED = (tf.float32, tf.bfloat16, tf.float16)
_POOL_GRADIENTS = ("MaxPoolGrad", "MaxPool3DGrad")


def _can_fuse(convolution: Node, bias: Node) -> bool:
    formats = {node.definition.attr["data_format"].s for node in (convolution, bias)}
    is_float = bias.outputs[0].dtype in (tf.float32, tf.bfloat16)
    return is_float and len(formats) == 1 and not (convolution.after or bias.after)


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


def fuse_biases(step: FlatStep) -> dict[Node, Node]:
    """Returns each node that is gone, with the one that took over its work."""
    absorbed: dict[Node, Node] = {}
    if _is_active():
        for each in step.with_bodies():
            absorbed.update(_fuse(each))
    return absorbed


def _fuse(step: FlatStep) -> dict[Node, Node]:
    position = {node: index for index, node in enumerate(step.nodes)}
    awaited = {earlier for node in step.nodes for earlier in node.after}
    readers = defaultdict(list)
    for node in step.nodes:
        for value in node.inputs:
            readers[value].append(node)

    def is_used(node: Node) -> bool:
        return bool(readers[node.outputs[0]]) or node.outputs[0] in step.results

    def distance(node: Node, other: Node) -> tuple[int, int]:
        """Two layers whose outputs are added have the same gradient, and each has its own sum."""
        shared_scopes = set(node.name.split("/")) & set(other.name.split("/"))
        return -len(shared_scopes), abs(position[other] - position[node])

    absorbed: dict[Node, Node] = {}
    for node in step.nodes:
        if node.kind == "Conv2D" and node not in awaited and node.outputs[0] not in step.results:
            users = readers[node.outputs[0]]
            if len(users) == 1 and users[0].kind == "BiasAdd" and _can_fuse(node, users[0]):
                inputs = [*node.inputs, users[0].inputs[1]]
                _become(users[0], "_MklNativeConv2DWithBias", node, inputs)
                absorbed[node] = users[0]
        elif node.kind == "Conv2DBackpropFilter" and is_used(node):
            sums = [
                other
                for other in readers[node.inputs[2]]
                if other.kind == "BiasAddGrad"
                and other not in absorbed
                and other not in awaited
                and is_used(other)
                and all(position[user] > position[node] for user in readers[other.outputs[0]])
                and _can_fuse(node, other)
            ]
            if sums:
                nearest = min(sums, key=functools.partial(distance, node))
                _become(node, "_MklNativeConv2DBackpropFilterWithBias", node, node.inputs)
                node.outputs += nearest.outputs
                absorbed[nearest] = node
    step.nodes = [node for node in step.nodes if node not in absorbed]
    return absorbed
