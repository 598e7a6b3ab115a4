"""Bounds the workspaces that a smaller batch can make larger, which a family must leave room for.

TensorFlow's own gradients of a convolution unfold as many images as fill a cache, whatever the
batch's size. So a slightly smaller image can double their buffer.
"""

import math

from remate import _core
from remate.tensorflow._memory import devices
from remate.tensorflow._trace import onednn
from remate.tensorflow._trace.nodes import FlatStep, Node

_IMAGE_GRADIENTS = ("Conv2DBackpropInput", "Conv2DBackpropFilter")
_VOLUME_GRADIENTS = ("Conv3DBackpropInputV2", "Conv3DBackpropFilterV2")
_MOST_UNFOLDING = 25  # times a 3D gradient's tensors; beyond that it takes another kernel


def have_bounds(step: FlatStep) -> bool:
    """False if cuDNN runs an op, since it picks an algorithm and a workspace for each shape."""
    open_kinds = {
        node.kind for node in step.needed_nodes() if not all(each.exact for each in node.inputs)
    }
    return not devices.on_gpu() or not any("Conv" in k or "Cudnn" in k for k in open_kinds)


def _largest(node: Node) -> int:
    if node.kind in _VOLUME_GRADIENTS:
        return _MOST_UNFOLDING * sum(value.bytes for value in (*node.inputs, *node.outputs))
    gradient = node.inputs[2]
    *patch, channels = (node.outputs[0] if "Filter" in node.kind else node.inputs[1]).shape
    positions = math.prod(gradient.shape[1:-1])
    return _core.largest_unfolding(positions, math.prod(patch), channels, gradient.dtype.size)


def widen(step: FlatStep) -> None:
    """Gives each such op the workspace of the worst batch within the step's sizes."""
    for node in step.needed_nodes():
        unfolds = node.kind in (*_IMAGE_GRADIENTS, *_VOLUME_GRADIENTS) and not onednn.runs(node)
        if unfolds and not node.inputs[2].exact:
            node.least_workspace = _largest(node)
