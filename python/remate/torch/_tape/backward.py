"""Walks autograd's graph as its engine will, to learn what each node reads and holds."""

import bisect
import functools
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from remate import _core
from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._layout import Layout
from remate.torch._tape.costs import Cost
from remate.torch._tape.node_costs import Task, gradient_layout
from remate.torch._tape.observation import Guess
from remate.torch._tape.request import Edge, Request, nodes_from
from remate.torch._tape.rows import loss
from remate.torch._tape.tape import Pass, Tape

_NEARBY = 2  # an in-place op on a view makes up to three nodes
_dense = functools.lru_cache(4096)(Layout.dense)

SavedByNode = dict[Any, tuple[list[_core.Saved], list[Any]]]
"""For each node, its references into the tape and everything else that it saved."""


class _Gradient(NamedTuple):
    storage: int
    """The index of the gradient's storage in `_Flow.sizes`."""
    layout: Layout
    lazy_steps: int = 0

    @property
    def copied_bytes(self) -> int:
        """The bytes that a reader copies to apply a pending conjugation or negation."""
        return self.lazy_steps * self.layout.bytes


@dataclass
class _Stage:
    """The storages of the gradients that one autograd node reads and makes."""

    gradients: list[int]
    made: list[int] = field(default_factory=list)
    workspace: int = 0
    """Temporary bytes that autograd takes to add up the node's results and hand them to leaves."""


def _is_leaf(node: Any) -> bool:
    return hasattr(node, "variable")


def _in_running_order(nodes: list[Any], edges: dict[Any, Sequence[Edge]]) -> list[Any]:
    """Orders nodes as autograd runs them: the newest first, of those that have all their gradients.

    Sorting by number is not enough: a view whose base was written to gets a node that is newer
    than its reader's.
    """
    places = {node: (-private.number_of(node), at) for at, node in enumerate(nodes)}
    missing = Counter(following for node in nodes for following, _ in edges[node])
    ready, order = sorted(places[node] for node in nodes if not missing[node]), []
    while ready:
        order.append(nodes[heapq.heappop(ready)[1]])
        for following, _ in edges[order[-1]]:
            missing[following] -= 1
            if not missing[following] and following in places:
                heapq.heappush(ready, places[following])
    return order


