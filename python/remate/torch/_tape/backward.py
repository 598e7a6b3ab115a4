"""Walks autograd's graph as its engine will, to learn what each node reads and holds."""

import bisect
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._layout import Layout
from remate.torch._tape.cells import Cell, Place, View
from remate.torch._tape.costs import Cost
from remate.torch._tape.node_costs import Task, gradient_layout
from remate.torch._tape.request import Edge, Request
from remate.torch._tape.tape import Pass, Saved, Tape

_NEARBY = 2  # an in-place op on a view makes up to three nodes


@dataclass(eq=False, slots=True)
class Stage:
    """One node of autograd's graph. Its gradients are cells that only count bytes."""

    name: str
    layer: str = ""
    node: Any = None
    saved: Sequence[Saved] = ()
    gradients: list[Cell] = field(default_factory=list)
    made: list[Cell] = field(default_factory=list)
    seconds: float = 0
    workspace: int = 0

    @property
    def cells(self) -> list[Cell]:
        return list(dict.fromkeys(each.entry.cell for each in self.saved))


@dataclass
class Backward:
    stages: list[Stage] = field(default_factory=list)
    tangents: list[Cell] = field(default_factory=list)
    """The gradients that come from outside the stages."""
    leaves: list[torch.Tensor] = field(default_factory=list)
    lasting: list[Cell] = field(default_factory=list)
    """The gradients that are still there at the end."""


def _is_leaf(node: Any) -> bool:
    return hasattr(node, "variable")


def _from_leaves_up(roots: Iterable[Any]) -> dict[Any, Sequence[Edge]]:
    """Each node's edges. A node comes after all those that it leads to."""
    edges: dict[Any, Sequence[Edge]] = {}
    seen = set()
    stack: list[tuple[Any, Sequence[Edge] | None]] = [(node, None) for node in roots]
    while stack:
        node, own_edges = stack.pop()
        if own_edges is not None:
            edges[node] = own_edges
        elif node is not None and node not in seen:
            seen.add(node)
            following = node.next_functions
            stack += [(node, following), *((each, None) for each, _ in following)]
    return edges


class Walk:
    """The part of one backward that belongs to a tape."""

    def __init__(
        self, tape: Tape, request: Request, weights: Container[int], other_tapes: Iterable[Tape]
    ) -> None:
        """`weights` are the ids of the model's parameters."""
        self._tape, self._request = tape, request
        self._edges = _from_leaves_up(node for node, _ in request.roots)
        self._running = self._find_running()
        self._owners = {number: each for each in tape.passes for number in each.layers}
        claimed = {
            number for other in other_tapes for each in other.passes for number in each.layers
        }
        leading: set[Any] = set()
        for node, edges in self._edges.items():
            is_ours = id(node.variable) in weights if _is_leaf(node) else bool(self._owner(node))
            if is_ours or any(following in leading for following, _ in edges):
                leading.add(node)
        own = (node for node in leading & self._running if not _is_leaf(node))
        self._nodes = sorted(
            (node for node in own if self._owner(node) or private.number_of(node) not in claimed),
            key=private.number_of,
            reverse=True,
        )
        involved = set(map(self._owner, self._nodes))
        self.passes = [each for each in tape.passes if each in involved]
        """Empty if this backward has nothing to do with the tape."""

    def _owner(self, node: Any) -> Pass | None:
        return self._owners.get(private.number_of(node))

    def _find_running(self) -> set[Any]:
        targets = self._request.targets
        if targets is None:
            return set(self._edges)
        running: set[Any] = set()
        for node, edges in self._edges.items():
            if any(edge in targets or edge[0] in running for edge in edges):
                running.add(node)
        return running

    def _is_wanted(self, edge: Edge) -> bool:
        return edge[0] in self._running or edge in (self._request.targets or ())

    def find_saved(self) -> dict[Any, tuple[list[Saved], list[Any]]] | None:
        """What each node saved on the tape, and what else. None: an earlier backward freed some."""
        found: dict[Any, tuple[list[Saved], list[Any]]] = {}
        for node in self._nodes:
            packed = private.packed_by(node)
            if packed is None:
                return None
            ours = [each for each in packed if isinstance(each, Saved) and each.tape is self._tape]
            others = [each for each in packed if not any(each is own for own in ours)]
            found[node] = ours, others
            for tensor in filter(torch.is_tensor, others):
                for part in _ops.dense_parts(tensor):
                    self._tape.storages.meet(part, self.passes[-1])
        # Some nodes do not list what they saved. Theirs was packed about when they were made.
        closed = {
            private.number_of(node): node for node in self._nodes if private.hides_saved(node)
        }
        claimed = {each for ours, _ in found.values() for each in ours}
        for each in (saved() for owner in self.passes if closed for saved in owner.saved):
            if each is not None and each not in claimed:
                near = (
                    each.number + step for step in sorted(range(-_NEARBY, _NEARBY + 1), key=abs)
                )
                if node := next((closed[number] for number in near if number in closed), None):
                    found[node][0].append(each)
        return found

    def stages(
        self, saved: dict[Any, tuple[list[Saved], list[Any]]], cost_of: Callable[[Task], Cost]
    ) -> Backward:
        device, backward = self._tape.device, Backward()
        flow = _Flow(backward, {node: self._edges[node] for node in self._nodes}, self._request)
        self._seed(flow)
        uses = {number: use for each in self.passes for number, use in each.functions.items()}
        numbers = sorted(uses)
        later = float("inf")
        for node in self._nodes:
            given, number = flow.take(node), private.number_of(node)
            owner = self._owners.get(number)
            stage = Stage(node.name(), owner.layers[number] if owner else "", node, saved[node][0])
            stage.gradients = [view.cell for view in given if view]
            # Functions inside a custom Function take the numbers up to the next node's.
            inner = numbers[
                bisect.bisect_left(numbers, number) : bisect.bisect_left(numbers, later)
            ]
            wanted = [
                gradient_layout(edge, device) if self._is_wanted(edge) else None
                for edge in self._edges[node]
            ]
            layouts = [view and view.layout for view in given]
            task = Task(node, layouts, *saved[node], wanted, [uses[each] for each in inner])
            cost = cost_of(task) if any(given) else Cost(0, 0)
            stage.seconds, stage.workspace = cost.seconds, cost.workspace
            if owner and number in owner.hooked:  # the hook may return a new gradient
                stage.workspace += sum(layout.bytes for layout in layouts if layout)
            flow.hand_on(node, given, cost, stage)
            stage.gradients = [cell for cell in stage.gradients if cell not in stage.made]
            backward.stages.append(stage)
            later = number
        return backward

    def _seed(self, flow: "_Flow") -> None:
        own, device = set(self._nodes), self._tape.device
        given = dict(zip(self._request.roots, self._request.given, strict=False))
        from_others = [edge for node in self._running - own for edge in self._edges[node]]
        for edge in dict.fromkeys([*self._request.roots, *from_others]):
            tensor = given.get(edge)
            if edge[0] in own and tensor is not None and _ops.is_plain(tensor):
                flow.seed(edge, Layout.of(tensor), 0)  # the caller holds it throughout
            elif edge[0] in own:
                layout = gradient_layout(edge, device)
                flow.seed(edge, layout, layout.bytes)


