"""Opens a limited model's steps, and finds each one's plan when its backward is called."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from remate import _core
from remate._errors import BudgetError, UnsupportedError
from remate.torch import _advice
from remate.torch._compat import modes, private
from remate.torch._memory import devices
from remate.torch._memory.loop import Loop
from remate.torch._planning import distinct_bytes
from remate.torch._tape import planning
from remate.torch._tape.backward import Walk, nodes_by_number
from remate.torch._tape.costs import Costs
from remate.torch._tape.request import Request
from remate.torch._tape.survey import Survey
from remate.torch._tape.tape import Pass, Tape


class Replay:
    """A backward that has its plan."""

    def __init__(self, tape: Tape, passes: list[Pass], plan: _core.Plan, request: Request) -> None:
        self.plan = plan
        self._tape, self._passes, self._request = tape, passes, request
        self._handles: list[Any] = []

    def begin(self) -> None:
        for owner in self._passes:
            owner.finish()
        self._tape.begin_backward()
        if stages := self._tape.hooked_stages():
            nodes = nodes_by_number(self._request)
            for number, stage in stages.items():
                hook = functools.partial(self._tape.reach, stage)
                self._handles.append(nodes[number].register_prehook(hook))

    def end(self) -> None:
        """It lets go of everything, since a traceback may keep this object."""
        if not vars(self):
            return
        for handle in self._handles:
            handle.remove()
        self._tape.end_backward()
        vars(self).clear()


class TapeEngine:
    def __init__(
        self,
        loop: Loop,
        on_change: Callable[[], None] = lambda: None,
        on_backward: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_change` follows a change to the model, and `on_backward` the choice of a plan."""
        self.loop, self._on_change, self._on_backward = loop, on_change, on_backward
        self.experience, self._costs = _core.Experience(), Costs()
        self.must_record = False
        """The model does something that only the recorder's modes can handle."""
        self.survey = self._new_survey()
        self._sketch: tuple[_core.Graph, torch.device] | None = None
        """Of the first pass, with no loss and nothing probed, until a backward has been planned."""
        self._other_leaves: list[weakref.ref[torch.Tensor]] = []
        self._large_outputs: dict[str, int] | None = None

    @property
    def latest(self) -> tuple[_core.Plan, _core.Graph] | None:
        if self._sketch is not None and self.loop.latest is None:
            self.loop.latest = self.loop.planner.estimate(*self._sketch), self._sketch[0]
        return self.loop.latest

    def _new_survey(self) -> Survey:
        with modes.without_function_modes():
            self._on_change()
            return Survey(self.loop.model)

    def _census(self) -> _core.Census:
        census = _core.Census(self.loop.model)
        if census.structure == self.survey.structure:
            return census
        self.survey = self._new_survey()
        return _core.Census(self.loop.model)

    def recorder(self, tape: Tape, layer: str, owner: Pass | None = None) -> _core.Recorder:
        owner = owner or (tape.pending or [tape.add_pass()])[-1]
        return _core.Recorder(tape, owner, self.survey.layers, layer, tape.device)

    def begin_call(
        self, tape: Tape | None, batch: list[torch.Tensor], layer: str
    ) -> _core.Recorder:
        """For a call of the model or of a part of it."""
        if tape is not None and not tape.is_resting and tape.is_source_of(batch):
            recorder = self.recorder(tape, layer)
            if tape.is_recording:
                tape.meet(batch, recorder.owner)
            return recorder
        census = self._census()
        is_first = tape is None or not tape.is_open
        if tape is None:
            tape = Tape(self, self.survey.device_for(batch))
        else:
            tape.forget_past()
        tape.is_wrapped = self.loop.note_ddp() or self.survey.has_wrappers
        tape.is_sharded = self.survey.has_shards
        if is_first:
            self._open_step(tape, batch, census)
        owner = tape.add_pass(census.gradient_bytes)
        tape.meet(batch, owner)
        return self.recorder(tape, layer, owner)

    def _open_step(self, tape: Tape, batch: Sequence[torch.Tensor], census: _core.Census) -> None:
        standing = self.survey.standing(self.loop)
        tape.count_residents(census, standing.other_weights, tape.is_sharded)
        tape.batch_shapes = [each.shape for each in batch]
        resident = sum(standing.sizes) + census.gradient_bytes + devices.overhead_bytes(tape.device)
        if fetched := self.loop.fetched_batches():
            resident += fetched * distinct_bytes(batch)
        situation = hash((census.gradient_bytes > 0, census.modes))
        must_record = self.must_record or tape.is_sharded or modes.saved_hooks() is not None
        if not tape.open_step(batch, situation, resident, must_record):
            self._costs.load(tape)

    def end_call(self, recorder: _core.Recorder, outputs: Any) -> None:
        tape, owner, tensors = recorder.tape, recorder.owner, private.tensors_in(outputs)
        tape.hand_over(tensors, owner)
        roots = [each for each in tensors if each.grad_fn is not None]
        tape.end_call(owner, bool(roots))
        if roots and self._large_outputs is None:
            self._large_outputs = _advice.output_sizes(outputs)
            roots = [each for each in roots if each.dim() == 0] or roots
            request = Request([(each.grad_fn, each.output_nr) for each in roots])
            if graph := planning.sketch(self.loop, Walk(tape, request, ())):
                self._sketch = graph, tape.device

    def _surroundings(self, tape: Tape, request: Request, census: _core.Census) -> int:
        """Stands for all that a plan depends on besides the step's calls."""
        standing = self.survey.standing(self.loop)
        leaves = (each() for each in self._other_leaves)
        others = [*standing.other_weights, *(each for each in leaves if each is not None)]
        resident = standing.sizes, standing.step_workspace, self.loop.fetched_batches()
        gradients = census.gradients, planning.gradient_bytes(others)
        asked = request.signature(tape.first_node), len(self._current_passes(tape))
        return hash((resident, gradients, asked))

    @staticmethod
    def _current_passes(tape: Tape) -> list[Pass]:
        return [owner for owner in tape.pending if owner.step == tape.step]

    def plan_backward(self, tape: Tape, request: Request, others: Iterable[Tape]) -> Replay | None:
        """None if there is nothing to plan. A refusal puts buffers and random state back."""
        census = self._census()
        tape.count_residents(census, self.survey.standing(self.loop).other_weights, tape.is_sharded)
        passes, plan = self._current_passes(tape), None
        is_usual = bool(passes) and not (others or request.targets or request.refusal)
        try:
            if is_usual:
                tape.close(self._surroundings(tape, request, census))
                plan = tape.resume()
            if plan is None:
                walk = Walk(tape, request, others)
                is_usual, passes = is_usual and walk.passes == passes, walk.passes
                plan = self._plan_walk(walk, census, is_usual) if passes else None
        except (BudgetError, UnsupportedError):
            for owner in reversed(tape.passes[tape.passes.index(passes[0]) :] if passes else []):
                if owner.undo:
                    owner.restore_buffers()
                    owner.undo.apply()
            tape.abandon()
            raise
        if plan is None:
            return None
        self.loop.latest, self._sketch = (plan, _core.graph_of(plan)), None
        self._on_backward()
        return Replay(tape, passes, plan, request)

    def _plan_walk(self, walk: Walk, census: _core.Census, is_usual: bool) -> _core.Plan | None:
        tape, request = walk.tape, walk.request
        if request.refusal:
            raise UnsupportedError(request.refusal)
        tape.start_recording()
        tape.close(0)
        step = planning.measured(self.loop, walk, self._costs)
        if step is None:
            return None
        own = self.survey.parameter_ids
        self._other_leaves = [weakref.ref(each) for each in step.leaves if id(each) not in own]
        self._costs.store(tape)
        plan = step.plan(self._surroundings(tape, request, census), is_usual)
        for line in _advice.pinned_outputs(self._large_outputs or {}, plan):
            self.loop.planner.say_once(line)
        self._large_outputs = {}
        return plan
