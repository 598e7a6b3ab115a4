"""Opens a limited model's steps, and finds each one's plan when its backward is called."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from remate import _core
from remate._errors import BudgetError, UnsupportedError
from remate.torch import _advice
from remate.torch._compat import modes, private
from remate.torch._memory import devices
from remate.torch._memory.loop import Loop
from remate.torch._planning import distinct_bytes
from remate.torch._tape import native, planning, teachers
from remate.torch._tape.backward import Walk
from remate.torch._tape.costs import Costs
from remate.torch._tape.replay import FirstReplay, Replay
from remate.torch._tape.request import Request
from remate.torch._tape.rows.splitter import Splitter
from remate.torch._tape.survey import Standing, Survey
from remate.torch._tape.tally import Tally
from remate.torch._tape.tape import Pass, Tape

_COPIES_IN_A_TRIAL, _MOST_PEAKS = 8, 256


@contextlib.contextmanager
def _refusing_cleanly(tape: Tape, passes: Callable[[], list[Pass]]) -> Iterator[None]:
    try:
        yield
    except (BudgetError, UnsupportedError):
        tape.take_back(passes())
        raise


class TapeEngine:
    def __init__(
        self,
        loop: Loop,
        on_change: Callable[[], None] = lambda: None,
        on_backward: Callable[[], None] = lambda: None,
        *,
        is_exact: bool = True,
    ) -> None:
        """`on_change` is called when the model changes, and `on_backward` once it has a plan."""
        self.loop, self._on_change, self._on_backward = loop, on_change, on_backward
        self.experience, self._costs = _core.Experience(), Costs()
        self.experience.set_offloader(loop.offload.offloader if loop.offload else None)
        self.teachers = teachers.Teachers()
        self.splitter = Splitter(is_exact, native.thread)
        self._peaks: dict[Any, int] = {}
        self.must_record = False
        """Whether the model does something that needs recording even if all activations fit."""
        self.survey = self._new_survey()
        self._sketch: tuple[_core.Graph, torch.device] | None = None
        """The first pass's graph, without loss or probes, for `latest` before any backward."""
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
        self, tape: Tape | None, batch: list[torch.Tensor], module: torch.nn.Module | None
    ) -> _core.Recorder:
        """Returns the recorder for a call of `module`, or of a plain function if that is None."""
        layer = "loss" if module is None else ""
        if tape is not None and not tape.is_resting and tape.is_source_of(batch):
            tape.is_wrapped |= self.loop.is_group and self.loop.note_ddp()
            recorder = self.recorder(tape, layer)
            if tape.is_recording:
                tape.meet(batch, recorder.owner)
            return recorder
        census = self._census()
        is_first = tape is None or not tape.is_open
        if tape is None:
            tape = Tape(self, self.survey.device_for(batch))
        else:
            # In a GAN the step goes on from the generator's graph after the critic's backward.
            if tape.is_resting and tape.has_history_of(batch) and tape.has_saved:
                tape.is_resting = is_first = False
                tape.note_gradients(census.gradient_bytes)
            tape.forget_past()
        tape.is_wrapped = self.loop.note_ddp() or self.survey.has_wrappers
        tape.is_sharded = self.survey.has_shards
        if is_first:
            self._open_step(tape, batch, census, id(module))
        owner = tape.add_pass(census.gradient_bytes)
        tape.meet(batch, owner)
        return self.recorder(tape, layer, owner)

    def _open_step(
        self, tape: Tape, batch: Sequence[torch.Tensor], census: _core.Census, entry: int
    ) -> None:
        loop = self.loop
        loop.begin_step(tape.device)
        standing = self._count_residents(tape, census)
        tape.batch_shapes = [each.shape for each in batch]
        resident = sum(standing.sizes) + devices.overhead_bytes(tape.device)
        if loop.fetched.count:
            resident += loop.fetched.bytes(distinct_bytes(batch))
        weight_bytes = standing.sizes[0]
        if loop.offload is not None:  # the core counts the movable tensors itself
            loop.refresh_offload(tape.device)
            resident -= loop.offload.resident_bytes
            weight_bytes -= loop.offload.inventory.weight_bytes
        budget = loop.planner.known_budget(tape.device, weight_bytes)
        self.splitter.open_step(self.survey.widths, budget, resident + self.survey.trained_bytes)
        resident += self.splitter.read_bytes
        situation = hash((entry, census.gradients, census.modes))
        must_record = self.must_record or tape.is_sharded or modes.saved_hooks() is not None
        sizes = budget, resident, census.gradient_bytes
        # Accumulation may hold earlier batches, but a trainer's are in `resident` already.
        accumulates = loop.is_accumulating(census.gradient_bytes) and not loop.fetched.count
        if not tape.open_step(batch, situation, *sizes, must_record, accumulates):
            self._costs.load(tape)

    def _count_residents(self, tape: Tape, census: _core.Census) -> Standing:
        standing = self.survey.standing(self.loop)
        tape.count_residents(census, standing.other_weights, tape.is_sharded)
        return standing

    def peak_of(self, tape: Tape, function: Callable[..., Any], args: Any, kwargs: Any) -> int:
        """Finds by a trial run the peak of a call that has no effects but cannot be recorded."""
        tensors = private.tensors_in((args, kwargs))
        key = function, *((each.shape, each.dtype) for each in tensors)
        if key not in self._peaks:
            tape.make_room(_COPIES_IN_A_TRIAL * distinct_bytes(tensors))
            tally = Tally(self, tape.device)
            try:
                tally.start(is_exact=False)
                with torch.no_grad():
                    function(*args, **kwargs | ({"out": None} if "out" in kwargs else {}))
            finally:
                tally.stop()
            self._peaks = dict([*self._peaks.items()][-_MOST_PEAKS:]) | {key: tally.peak_bytes}
        return self._peaks[key]

    def end_call(self, recorder: _core.Recorder, outputs: Any) -> None:
        tape, owner, tensors = recorder.tape, recorder.owner, private.tensors_in(outputs)
        tape.hand_over(tensors, owner)
        roots = [each for each in tensors if each.grad_fn is not None]
        tape.end_call(owner, bool(roots))
        if roots and self._large_outputs is None:
            self._large_outputs = _advice.output_sizes(outputs)
            roots = [each for each in roots if each.dim() == 0] or roots
            request = Request([(each.grad_fn, each.output_nr) for each in roots])
            walk = Walk(tape, request, ())
            if step := planning.describe(self.loop, walk, walk.passes, None):
                self._sketch = step.sketch(), tape.device

    def _surroundings(
        self, tape: Tape, request: Request, census: _core.Census, standing: Standing
    ) -> int:
        """Hashes everything that a plan depends on besides the step's calls."""
        leaves = (each() for each in self._other_leaves)
        others = [*standing.other_weights, *(each for each in leaves if each is not None)]
        batches = self.loop.fetched, tape.count_earlier_steps(), self.teachers.peak_bytes
        outputs = self.splitter.read_bytes, self.splitter.dropped_bytes > 0
        movables = self.loop.offload and self.loop.offload.generation
        resident = standing.sizes, standing.step_workspace, batches, outputs, movables
        gradients = census.gradients, planning.gradient_bytes(others)
        return hash((resident, gradients, request.signature(tape.first_node)))

    def plan_backward(self, tape: Tape, request: Request, others: Iterable[Tape]) -> Replay | None:
        """Plans a backward that involves the tape. A refusal restores buffers and random state."""
        census, side_calls = self._census(), self.teachers.take(self, tape)
        if tape.is_recording:
            standing = self._count_residents(tape, census)
        else:
            standing = self.survey.standing(self.loop)
        passes, replay = tape.passes_of_step, None
        is_usual = bool(passes) and not (others or request.refusal)
        with _refusing_cleanly(tape, lambda: passes):
            if is_usual:
                tape.close(self._surroundings(tape, request, census, standing))
                if plan := tape.resume():
                    replay = Replay(tape, passes, plan, request)
            if replay is None and (walk := Walk(tape, request, others)).passes:
                is_usual &= all(each.step == tape.step for each in walk.passes)
                passes = [each for each in tape.passes if each in passes or each in walk.passes]
                teachers.adopt(side_calls, tape, walk.passes)
                replay = self._plan_walk(walk, passes, census, is_usual)
        if replay is not None:
            self._adopt(replay.plan)
        return replay

    def _adopt(self, plan: _core.Plan) -> None:
        self.loop.latest, self._sketch = (plan, _core.graph_of(plan)), None
        self._on_backward()

    def _plan_walk(
        self, walk: Walk, passes: list[Pass], census: _core.Census, is_usual: bool
    ) -> Replay | None:
        tape, request = walk.tape, walk.request
        if request.refusal:
            raise UnsupportedError(request.refusal)
        self._count_residents(tape, census)
        tape.start_recording()
        tape.note_peak(max(self.teachers.peak_bytes, self.loop.fetched.refill_bytes))
        tape.close(0)
        step = planning.describe(self.loop, walk, passes, self._costs)
        if step is None:
            return None
        own = self.survey.parameter_ids
        self._other_leaves = [weakref.ref(each) for each in step.leaves if id(each) not in own]
        self._costs.store(tape)
        surroundings = self._surroundings(tape, request, census, self.survey.standing(self.loop))
        plan = self._plan_step(step, surroundings, is_usual, walk)
        if walk.guesses:
            return FirstReplay(step, passes, plan, walk, self._costs)
        self.loop.planner.show(plan)
        for line in _advice.pinned_outputs(self._large_outputs or {}, plan):
            self.loop.planner.say_once(line)
        self._large_outputs = {}
        return Replay(tape, passes, plan, request)

    def _plan_step(
        self, step: planning.Step, surroundings: int, is_usual: bool, walk: Walk
    ) -> _core.Plan:
        try:
            return step.plan(surroundings, is_usual and not walk.guesses, walk.has_erratic_node)
        except BudgetError as error:
            refusal = _advice.suggest_offload(error, step.smallest_with_offload(), step.tape.device)
            if self.splitter.is_exact and self.splitter.saved_bytes:
                refusal = _advice.suggest_inexact(refusal)
            raise refusal from None

    def check_recorded(self, tape: Tape) -> None:
        """Checks the budget after `backward(create_graph=True)`, which may be the step's last."""
        passes = tape.passes_of_step
        with _refusing_cleanly(tape, lambda: passes):
            tape.start_recording()
            if step := planning.describe(self.loop, Walk(tape, Request([]), ()), passes, None):
                self._adopt(step.find_plan(step.sketch()))
