"""Checks a step against the allocator and against eager PyTorch."""

import ctypes
import functools
import gc
import hashlib
from collections.abc import Callable
from typing import Any

import torch

from remate import _core
from remate._checking import StepCheck, Train, check
from remate._measurement import Measurement
from remate.torch._compat import private
from remate.torch._measure import meter
from remate.torch._memory import devices, optimizers, snapshot
from remate.torch._planning import distinct_bytes
from remate.torch._step import Step, compile_step
from remate.torch._trace.objective import forward
from remate.torch._trace.update import in_model_order


class _Trial:
    def __init__(self, step: Step, batch: Any, restore: Callable[[], None]) -> None:
        self._step, self._batch, self._restore = step, batch, restore
        self._model, self._optimizer = step._model, step._optimizer
        self._device = devices.training_device(self._model.parameters())

    def _on_batch(self, function: Callable[..., Any]) -> Train:
        """Each step gets a copy, since a model may change its input in place."""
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

    def measure(self, function: Callable[[], object]) -> Measurement:
        gc.collect()  # or garbage freed during the step would hide part of its peak
        return meter.measure(function, device=self._device)

    def held_bytes(self) -> int:
        state = snapshot.named_tensors(self._model, self._optimizer)
        return distinct_bytes(private.tensors_in((state, self._batch)))

    def free_bytes(self) -> int:
        return devices.free_bytes(self._device)

    def digest(self, tensor: torch.Tensor) -> bytes:
        dense = tensor.detach().cpu().contiguous()
        return hashlib.sha256(
            (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
        ).digest()

    def tensors(self) -> dict[str, torch.Tensor]:
        generators = enumerate(snapshot.generators(self._model))
        states = {f"random state {number}": each.get_state() for number, each in generators}
        return snapshot.named_tensors(self._model, self._optimizer) | states

    def restore(self) -> None:
        self._restore()


def check_step(step: Step, *args: Any, **kwargs: Any) -> StepCheck:
    """Check the three promises for a step from `compile_step`, on a batch that it takes.

    It trains two steps as planned and two eagerly, and then puts the model, the optimizer and the
    random state back as they were.
    """
    if not isinstance(step, Step):
        raise TypeError(f"check_step takes a step from compile_step, not {type(step).__name__}")
    with snapshot.preserved(step._model, step._optimizer) as restore:
        return check(_Trial(step, (args, kwargs), restore))
