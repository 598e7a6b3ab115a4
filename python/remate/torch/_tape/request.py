"""What a call of `backward` or `grad` asks of autograd."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from remate.torch import _ops
from remate.torch._compat import private

Edge = tuple[Any, int]
"""An autograd node, and the position of one of the gradients that it takes."""

BACKWARD_CALLS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)

_signature = functools.cache(inspect.signature)


@dataclass(frozen=True)
class Request:
    roots: list[Edge]
    given: Sequence[torch.Tensor | None] = ()
    """The gradients that the caller supplies, in the order of `roots`."""
    targets: set[Edge] | None = None
    """The edges whose gradients are wanted, or None for all the leaves."""
    keeps_graph: bool = False
    creates_graph: bool = False
    refusal: str | None = None
    """The reason why this backward cannot be planned, if there is one."""

    def signature(self, first_node: int) -> tuple[Any, ...]:
        """Returns a key that is equal in all steps that make the same request."""

        def place(node: Any) -> int:
            return private.number_of(node) - first_node

        roots = ((place(node), at) for node, at in self.roots)
        given = (None if each is None else (each.shape, _ops.bytes_of(each)) for each in self.given)
        targets = frozenset(
            (id(node.variable) if hasattr(node, "variable") else place(node), at)
            for node, at in self.targets or ()
        )
        return *roots, *given, targets, self.keeps_graph

    @property
    def given_bytes(self) -> int:
        return sum(_ops.bytes_of(each) for each in self.given if each is not None)


def nodes_from(request: Request) -> dict[Any, Sequence[Edge]]:
    """Maps each reachable node to its edges. A node comes after all those that it leads to."""
    edges: dict[Any, Sequence[Edge]] = {}
    seen = set()
    stack: list[tuple[Any, Sequence[Edge] | None]] = [(node, None) for node, _ in request.roots]
    while stack:
        node, own_edges = stack.pop()
        if own_edges is not None:
            edges[node] = own_edges
        elif node is not None and node not in seen:
            seen.add(node)
            following = node.next_functions
            stack += [(node, following), *((each, None) for each, _ in following)]
    return edges


def _listed(value: Any) -> list[Any]:
    if value is None or isinstance(value, torch.Tensor | GradientEdge):
        return [] if value is None else [value]
    return list(value.values() if isinstance(value, dict) else value)


def _edge(value: Any) -> Edge | None:
    if isinstance(value, torch.Tensor) and value.requires_grad:
        # `get_gradient_edge` finds a leaf's node through a view, which a sparse tensor lacks.
        if value.layout != torch.strided and value.is_leaf:
            with torch.enable_grad():
                return value.clone().grad_fn.next_functions[0]  # type: ignore[union-attr]
        value = get_gradient_edge(value)
    return (value.node, value.output_nr) if isinstance(value, GradientEdge) else None


def request_of(function: Any, args: Any, kwargs: dict[str, Any]) -> Request | None:
    """Parses a call of `backward` or `grad`. An invalid one gives None, for autograd to report."""
    for name in ("inputs", "gradient", "grad_tensors", "grad_outputs"):
        if inspect.isgenerator(kwargs.get(name)):  # autograd must be able to read it after us
            kwargs[name] = tuple(kwargs[name])
    named = _signature(function).bind(*args, **kwargs).arguments
    outputs = _listed(args[0])
    given = _listed(
        next(
            (named[key] for key in ("gradient", "grad_tensors", "grad_outputs") if key in named),
            None,
        )
    )
    roots = [edge for edge in map(_edge, outputs) if edge]
    if len(roots) < len(outputs) or not all(
        each is None or torch.is_tensor(each) for each in given
    ):
        return None
    targets = {edge for edge in map(_edge, _listed(named.get("inputs"))) if edge}
    refusal = None
    if named.get("is_grads_batched"):
        refusal = "Remate cannot plan a batch of gradients (is_grads_batched=True)"
    graph = bool(named.get("retain_graph")), bool(named.get("create_graph"))
    return Request(roots, given, targets or None, *graph, refusal)
