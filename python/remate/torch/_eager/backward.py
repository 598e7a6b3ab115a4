"""Walks the autograd graph as its engine will, to learn what each node reads and holds."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from remate._errors import UnsupportedError
from remate.torch._compat import private
from remate.torch._eager.costs import Cost, Costs
from remate.torch._eager.tape import Cell, Stage, Tape, View
from remate.torch._layout import Layout
from remate.torch._memory.loop import FEW_OUTPUTS


@dataclass(eq=False)
class Saved:
    """What autograd keeps in place of a tensor."""

    view: View
    number: int
    """Of the latest node at the time."""


def _own_nodes(roots: Iterable[Any], first_number: int) -> list[Any]:
    """In the order in which they run."""
    found, stack = set(), list(roots)
    while stack:
        node = stack.pop()
        is_own = node is not None and not hasattr(node, "variable")
        if is_own and node not in found and private.number_of(node) >= first_number:
            found.add(node)
            stack += [following for following, _ in node.next_functions]
    return sorted(found, key=private.number_of, reverse=True)


def _seeded(alive: Sequence[Any], returned: Sequence[Any], nodes: Sequence[Any]) -> list[Any]:
    """The tensors that the loss is taken to use: the ends of the graph, and a few outputs."""
    inner = {edge for node in nodes for edge in node.next_functions}
    own = set(nodes)
    edges = {(each.grad_fn, each.output_nr): each for each in alive if each.grad_fn in own}
    outputs = {(each.grad_fn, each.output_nr): each for each in returned if each.grad_fn in own}
    has_loss = any(each.dim() == 0 for each in outputs.values())
    chosen = {edge: each for edge, each in (edges | outputs).items() if edge not in inner}
    if not has_loss and len(outputs) <= FEW_OUTPUTS:
        chosen |= outputs
    return list(chosen.values())


def _saved_by(nodes: Sequence[Any], all_saved: Iterable[Saved]) -> dict[Any, list[View]]:
    views: dict[Any, list[View]] = {node: [] for node in nodes}
    claimed = set()
    for node in nodes:
        for each in private.packed_by(node):
            if isinstance(each, Saved):
                views[node].append(each.view)
                claimed.add(each)
            elif not isinstance(each, torch.Tensor):
                raise UnsupportedError(
                    f"the model saves the tensors of {node.name()} through hooks of its own"
                )
    # Some nodes do not list what they saved. Theirs was packed about when they were made.
    closed = [node for node in nodes if private.hides_saved(node)]
    for each in all_saved:
        if closed and each not in claimed:
            nearest = min(closed, key=lambda node: abs(private.number_of(node) - each.number))
            views[nearest].append(each.view)
    return views


class _Flow:
    """The gradients on their way between nodes."""

    def __init__(self, tape: Tape, nodes: Sequence[Any]) -> None:
        self._tape = tape
        self._own = set(nodes)
        self._waiting: dict[tuple[Any, int], View] = {}
        self._holders: Counter[Cell] = Counter()
        self._to_come = Counter(edge for node in nodes for edge in node.next_functions)

    def take(self, node: Any) -> list[View | None]:
        given = [self._waiting.pop((node, at), None) for at in range(private.input_count(node))]
        self._holders.subtract(view.cell for view in given if view)
        return given

    def put(self, edge: tuple[Any, int], view: View, stage: Stage | None = None) -> None:
        if stage is not None and (earlier := self._waiting.get(edge)):
            self._holders[earlier.cell] -= 1
            stage.gradients.append(earlier.cell)
            view = self._copy(stage, earlier.layout.dense())
        self._waiting[edge] = view
        self._holders[view.cell] += 1

    def _copy(self, stage: Stage, layout: Layout) -> View:
        stage.made.append(Cell(layout.bytes))
        return View(stage.made[-1], layout)

    def hand_on(self, node: Any, given: Sequence[View | None], cost: Cost, stage: Stage) -> None:
        cells = {at: view.cell for at, view in enumerate(given) if view}
        for edge, gradient in zip(node.next_functions, cost.gradients, strict=False):
            if gradient is not None:
                if gradient.storage not in cells:
                    cells[gradient.storage] = Cell(gradient.bytes)
                    stage.made.append(cells[gradient.storage])
                self.put(edge, View(cells[gradient.storage], gradient.layout), stage)
        for edge in node.next_functions:
            self._to_come[edge] -= 1
            if edge[0] not in self._own and not self._to_come[edge] and edge in self._waiting:
                self._deliver(edge[0], self._waiting.pop(edge), stage)

    def _deliver(self, target: Any, view: View, stage: Stage) -> None:
        if not hasattr(target, "variable"):
            self._tape.input_gradients.append(view.cell)
            return
        # It becomes `.grad` without a copy only if nothing else holds it, and its layout is right.
        wanted = Layout.of(target.variable).dense()
        if self._holders[view.cell] > 1 or not view.layout.steps_like(wanted):
            self._holders[view.cell] -= 1
            view = self._copy(stage, wanted)
        self._tape.leaf_gradients.append((target.variable, view.cell))


def add_backward(
    tape: Tape,
    alive: Sequence[torch.Tensor],
    returned: Sequence[torch.Tensor],
    *,
    first_number: int,
    saved: Iterable[Saved],
    layers: Mapping[int, str],
    costs: Costs,
    device: torch.device,
    make_room: Callable[[int], None],
) -> list[Any]:
    """Give the tape its stages, and return their nodes."""
    nodes = _own_nodes((tensor.grad_fn for tensor in (*alive, *returned)), first_number)
    views = _saved_by(nodes, saved)
    flow = _Flow(tape, nodes)
    for tensor in _seeded(alive, returned, nodes):
        layout = Layout.contiguous(tensor.shape, tensor.dtype, tensor.device)
        tape.tangents.append(View(Cell(layout.bytes), layout))
        flow.put((tensor.grad_fn, tensor.output_nr), tape.tangents[-1])
    for node in nodes:
        given = flow.take(node)
        layer = layers.get(private.number_of(node), "")
        stage = Stage(node.name(), layer, [view.cell for view in views[node]])
        stage.gradients = [view.cell for view in given if view]
        cost = (
            costs.of_node(node, given, views[node], device, make_room) if any(given) else Cost(0, 0)
        )
        stage.seconds, stage.workspace = cost.seconds, cost.workspace
        flow.hand_on(node, given, cost, stage)
        stage.gradients = [cell for cell in stage.gradients if cell not in stage.made]
        tape.stages.append(stage)
    return nodes
