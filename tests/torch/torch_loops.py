"""Trains any models under any loop, plainly and within a budget, and compares the two."""

import copy
import gc
from unittest import mock

import numpy
import torch

from remate.torch import limit_memory, measure
from remate.torch._tape.backward import Walk
from torch_checks import differences, on_device, size_of
from torch_models import DEVICE

STEPS = 4


def descend(loss):
    """The usual step on `loss(*models, *batch)`."""

    def step(models, optimizers, *batch):
        loss(*models, *batch).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


class Training:
    """Each model that learns gets an optimizer of its own."""

    def __init__(self, models, batch, step, optimizer):
        self.models = [copy.deepcopy(model).to(DEVICE) for model in models]
        weights = [[each for each in own.parameters() if each.requires_grad] for own in self.models]
        self.optimizers = [optimizer(own) for own in weights if own]
        self._batch, self._step = on_device(batch), step
        self.limit, self.peak, self.walks = None, 0, []

    @property
    def budget_bytes(self):
        """A plan that is reused has the budget of its day, and a relative one may have grown."""
        return self.limit._loop.planner.known_budget(torch.device(DEVICE), 0)

    def _step_once(self):
        self._step(self.models, self.optimizers, *self._batch)

    def state(self):
        state = {"random": torch.get_rng_state(), "NumPy": torch.tensor(numpy.random.rand())}
        for number, model in enumerate(self.models):
            state |= {f"{number}.{name}": each for name, each in model.state_dict().items()}
        return state

    def _held_bytes(self):
        weights = [[*model.parameters(), *model.buffers()] for model in self.models]
        stepping = [*self.optimizers, *(getattr(each, "inner", each) for each in self.optimizers)]
        gradients = [each.grad for own in weights for each in own]
        return size_of(weights, gradients, self._batch, [[*e.state.values()] for e in stepping])

    def _counting(self, function):
        def counted(*args):
            self.walks[-1] += 1
            return function(*args)

        return counted

    def run(self, is_within_budget=False):
        torch.manual_seed(1)
        numpy.random.seed(1)
        for _ in range(STEPS):
            gc.collect(1)
            self.walks.append(0)
            with mock.patch.object(Walk, "stages", self._counting(Walk.stages)):
                peak = self._held_bytes() + measure(self._step_once).added_bytes
            self.peak = max(self.peak, peak)
            assert not is_within_budget or peak <= self.budget_bytes
        self.result = {name: each.clone() for name, each in self.state().items()}
        return self

    def count_tanh(self):
        """How often that kernel runs in one more step. Its gradient has a kernel of its own."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            self._step_once()
        # A call that is recorded shows twice, one inside the other.
        calls = [each for each in profile.events() if each.name == "aten::tanh"]
        return len(calls) - sum(any(map(calls.__contains__, _above(each))) for each in calls)


def _above(event):
    while event := event.cpu_parent:
        yield event


def compare(
    models,
    batch,
    step,
    budget,
    *,
    optimizer=torch.optim.AdamW,
    is_given=False,
    is_within_budget=True,
    limited=slice(None),
):
    """`step(models, optimizers, *batch)` trains. The budget may be a function of the plain run."""
    plain, ours = (Training(models, batch, step, optimizer) for _ in range(2))
    plain.run()
    budget = budget(plain) if callable(budget) else budget
    given = {"optimizer": ours.optimizers[0]} if is_given else {}
    ours.limit = limit_memory(ours.models[limited], budget, verbose=0, **given)
    ours.run(is_within_budget)
    assert differences(ours.result, plain.result) == []
    return plain, ours