class Walk:
    """The autograd nodes of one backward that belong to a tape, in the order in which they run."""

    def __init__(self, tape: Tape, request: Request, other_tapes: Iterable[Tape]) -> None:
        self.tape, self.request = tape, request
        self._edges = nodes_from(request)
        self._running = self._find_running()
        self._layers: dict[int, str] = {}
        self._owners: dict[int, Pass] = {}
        for each in tape.passes:
            self._layers |= (layers := each.layers())
            self._owners |= dict.fromkeys(layers, each)
        claimed = {
            number for other in other_tapes for each in other.passes for number in each.layers()
        }
        weights = tape.engine.survey.parameter_ids
        leading: set[Any] = set()
        for node, edges in self._edges.items():
            is_ours = id(node.variable) in weights if _is_leaf(node) else bool(self._owner(node))
            if is_ours or any(following in leading for following, _ in edges):
                leading.add(node)
        own = (node for node in leading & self._running if not _is_leaf(node))
        self._nodes = _in_running_order(
            [node for node in own if self._owner(node) or private.number_of(node) not in claimed],
            self._edges,
        )
        involved = set(map(self._owner, self._nodes))
        self.passes = [each for each in tape.passes if each in involved]
        """The passes that this backward reaches. It is empty if the tape is not involved."""
        self.guesses: list[Guess] = []
        self.has_erratic_node = False

    def _owner(self, node: Any) -> Pass | None:
        return self._owners.get(private.number_of(node))

    def _find_running(self) -> set[Any]:
        targets = self.request.targets
        if targets is None:
            return set(self._edges)
        running: set[Any] = set()
        for node, edges in self._edges.items():
            if any(edge in targets or edge[0] in running for edge in edges):
                running.add(node)
        return running

    def _is_wanted(self, edge: Edge) -> bool:
        return edge[0] in self._running or edge in (self.request.targets or ())

    def find_saved(self) -> SavedByNode | None:
        """Returns what each node saved, or None if an earlier backward has freed any of it."""
        found: SavedByNode = {}
        for node in self._nodes:
            packed = private.packed_by(node)
            if packed is None:
                return None
            ours = [e for e in packed if isinstance(e, _core.Saved) and e.tape is self.tape]
            others = [each for each in packed if not any(each is own for own in ours)]
            found[node] = ours, others
            if others:
                self.tape.meet([*filter(torch.is_tensor, others)], self.passes[-1])
        # Some nodes hide what they saved, so each gets the tensors packed when it was made.
        closed = {
            private.number_of(node): node for node in self._nodes if private.hides_saved(node)
        }
        claimed = {each for ours, _ in found.values() for each in ours}
        for each in (saved for owner in self.passes if closed for saved in owner.saved()):
            if each not in claimed:
                near = (each.node + step for step in sorted(range(-_NEARBY, _NEARBY + 1), key=abs))
                if node := next((closed[number] for number in near if number in closed), None):
                    found[node][0].append(each)
        return found

    def stages(
        self, saved: SavedByNode, cost_of: Callable[[Task], Cost]
    ) -> tuple[_core.Backward, list[torch.Tensor]]:
        """Describes the backward for the core, and lists the leaves that get a gradient."""
        device, backward = self.tape.device, _core.Backward()
        flow = _Flow({node: self._edges[node] for node in self._nodes}, self.request)
        self._seed(flow)
        uses = {number: use for each in self.passes for number, use in each.functions().items()}
        numbers = sorted(uses)
        ends = dict(itertools.pairwise([*sorted(map(private.number_of, self._nodes)), math.inf]))
        for position, node in enumerate(self._nodes):
            given, number = flow.take(node), private.number_of(node)
            stage = _Stage([each.storage for each in given if each])
            # The custom Functions nested in this one have the numbers up to the next node's.
            inner = numbers[
                bisect.bisect_left(numbers, number) : bisect.bisect_left(numbers, ends[number])
            ]
            wanted = [
                gradient_layout(edge, device) if self._is_wanted(edge) else None
                for edge in self._edges[node]
            ]
            layouts = [each and each.layout for each in given]
            forward, layer = [uses[each] for each in inner], self._layers.get(number, "")
            is_in_checkpoint = bool(self._segment_bytes(number))
            task = Task(node, layouts, *saved[node], wanted, forward, layer, is_in_checkpoint)
            cost = cost_of(task) if any(given) else Cost(0, 0)
            if cost.guess:
                self.guesses.append(Guess.of(task, cost, len(self._nodes) - position))
            self.has_erratic_node |= cost.is_erratic
            flow.hand_on(node, given, cost, stage)
            is_loss = node.name() == loss.NODE_NAME
            is_foreign = bool(task.saved) and private.runs_foreign_code(node) and not is_loss
            is_usual = bool(task.saved) and not is_foreign and not private.hides_saved(node)
            backward.add_stage(
                node.name(),
                layer,
                number,
                task.saved,
                [each for each in stage.gradients if each not in stage.made],
                stage.made,
                cost.seconds,
                cost.workspace
                + stage.workspace
                + self._extra_workspace(number, [*filter(None, given)]),
                cost.guess,
                unpacks_first=is_usual and any(given),
                may_write=is_foreign,
                reuses_saved=is_loss and any(given),
            )
        backward.gradient_bytes, backward.keeps_graph = flow.sizes, self.request.keeps_graph
        backward.tangents, backward.lasting = flow.tangents, flow.lasting
        return backward, flow.leaves

    def _extra_workspace(self, number: int, given: Sequence[_Gradient]) -> int:
        """Room for copies of gradients, as a hook may make, and for a checkpoint's second run."""
        size = sum(each.copied_bytes for each in given)
        if (owner := self._owners.get(number)) and number in owner.hooked:
            size += sum(each.layout.bytes for each in given)
        return size + self._segment_bytes(number)

    def _segment_bytes(self, number: int) -> int:
        segments = self._owners[number].segments if number in self._owners else ()
        return sum(each.made_bytes for each in segments if number in each.nodes)

    def _seed(self, flow: "_Flow") -> None:
        own, device = set(self._nodes), self.tape.device
        given = dict(zip(self.request.roots, self.request.given, strict=False))
        from_others = [edge for node in self._running - own for edge in self._edges[node]]
        for edge in dict.fromkeys([*self.request.roots, *from_others]):
            tensor = given.get(edge)
            if edge[0] in own and tensor is not None and _ops.is_plain(tensor):
                flow.seed(edge, Layout.of(tensor), 0)  # no bytes, since the caller holds it anyway
            elif edge[0] in own:
                layout = gradient_layout(edge, device)
                flow.seed(edge, layout, layout.bytes)


