"""Checks a step against the allocator and against eager PyTorch."""

import ctypes
import functools
import gc
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from remate import _core
from remate._checking import StepCheck, Train, check
from remate._measurement import Measurement
from remate.torch._compat import private
from remate.torch._limit import Limit, limit_memory
from remate.torch._measure import meter
from remate.torch._memory import devices, optimizers, snapshot
from remate.torch._memory.loop import Models
from remate.torch._memory.offload.offload import Offload
from remate.torch._planning import distinct_bytes
from remate.torch._step import Step, compile_step
from remate.torch._tape import module_hooks
from remate.torch._trace.objective import forward
from remate.torch._trace.update import in_model_order


class _Trial:
    """The part of a `Trial` that is the same for `compile_step` and `limit_memory`."""

    def __init__(
        self, model: torch.nn.Module, stepping: Sequence[Optimizer], restore: Callable[[], None]
    ) -> None:
        self._model, self._stepping, self._restore = model, stepping, restore
        self.offload: Offload | None = None
        self._device = devices.training_device(model.parameters())

    def measure(self, function: Callable[[], object]) -> Measurement:
        gc.collect()  # or garbage freed during the step would hide part of its peak
        return meter.measure(function, device=self._device)

    def held_bytes(self) -> int:
        state = snapshot.named_tensors(self._model, *self._stepping).values()
        gradients = [each.grad for each in state if each.is_leaf and each.grad is not None]
        away = self.offload.away_bytes() if self.offload else 0
        return distinct_bytes([*state, *gradients]) + self.batch_bytes() - away

    def batch_bytes(self) -> int:
        raise NotImplementedError

    def free_bytes(self) -> int:
        return devices.free_bytes(self._device)

    def digest(self, tensor: object) -> bytes:
        """Hashes a tensor's bytes. It takes any object, since a user's step may return anything."""
        if not isinstance(tensor, torch.Tensor):
            return repr(tensor).encode() if isinstance(tensor, float) else b""
        dense = tensor.detach().cpu().contiguous()
        return hashlib.sha256(
            (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
        ).digest()

    def tensors(self) -> dict[str, torch.Tensor]:
        generators = enumerate(snapshot.generators(self._model))
        states = {f"random state {number}": each.get_state() for number, each in generators}
        return snapshot.named_tensors(self._model, *self._stepping) | states

    def restore(self) -> None:
        self._restore()


class _LimitTrial(_Trial):
    def __init__(self, limit: Limit, train: Train, *common: Any) -> None:
        super().__init__(*common)
        self._limit, self._train, self.offload = limit, train, limit._loop.offload

    def planned(self) -> Train:
        return self._train

    def plain(self) -> Train:
        return self._limit._lifted()(self._train)

    def with_budget(self, budget: str) -> Train:
        def train() -> Any:
            with self._limit._lifted():
                other = limit_memory(self._limit._members, budget, verbose=0)
                try:
                    return self._train()
                finally:
                    other.remove()

        return train

    def plan(self) -> _core.Plan:
        if self._limit.plan is None:
            raise ValueError("the function given to check_step did not train the limited model")
        return self._limit.plan

    def batch_bytes(self) -> int:
        """The latest step's inputs that still exist. A batch made in each step is measured."""
        return self._limit._enforcer.engine.experience.batch_bytes


class _StepTrial(_Trial):
    def __init__(self, step: Step, batch: Any, restore: Callable[[], None]) -> None:
        super().__init__(step._model, [step._optimizer], restore)
        self._step, self._batch, self._optimizer = step, batch, step._optimizer
        self.offload = step._offload

    def _on_batch(self, function: Callable[..., Any]) -> Train:
        """Binds `function` to a copy of the batch, since a model may change its input in place."""
        args, kwargs = private.tree_map_only(
            torch.Tensor,
            lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad),
            self._batch,
        )
        self._model.zero_grad()
        return functools.partial(function, *args, **kwargs)

    def planned(self) -> Train:
        return self._on_batch(functools.partial(self._step, predictions=False))

    def plain(self) -> Train:
        return self._on_batch(self._train_eagerly)

    def _train_eagerly(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        step, optimizer = self._step, self._optimizer
        optimizer.zero_grad()
        with torch.enable_grad():
            _, loss = forward(self._model, step._loss, False, args, kwargs)
        assert loss is not None
        with private.below_autograd():
            stepped = [each for each in optimizers.parameters_of(optimizer) if each.requires_grad]
            loss.backward(inputs=stepped)
            if step._max_grad_norm is not None:
                ordered = in_model_order(stepped, self._model)
                torch.nn.utils.clip_grad_norm_(ordered, step._max_grad_norm)
            optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def with_budget(self, budget: str) -> Train:
        twin = compile_step(self._model, self._step._loss, self._optimizer, budget, verbose=0)
        twin._planner.prober = self._step._planner.prober
        return self._on_batch(twin)

    def plan(self) -> _core.Plan:
        assert self._step.plan is not None
        return self._step.plan

    def batch_bytes(self) -> int:
        return distinct_bytes(private.tensors_in(self._batch))


def _check_limit(limit: Limit, run_one_step: Train) -> StepCheck:
    loop = limit._loop
    if module_hooks.limit_of(limit._members[0]) is not limit._enforcer:
        raise ValueError("the limit given to check_step has been removed or replaced")
    loop.stepping.seek(loop.model.parameters())
    stepping = [each for own in loop.stepping.living for each in (own, *optimizers.inside(own))]
    everything = Models([*loop.members, *loop.teachers]) if loop.teachers else loop.model
    with snapshot.preserved(everything, *stepping) as restore:
        return check(_LimitTrial(limit, run_one_step, everything, stepping, restore))


def check_step(step: Step | Limit, *args: Any, **kwargs: Any) -> StepCheck:
    """Check the three promises, for either entry point.

    It trains two steps as planned and two eagerly, and then puts the model, the optimizer and the
    random state back as they were.

    Args:
        step: A step from `compile_step`, or a limit from `limit_memory`.
        *args, **kwargs: A batch for the step. After a limit, one function that trains on the same
            batch each time, and may return its loss.

    Returns:
        The findings, which are true only if all three promises were seen to hold.

    Raises:
        BudgetError: If the step does not fit its own budget.
        TypeError: If the arguments have neither form.

    Example:
        >>> step = remate.torch.compile_step(model, loss, optimizer, "8GiB")
        >>> assert remate.torch.check_step(step, x, y)
    """
    if isinstance(step, Limit):
        if kwargs or len(args) != 1 or not callable(args[0]):
            raise TypeError("after a Limit, check_step takes a function that runs one step")
        return _check_limit(step, args[0])
    if not isinstance(step, Step):
        raise TypeError(
            f"check_step takes a step from compile_step or a Limit, not {type(step).__name__}"
        )
    with snapshot.preserved(step._model, step._optimizer) as restore:
        return check(_StepTrial(step, (args, kwargs), restore))
