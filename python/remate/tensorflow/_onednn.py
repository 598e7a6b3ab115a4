"""Fuses a convolution with its bias where oneDNN does so in the plain step.

The fusion happens even with Grappler off, and changes the rounding. A planned function's chain of
control edges prevents it, so it is done here.
"""

from collections import defaultdict

import tensorflow as tf

from remate.tensorflow import _device, _private
from remate.tensorflow._function import replace_definition
from remate.tensorflow._nodes import FlatStep, Node, Value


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


def fuse_biases(step: FlatStep) -> dict[Node, Node]:
    """Returns each node that is gone, with the one that took over its work."""
    absorbed: dict[Node, Node] = {}
    if not _device.on_gpu() and _private.uses_onednn():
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
                nearest = min(sums, key=lambda other: abs(position[other] - position[node]))
                _become(node, "_MklNativeConv2DBackpropFilterWithBias", node, node.inputs)
                node.outputs += nearest.outputs
                absorbed[nearest] = node
    step.nodes = [node for node in step.nodes if node not in absorbed]
    return absorbed
