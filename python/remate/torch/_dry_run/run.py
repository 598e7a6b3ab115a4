"""Records a step on the dry device, and hands it over when its backward is to be planned."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.optim import Optimizer

from remate import _core
from remate.torch._compat import modes
from remate.torch._dry_run.device import DryDevice
from remate.torch._dry_run.gpu import GpuForms
from remate.torch._dry_run.hollow import Hollows
from remate.torch._dry_run.stand_ins import StandIns, hollowed, quantise_weights
from remate.torch._measure.calls import tick
from remate.torch._measure.simulation import Simulation, simulating
from remate.torch._memory.loop import Loop
from remate.torch._planning import AMPLE_BYTES, quiet_planner
from remate.torch._tape import module_hooks, planning, scope
from remate.torch._tape.backward import Walk
from remate.torch._tape.costs import Costs
from remate.torch._tape.engine import TapeEngine
from remate.torch._trace.objective import NO_GRADIENT, NO_LOSS, Loss, check_batch, outputs_and_loss

_Result = TypeVar("_Result")


class _JudgedError(Exception):
    """Raised to leave `backward` once the step has been judged, since it need not run."""


class _Engine(TapeEngine, Generic[_Result]):
    def __init__(
        self, loop: Loop, is_exact: bool, costs: Costs, judge: Callable[[planning.Step], _Result]
    ) -> None:
        super().__init__(loop, is_exact=is_exact)
        self._costs, self._large_outputs, self._judge = costs, {}, judge
        self.verdicts: list[_Result] = []
        self.may_run_backward = True

    def _plan_step(
        self, step: planning.Step, surroundings: int, is_usual: bool, walk: Walk
    ) -> _core.Plan:
        """Judges the step, unless a custom Function's backward must first run to show its cost."""
        if walk.guesses and self.may_run_backward:
            self.loop.planner = quiet_planner(AMPLE_BYTES)
            return step.plan(surroundings, False)
        self.verdicts.append(self._judge(step))
        raise _JudgedError


@dataclass(frozen=True)
class DryRun:
    """A model and its optimizer, whose tensors are hollow while the dry run lasts."""

    model: torch.nn.Module
    optimizer: Optimizer
    stand_ins: StandIns
    is_gpu: bool
    costs: Costs

    def outside(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Calls `function` with the real kernels, as for making a batch."""
        with modes.suspended(keeps_bottom=False):
            return function(*args)

    def judge(
        self,
        loss: Loss,
        batch: tuple[Any, Any],
        budget: int | float | str,
        is_exact: bool,
        judge: Callable[[planning.Step], _Result],
    ) -> _Result:
        """Records a step and returns what `judge` makes of it. `budget` decides the tiling."""
        for may_run_backward in (True, False):
            loop = Loop([self.model], quiet_planner(budget), self.optimizer, 0)
            loop.stepping.stop_seeking()
            engine = _Engine(loop, is_exact, self.costs, judge)
            engine.may_run_backward = may_run_backward
            self._step(engine, loss, batch)
            if engine.verdicts:
                return engine.verdicts.pop()
        raise ValueError(NO_GRADIENT)

    def _step(self, engine: TapeEngine, loss: Loss, batch: tuple[Any, Any]) -> None:
        def forward(*args: Any, **kwargs: Any) -> torch.Tensor | None:
            return outputs_and_loss(self.model, loss, args, kwargs)[1]

        check_batch(loss, *batch)
        args, kwargs = self.outside(self.stand_ins.batch, batch)
        try:
            with torch.enable_grad(), GpuForms() if self.is_gpu else contextlib.nullcontext():
                value = module_hooks.record_call(engine, forward, args, kwargs)
            if value is None or not value.requires_grad:
                raise ValueError(NO_LOSS if value is None else NO_GRADIENT)
            with contextlib.suppress(_JudgedError):
                value.backward()
        finally:
            scope.abandon_tapes_of(engine)
            self.model.zero_grad()


@contextlib.contextmanager
def dry_run(
    model: torch.nn.Module, optimizer: Optimizer | str, target: torch.device
) -> Iterator[DryRun]:
    """Makes the model hollow. It leaves the model, optimizer and random state as they were."""
    tick(target)  # measure and cache the tick now, on the real clock
    hollows, simulation, is_gpu = Hollows(), Simulation(target), target.type == "cuda"
    stand_ins, device = StandIns(hollows), DryDevice(simulation, hollows)
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            torch.device("cpu")
            if torch.get_default_device().type != "cpu"
            else contextlib.nullcontext()
        )
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(hollowed(model, stand_ins))
        stack.enter_context(simulating(simulation))
        stack.callback(_core.leave_heap_alone, _core.leave_heap_alone(True))
        stack.enter_context(modes.at_bottom(device))
        quantise_weights(model)
        with modes.suspended(keeps_bottom=False):
            stepping = stand_ins.optimizer(optimizer, model, is_gpu)
        yield DryRun(model, stepping, stand_ins, is_gpu, Costs(is_real=False))
