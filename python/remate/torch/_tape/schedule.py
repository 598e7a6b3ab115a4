"""Turns a tape and its backward into the core's graph, and a plan of that into things to do."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from remate import _core
from remate._core import Effect, Phase
from remate.torch._tape.backward import Backward, Stage
from remate.torch._tape.cells import Call, Cell, calls_behind

_SHARDED_CHOICES = 8


class Action(NamedTuple):
    call: Call | None
    frees: list[Cell]
    """Once the call has run."""


@dataclass(frozen=True)
class Schedule:
    plan: _core.Plan
    graph: _core.Graph
    cut_workspace: int
    kept: set[Cell]
    """At the start of backward."""
    forward: list[Action]
    """These make the kept cells from nothing."""
    before: list[list[Action]]
    """For each stage."""
    read_again: list[set[Cell]]
    """For each stage, those of its cells that a later repeat reads."""

    @property
    def is_ready(self) -> bool:
        return all(cell.storage is not None for cell in self.kept)


@dataclass(frozen=True)
class Frame:
    """What a step holds beside the cells that are planned."""

    name: str
    residents: dict[str, int]
    forward_workspace: int
    """The most that the user's forward takes if nothing is kept."""
    step_workspace: int


class TapeGraph:
    """The ops are: the user's forward, its calls, its end, the stages and the optimizer's step."""

    def __init__(self, backward: Backward, in_hand: Container[Cell], frame: Frame) -> None:
        """The user's code holds the cells that are `in_hand` throughout backward."""
        self._backward, self._in_hand, self._frame = backward, in_hand, frame
        saved = [cell for stage in backward.stages for cell in stage.cells]
        self.saved = set(self._loose(saved))
        self.calls = calls_behind(saved, in_hand.__contains__)
        self._items: list[Call | Stage | None] = [None, *self.calls, None, *backward.stages, None]
        self._cut = 1 + len(self.calls)

    def _loose(self, cells: Iterable[Cell]) -> list[Cell]:
        return [cell for cell in cells if cell.producer is not None and cell not in self._in_hand]

    def build(self, cut_workspace: int, start_workspace: int = 0) -> _core.Graph:
        """The user's forward takes up to `cut_workspace` beside the cells that are kept."""
        frame, backward = self._frame, self._backward
        builder = _core.GraphBuilder()
        for label, size in frame.residents.items():
            if size:
                builder.add_resident(label, _core.ValueRecord((), size))
        start = Stage("forward as written", workspace=max(frame.forward_workspace, start_workspace))
        cut = Stage("end of forward", made=backward.tangents, workspace=cut_workspace)
        step = Stage("optimizer step", workspace=frame.step_workspace)
        ops: list[tuple[Call | Stage, Phase, Effect]] = [
            (start, Phase.FORWARD, Effect.OUTSIDE),
            *((call, Phase.FORWARD, Effect.NONE) for call in self.calls),
            (cut, Phase.FORWARD, Effect.OUTSIDE),
            *((stage, Phase.BACKWARD, Effect.ORDERED) for stage in backward.stages),
            (step, Phase.UPDATE, Effect.OUTSIDE),
        ]
        ids: dict[Cell, int] = {}
        for number, (item, phase, effect) in enumerate(ops):
            if isinstance(item, Call):
                kind, inputs, outputs = item.kind, self._loose(item.inputs), self._loose(item.made)
                spare = item.made_bytes - sum(cell.bytes for cell in outputs)
                first = outputs[0] if outputs else None
                reusable = [old for old, new in item.writes.items() if new() is first]
            else:
                kind, inputs, outputs = (
                    item.name,
                    self._loose(item.cells) + item.gradients,
                    item.made,
                )
                spare, reusable = 0, []
            record = _core.NodeRecord(
                name=f"{item.layer}/{kind}_{number}".lstrip("/"),
                kind=kind,
                layer=item.layer,
                phase=phase,
                inputs=[ids[cell] for cell in inputs],
                outputs=[_core.ValueRecord((), cell.bytes) for cell in outputs],
                writes=[],
                after=[],
                effect=effect,
                seconds=item.seconds,
                workspace=item.workspace + spare,
                reusable=[ids[cell] for cell in self._loose(reusable)],
            )
            ids.update(zip(outputs, builder.add_node(record), strict=True))
        return builder.build(frame.name, [], [ids[cell] for cell in backward.lasting]).graph

    def room_at_cut(self, plan: _core.Plan) -> int:
        return plan.budget_bytes - _core.memory_by_step(plan)[plan.steps.index(self._cut)]

    def with_forward(self, schedule: Schedule, workspace: int) -> tuple[_core.Plan, _core.Graph]:
        """A forward that kept what an earlier plan chose may have been the peak of this step."""
        plan = schedule.plan
        if plan.resident_bytes + workspace <= plan.peak_bytes:
            return plan, schedule.graph
        graph = self.build(
            schedule.cut_workspace, min(workspace, plan.budget_bytes - plan.resident_bytes)
        )
        return _core.follow(graph, plan), graph

    def orders_by_segment(self) -> list[list[int]]:
        """Orders that keep the last few segments whole, and repeat each other one on demand."""
        op_of = {call: number for number, call in enumerate(self.calls, 1)}
        segments = sorted({call.segment for call in self.calls})
        stride = max(1, len(segments) // _SHARDED_CHOICES)
        orders = []
        for first_kept in (*segments[::stride], float("inf")):
            done = {call for call in self.calls if call.segment >= first_kept}

            def is_given(cell: Cell, done: set[Call] = done) -> bool:
                return cell in self._in_hand or cell.producer in done

            order = list(range(self._cut + 1))
            for number, stage in enumerate(self._backward.stages, self._cut + 1):
                calls = calls_behind(stage.cells, is_given)
                done.update(calls)
                order += [*map(op_of.__getitem__, calls), number]
            orders.append([*order, len(self._items) - 1])
        return orders

    def schedule(self, plan: _core.Plan, graph: _core.Graph, cut_workspace: int) -> Schedule:
        needed: set[Cell] = set()
        repeated_from: set[Cell] = set()
        kept: set[Cell] = set()
        groups: list[list[Action]] = [[]]  # all in reverse
        read_again = []
        steps: Sequence[int] = plan.steps
        for step in reversed(steps):
            item = self._items[step]
            if isinstance(item, Stage):
                saved = self._loose(item.cells)
                frees = [cell for cell in saved if cell not in needed]
                groups[-1] += [Action(None, frees)] if frees else []
                groups.append([])
                needed.update(saved)
                read_again.append(repeated_from.intersection(item.cells))
            elif item is not None:
                inputs, outputs = self._loose(item.inputs), self._loose(item.made)
                frees = [cell for cell in inputs + outputs if cell not in needed]
                groups[-1].append(Action(item, frees))
                needed.difference_update(outputs)
                needed.update(inputs)
                repeated_from.difference_update(outputs)
                repeated_from.update(item.inputs)
            elif step == self._cut:
                kept = set(needed)
                groups.append([])
        forward, *before, _ = [group[::-1] for group in reversed(groups)]
        return Schedule(plan, graph, cut_workspace, kept, forward, before, read_again[::-1])