class _Flow:
    """The gradients on their way between nodes."""

    def __init__(
        self, backward: Backward, edges: dict[Any, Sequence[Edge]], request: Request
    ) -> None:
        self._backward, self._edges, self._targets = backward, edges, request.targets or set()
        self._waiting: dict[Edge, View] = {}
        self._holders: Counter[Cell] = Counter()
        self._to_come = Counter(edge for own in edges.values() for edge in own)

    def seed(self, edge: Edge, layout: Layout, size: int) -> None:
        self._backward.tangents.append(Cell(size))
        self._waiting[edge] = View(self._backward.tangents[-1], Place(layout))
        self._holders[self._backward.tangents[-1]] += 2

    def take(self, node: Any) -> list[View | None]:
        given = [self._waiting.pop((node, at), None) for at in range(private.input_count(node))]
        for at, view in enumerate(given):
            if view and (node, at) in self._targets:
                self._backward.lasting.append(view.cell)
            elif view:
                self._holders[view.cell] -= 1
        return given

    def _put(self, edge: Edge, view: View, stage: Stage) -> None:
        if earlier := self._waiting.get(edge):
            self._holders[earlier.cell] -= 1
            stage.gradients.append(earlier.cell)
            view = self._copy(stage, earlier.layout.dense())
        self._waiting[edge] = view
        self._holders[view.cell] += 1

    def _copy(self, stage: Stage, layout: Layout) -> View:
        stage.made.append(Cell(layout.bytes))
        return View(stage.made[-1], Place(layout))

    def hand_on(self, node: Any, given: Sequence[View | None], cost: Cost, stage: Stage) -> None:
        cells = {at: view.cell for at, view in enumerate(given) if view}
        for edge, gradient in zip(self._edges[node], cost.gradients, strict=False):
            if gradient is not None:
                if gradient.storage not in cells:
                    cells[gradient.storage] = Cell(gradient.bytes)
                    stage.made.append(cells[gradient.storage])
                self._put(edge, View(cells[gradient.storage], Place(gradient.layout)), stage)
        for edge in self._edges[node]:
            self._to_come[edge] -= 1
            if edge[0] not in self._edges and not self._to_come[edge] and edge in self._waiting:
                self._deliver(edge, self._waiting.pop(edge), stage)

    def _deliver(self, edge: Edge, view: View, stage: Stage) -> None:
        if _is_leaf(edge[0]):
            leaf = edge[0].variable
            self._backward.leaves.append(leaf)
            if leaf.grad is not None and edge not in self._targets:  # it is added in place
                self._holders[view.cell] -= 1
                return
            # It becomes `.grad` uncopied only if nothing else holds it, and its layout is right.
            wanted = Layout.of(leaf).dense() if _ops.is_plain(leaf) else view.layout
            if self._holders[view.cell] > 1 or not view.layout.steps_like(wanted):
                self._holders[view.cell] -= 1
                view = self._copy(stage, wanted)
        self._backward.lasting.append(view.cell)
