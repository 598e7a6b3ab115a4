"""Runs a last linear layer and its cross-entropy in chunks of rows, so that no whole logits exist.

Sums over the rows are then rounded in another order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

_KEEP_ROWS = ("view", "reshape", "flatten", "contiguous", "float", "to")
_FEWEST_ROWS = 64  # with fewer, adding up the weight's gradient costs as much as making it
_MOST_CHUNKS = 16


@dataclass
class Head:
    """A last linear layer whose logits only a cross-entropy reads."""

    nodes: list[torch.fx.Node]
    """The graph's nodes from the linear layer to the logits as the loss takes them."""
    operands: Sequence[Any] = ()
    """The linear layer's arguments, once tracing has reached it."""

    def loss(self, logits: torch.Tensor, target: torch.Tensor, **options: Any) -> torch.Tensor:
        hidden, *weights = self.operands
        count = min(_MOST_CHUNKS, max(1, len(target) // _FEWEST_ROWS))
        chunks = zip(hidden.flatten(0, -2).chunk(count), target.chunk(count), strict=True)
        summing: dict[str, Any] = options | {"reduction": "sum"}
        parts = [
            functional.cross_entropy(functional.linear(x, *weights).to(logits.dtype), y, **summing)
            for x, y in chunks
        ]
        total = torch.stack(parts).sum()
        if options.get("reduction") == "sum":
            return total
        return total / target.ne(options.get("ignore_index", -100)).sum()


def _is_read_once(node: torch.fx.Node) -> bool:
    return sum(user.target != "size" for user in node.users) == 1


def _head_of(loss: torch.fx.Node) -> Head | None:
    options: Any = loss.kwargs
    if len(loss.args) != 2 or options.get("weight") or options.get("reduction") == "none":
        return None
    nodes: list[Any] = [loss.args[0]]
    while nodes[0].op == "call_method" and nodes[0].target in _KEEP_ROWS:
        nodes.insert(0, nodes[0].args[0])
    if nodes[0].target is not functional.linear or nodes[0].kwargs:
        return None
    made, logits, target = (
        node.meta["example_value"] for node in (nodes[0], *loss.all_input_nodes[:2])
    )
    is_by_rows = (logits.dim(), target.dim()) == (2, 1) and logits.shape[1] == made.shape[-1]
    return Head(nodes) if is_by_rows and all(map(_is_read_once, nodes)) else None


def find_heads(graph: torch.fx.Graph) -> dict[torch.fx.Node, Head]:
    """Returns the graph's heads, each under the node of its loss."""
    losses = (node for node in graph.nodes if node.target is functional.cross_entropy)
    return {loss: head for loss in losses if (head := _head_of(loss))}
