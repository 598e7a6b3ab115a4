"""Estimates whether a step will fit a budget, without allocating its tensors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from remate import _core
from remate._errors import BudgetError
from remate._progress import Progress
from remate.torch._dry_run.run import DryRun, dry_run
from remate.torch._measure.calls import tick
from remate.torch._memory import devices
from remate.torch._memory.offload.movables import take_inventory
from remate.torch._memory.offload.offload import Where
from remate.torch._planning import AMPLE_BYTES, quiet_planner
from remate.torch._tape import planning
from remate.torch._trace.objective import Loss, check_arguments

Budget = int | float | str
Batch = tuple[Any, Any]
# The assumed speeds of PCIe 4 and of an NVMe disk, in bytes a second.
_HOST_BANDWIDTH = _core.Bandwidth(2e10, 2e10, 2e10, 5e-6)
_DISK_BANDWIDTH = _core.Bandwidth(2e9, 1e9, 1e11, 6e-5)


def target_of(model: torch.nn.Module, device: torch.device | str | None) -> torch.device:
    if device is None:
        device = devices.training_device(model.parameters())
        if device.type == "meta":
            device = "cuda" if torch.cuda.is_available() else "cpu"
    target = torch.device(device)
    if target.type not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu" or "cuda", not {str(device)!r}')
    return target


def resolved(budget: Budget, target: torch.device) -> Budget:
    """Checks the budget and turns "auto" into bytes, from the free memory before the dry run."""
    quiet_planner(budget)
    if str(budget).strip().lower() != "auto":
        return budget
    if target.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("this machine has no GPU whose free memory could be read: give a budget")
    return _core.automatic_budget(devices.free_bytes(target))


@dataclasses.dataclass(frozen=True)
class Estimator:
    run: DryRun
    loss: Loss
    target: torch.device
    is_exact: bool
    offload: Where | None

    def _plan(self, step: planning.Step, budget: Budget) -> _core.Plan:
        loop = step.loop
        if self.offload is not None and budget != AMPLE_BYTES:
            device, trained = step.tape.device, loop.trained_weights()
            found = take_inventory(
                loop.model, device, loop.stepping, trained, tick(device), is_supposed=True
            )
            found.core.bandwidth = _HOST_BANDWIDTH if self.offload == "cpu" else _DISK_BANDWIDTH
            source, forward = step.with_movables(found.core)
            step = dataclasses.replace(step, source=source, forward=forward)
        loop.planner = quiet_planner(budget)
        return step.plan(0, False)

    def _judge(self, batch: Batch, budget: Budget, judge: Callable[[planning.Step], Any]) -> Any:
        return self.run.judge(self.loss, batch, budget, self.is_exact, judge)

    def smallest_budget(self, batch: Batch) -> int:
        return int(self._judge(batch, "min", lambda step: self._plan(step, "min")).budget_bytes)

    def _plan_within(self, step: planning.Step, budget: int) -> _core.Plan | None:
        try:
            return self._plan(step, budget)
        except BudgetError:
            return None

    def estimate(self, batch: Batch, budget: Budget, progress: Progress) -> _core.Estimate:
        """Plans at "min", at `budget` and plainly, recording again only if the tiling differs."""

        def judge_plain(step: planning.Step) -> _core.Plan:
            return self._plan(step, AMPLE_BYTES)

        def judge(step: planning.Step) -> Any:
            progress.stage = "looking for the smallest budget"
            smallest = self._plan(step, "min")
            is_split = step.tape.engine.splitter.is_splitting
            plain = None if is_split else judge_plain(step)
            progress.stage = "planning for the budget"
            size = _core.budget_bytes(
                budget, (plain or smallest).plain_peak_bytes, smallest.budget_bytes
            )
            is_alike = (
                not is_split
                or size < smallest.budget_bytes
                or (self.is_exact and size < smallest.plain_peak_bytes)
            )
            if size == smallest.budget_bytes:
                return smallest, plain, size, [smallest]
            return smallest, plain, size, [self._plan_within(step, size)] if is_alike else []

        smallest, plain, size, planned = self._judge(batch, "min", judge)
        if not planned:
            planned = [self._judge(batch, size, functools.partial(self._plan_within, budget=size))]
        if plain is None:
            progress.stage = "recording the plain step"
            plain = self._judge(batch, AMPLE_BYTES, judge_plain)
        return _core.Estimate(str(self.target), size, plain, smallest, planned[0])


def check_offload(offload: object, target: torch.device) -> None:
    if offload == "cpu" and target.type != "cuda":
        raise ValueError('offload="cpu" is for device="cuda". On the CPU, give a folder')


def estimate(
    model: torch.nn.Module,
    loss: Loss,
    *args: Any,
    budget: Budget = "auto",
    optimizer: Optimizer | str = "AdamW",
    exact: bool = True,
    offload: Where | None = None,
    device: torch.device | str | None = None,
    **batch: Any,
) -> _core.Estimate:
    """Say whether `limit_memory` would fit a training step in `budget`, without taking the memory.

    Args:
        model: It may be on the meta device, and is left as it was.
        loss: Called as `loss(predictions, y)`, with the last of `args` as `y`. With None the model
            returns its own loss.
        *args, **batch: The largest batch. Real tensors, such as a mask, keep their values.
        budget, optimizer, exact, offload: As for `limit_memory`. No folder is touched.
        device: "cpu" or "cuda", which need not exist here. By default it is the model's, and for a
            meta model a GPU if there is one.

    Raises:
        UnsupportedError: For what `limit_memory` refuses, and for an op with no meta kernel that is
            too large to run.

    Example:
        >>> found = remate.torch.estimate(model, loss, x, y, budget="24GiB", device="cuda")
        >>> found.fits, found.smallest_budget
    """
    check_arguments(model, loss)
    target = target_of(model, device)
    check_offload(offload, target)
    budget = resolved(budget, target)
    with Progress("recording the step") as progress, dry_run(model, optimizer, target) as run:
        return Estimator(run, loss, target, exact, offload).estimate(
            (args, batch), budget, progress
        )