class _Flow:
    """Simulates how gradients pass between nodes, to learn which storages are made and kept."""

    def __init__(self, edges: dict[Any, Sequence[Edge]], request: Request) -> None:
        self.sizes: list[int] = []
        self.tangents: list[int] = []
        self.lasting: list[int] = []
        self.leaves: list[torch.Tensor] = []
        self._edges, self._targets = edges, request.targets or set()
        self._waiting: dict[Edge, _Gradient] = {}
        self._holders: Counter[int] = Counter()
        self._to_come = Counter(edge for own in edges.values() for edge in own)

    def _new_storage(self, size: int, made: list[int]) -> int:
        made.append(len(self.sizes))
        self.sizes.append(size)
        return made[-1]

    def seed(self, edge: Edge, layout: Layout, size: int) -> None:
        self._waiting[edge] = _Gradient(self._new_storage(size, self.tangents), layout)
        self._holders[self.tangents[-1]] += 2

    def take(self, node: Any) -> list[_Gradient | None]:
        given = [self._waiting.pop((node, at), None) for at in range(private.input_count(node))]
        for at, gradient in enumerate(given):
            if gradient and (node, at) in self._targets:
                self.lasting.append(gradient.storage)
            elif gradient:
                self._holders[gradient.storage] -= 1
        return given

    def _put(self, edge: Edge, gradient: _Gradient, stage: _Stage) -> None:
        if earlier := self._waiting.get(edge):
            self._holders[earlier.storage] -= 1
            stage.gradients.append(earlier.storage)
            stage.workspace = max(stage.workspace, earlier.copied_bytes + gradient.copied_bytes)
            gradient = self._copy(stage, _dense(earlier.layout))
        self._waiting[edge] = gradient
        self._holders[gradient.storage] += 1

    def _copy(self, stage: _Stage, layout: Layout) -> _Gradient:
        return _Gradient(self._new_storage(layout.bytes, stage.made), layout)

    def hand_on(
        self, node: Any, given: Sequence[_Gradient | None], cost: Cost, stage: _Stage
    ) -> None:
        storages = {at: each.storage for at, each in enumerate(given) if each}
        for edge, made in zip(self._edges[node], cost.gradients, strict=False):
            if made is not None:
                if made.storage not in storages:
                    storages[made.storage] = self._new_storage(made.bytes, stage.made)
                source = given[made.storage] if made.storage < len(given) else None
                steps = min(2, made.lazy_steps + (source.lazy_steps if source else 0))
                self._put(edge, _Gradient(storages[made.storage], made.layout, steps), stage)
        for edge in self._edges[node]:
            self._to_come[edge] -= 1
            if edge[0] not in self._edges and not self._to_come[edge] and edge in self._waiting:
                self._deliver(edge, self._waiting.pop(edge), stage)

    def _deliver(self, edge: Edge, gradient: _Gradient, stage: _Stage) -> None:
        if _is_leaf(edge[0]):
            leaf = edge[0].variable
            self.leaves.append(leaf)
            stage.workspace = max(stage.workspace, gradient.copied_bytes)
            if leaf.grad is not None and edge not in self._targets:  # added to `.grad` in place
                self._holders[gradient.storage] -= 1
                return
            # Autograd copies the gradient for `.grad` if it is shared or has another layout.
            wanted = _dense(Layout.of(leaf)) if _ops.is_plain(leaf) else gradient.layout
            if self._holders[gradient.storage] > 1 or not gradient.layout.steps_like(wanted):
                self._holders[gradient.storage] -= 1
                gradient = self._copy(stage, wanted)
        self.lasting.append(gradient.storage)
