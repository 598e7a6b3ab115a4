"""Turns a tape into the core's graph, and a plan of that into things to do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from remate import _core
from remate._core import Effect, Phase
from remate.torch._eager.tape import Call, Cell, Stage, Tape

_SHARDED_CHOICES = 8


class Action(NamedTuple):
    call: Call | None
    frees: list[Cell]
    """Once the call has run."""


@dataclass(frozen=True)
class Schedule:
    plan: _core.Plan
    graph: _core.Graph
    kept: set[Cell]
    """At the start of backward."""
    forward: list[Action]
    """These make the kept cells from nothing."""
    before: list[list[Action]]
    """For each stage."""

    @property
    def is_ready(self) -> bool:
        return all(cell.storage is not None for cell in self.kept)


def _loose(cells: Iterable[Cell]) -> list[Cell]:
    return [cell for cell in cells if cell.producer is not None]


def _calls_behind(tape: Tape, cells: Iterable[Cell], done: set[int]) -> list[int]:
    """The calls that make these cells, but for those that are done, which they then join."""
    found, stack = [], list(cells)
    while stack:
        producer = stack.pop().producer
        if producer is not None and producer not in done:
            done.add(producer)
            found.append(producer)
            stack += tape.calls[producer].inputs
    return sorted(found)


class TapeGraph:
    """The ops are: the tangents, forward, the caller's loss, the stages, the optimizer's step.

    Forward may have to run again once backward has begun, so the tangents count from the start.
    """

    def __init__(
        self,
        tape: Tape,
        name: str,
        *,
        residents: dict[str, int],
        kept: Sequence[Cell],
        loss_workspace: int,
        step_workspace: int,
    ) -> None:
        self._tape = tape
        self._places = _calls_behind(tape, (c for stage in tape.stages for c in stage.saved), set())
        self._items: list[Call | Stage | None] = []
        self._builder = _core.GraphBuilder()
        self._ids: dict[Cell, int] = {}
        for label, size in residents.items():
            if size:
                self._builder.add_resident(label, _core.ValueRecord((), size))

        tangents = [view.cell for view in tape.tangents]
        self._add(Stage("output gradients", "", [], made=tangents), Phase.FORWARD, Effect.OUTSIDE)
        for place in self._places:
            self._add(tape.calls[place], Phase.FORWARD, Effect.NONE)
        self._cut = len(self._items)
        self._add(
            Stage("your loss", "", [], workspace=loss_workspace), Phase.FORWARD, Effect.OUTSIDE
        )
        for stage in tape.stages:
            self._add(stage, Phase.BACKWARD, Effect.ORDERED)
        step = Stage("optimizer step", "", [], workspace=step_workspace)
        self._add(step, Phase.UPDATE, Effect.OUTSIDE)
        self.graph = self._builder.build(name, [], [self._ids[cell] for cell in kept]).graph

    def _add(self, item: Call | Stage, phase: Phase, effect: Effect) -> None:
        if isinstance(item, Call):
            kind, inputs, outputs = item.kind, _loose(item.inputs), _loose(item.made)
            # A repeat makes its pinned outputs too, and works on copies of the statistics.
            spare = [cell for cell in item.made if cell.producer is None] + item.statistics
            reusable = [old for old, new in item.writes.items() if [new] == outputs[:1]]
        else:
            kind, inputs, outputs = item.name, _loose(item.saved) + item.gradients, item.made
            spare, reusable = [], []
        record = _core.NodeRecord(
            name=f"{item.layer}/{kind}_{len(self._items)}".lstrip("/"),
            kind=kind,
            layer=item.layer,
            phase=phase,
            inputs=[self._ids[cell] for cell in inputs],
            outputs=[_core.ValueRecord((), cell.bytes) for cell in outputs],
            writes=[],
            after=[],
            effect=effect,
            seconds=item.seconds,
            workspace=item.workspace + sum(cell.bytes for cell in spare),
            reusable=[self._ids[cell] for cell in reusable],
        )
        self._ids.update(zip(outputs, self._builder.add_node(record), strict=True))
        self._items.append(None if effect == Effect.OUTSIDE else item)

    def orders_by_segment(self) -> list[list[int]]:
        """Orders that keep the last few segments whole, and repeat each other one on demand."""
        tape = self._tape
        op_of = {place: 1 + number for number, place in enumerate(self._places)}
        segments = sorted({tape.calls[place].segment for place in self._places})
        stride = max(1, len(segments) // _SHARDED_CHOICES)
        orders = []
        for first_kept in (*segments[::stride], float("inf")):
            done = {place for place in self._places if tape.calls[place].segment >= first_kept}
            order = list(range(self._cut + 1))
            for number, stage in enumerate(tape.stages, self._cut + 1):
                order += [*map(op_of.__getitem__, _calls_behind(tape, stage.saved, done)), number]
            orders.append([*order, len(self._items) - 1])
        return orders

    def arrange(self, steps: Sequence[int]) -> tuple[set[Cell], list[Action], list[list[Action]]]:
        """The kept cells, and the actions before the cut and before each stage."""
        needed: set[Cell] = set()
        kept: set[Cell] = set()
        groups: list[list[Action]] = [[]]  # all in reverse
        for step in reversed(steps):
            item = self._items[step]
            if isinstance(item, Stage):
                saved = _loose(item.saved)
                groups[-1].append(Action(None, [cell for cell in saved if cell not in needed]))
                groups.append([])
                needed.update(saved)
            elif item is not None:
                inputs, outputs = _loose(item.inputs), _loose(item.made)
                groups[-1].append(
                    Action(item, [each for each in inputs + outputs if each not in needed])
                )
                needed.difference_update(outputs)
                needed.update(inputs)
            elif step == self._cut:
                kept = set(needed)
                groups.append([])
        forward, *before, _ = [group[::-1] for group in reversed(groups)]
        return kept, forward, before

    def schedule(self, plan: _core.Plan) -> Schedule:
        return Schedule(plan, self.graph, *self.arrange(plan.steps))
