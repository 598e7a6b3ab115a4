"""Keeps images channels-last between convolutions, which spares the CPU's kernels two copies each.

This changes the rounding. Only ops that work alike on any layout get channels-last images: a view,
a random op and the caller see the usual layout.
"""

import operator
from typing import Any

import torch
from torch.nn import functional

from remate.torch._compat.private import storage_id

_CONVOLUTIONS = {torch.conv2d, torch.conv_transpose2d}
_INDIFFERENT = {
    *_CONVOLUTIONS,
    *(functional.batch_norm, functional.group_norm, functional.interpolate, torch.cat),
    *(functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d),
    *(functional.relu, functional.leaky_relu, functional.hardtanh, functional.hardswish),
    *(functional.silu, functional.gelu, torch.relu, torch.sigmoid),
    *(operator.add, operator.iadd, operator.mul),
}


def _image_of(node: torch.fx.Node) -> torch.Tensor | None:
    example = node.meta.get("example_value")
    return example if isinstance(example, torch.Tensor) and example.dim() == 4 else None


def _can_change(node: torch.fx.Node) -> bool:
    image = _image_of(node)
    if node.target not in _INDIFFERENT or image is None:
        return False
    # An in-place op may end up writing to a copy, so nothing else may read its input.
    target = _image_of(node.all_input_nodes[0])
    is_in_place = target is not None and storage_id(target) == storage_id(image)
    is_private = not is_in_place or len(node.all_input_nodes[0].users) == 1
    return image.is_cpu and image.is_contiguous() and is_private


class ChannelsLast:
    """Runs a graph's function calls, and converts images to and from channels-last around them."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        free = {node for node in graph.nodes if _can_change(node)}
        self._entries = {node for node in free if node.target in _CONVOLUTIONS and node.args}
        self._exits = {node for node in free if not free.issuperset(node.users)}
        self._entries -= self._exits  # a lone convolution would gain nothing

    def run(self, node: torch.fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if node in self._entries:
            args = args[0].contiguous(memory_format=torch.channels_last), *args[1:]
        function: Any = node.target
        result = function(*args, **kwargs)
        return result.contiguous() if node in self._exits else result
