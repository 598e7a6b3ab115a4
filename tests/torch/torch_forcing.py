"""Makes the smallest plan recompute any calls, however small their tensors, and compares by bytes.

    weights -> the calls -> results -> product with `scale` -> total -> ballast -> loss

The ballast is far larger than the rest, so the smallest plan holds nothing else while it exists.
Backward needs the results after that, for the gradient of `scale`, which shows their every bit.
"""

import copy
import random

import numpy
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import remate.torch
from torch_models import DEVICE

ENTRY_POINTS = ("compile_step", "limit_memory")
_LEAST_BALLAST = 2**18
_STEPS = 2  # a first step may be run in another way than the later ones


def _as_row(tensor):
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1)


def _rows(results):
    if isinstance(results, torch.Tensor):
        return [_as_row(results)]
    if isinstance(results, (tuple, list)):
        return [row for each in results for row in _rows(each)]
    return []


def _copy_of(model):
    """PyTorch cannot copy a lazy layer's buffers."""
    lazy = [each for each in model.buffers() if nn.parameter.is_lazy(each)]
    return copy.deepcopy(model, {id(each): type(each)(device=each.device) for each in lazy})


def _seed():
    for seed in (torch.manual_seed, numpy.random.seed, random.seed):
        seed(1)


class Forced(nn.Module):
    """`calls` is a module that takes nothing, and returns tensors or nested lists of them."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        count = sum(map(len, _rows(_copy_of(calls)())))
        self.scale = nn.Parameter(torch.rand(count, device=DEVICE) + 0.5)
        self.ballast = max(_LEAST_BALLAST, 2 ** min(64 * count, 2**21 + 4 * count).bit_length())

    def forward(self):
        total = (torch.cat(_rows(self.calls())) * self.scale).sum()
        # It is a constant, but a plan cannot know that, and start backward before `total` exists.
        share = (total.detach().isnan() * 0 + 1) / self.ballast
        return (total.expand(self.ballast) * share).sum()


def _bytes_of(tensor):
    dense = tensor.detach().to_dense().cpu().resolve_conj()
    flat = dense.reshape(-1).clone(memory_format=torch.contiguous_format)
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).numpy().tobytes()


def _random_states():
    states = {"torch": torch.get_rng_state()}
    if DEVICE == "cuda":
        states["cuda"] = torch.cuda.get_rng_state()
    _, keys, position, *_ = numpy.random.get_state()
    states["numpy"] = torch.tensor([*keys.tolist(), position])
    states["random"] = torch.tensor(random.getstate()[1])
    return states


class Run:
    """Trains a copy of a model, plainly or through an entry point, and keeps what it changed."""

    def __init__(self, model, entry_point=None, **options):
        self._model = _copy_of(model)
        # The first momentum is a copy of the gradient, which `compile_step` does not leave behind.
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0, momentum=0.5)
        self.planned, train = None, self._loop_step
        options = {"budget": "min", "verbose": 0, **options}
        if entry_point == "compile_step":
            self.planned = remate.torch.compile_step(self._model, None, self._optimizer, **options)
            train = self.planned
        elif entry_point == "limit_memory":
            options["optimizer"] = self._optimizer
            self.planned = remate.torch.limit_memory(self._model, **options)
        self.tensors = {}
        _seed()
        try:
            for number in range(_STEPS):
                found = self._results_of(train)
                self.tensors |= {f"{name} in step {number}": found[name] for name in found}
        finally:
            if entry_point == "limit_memory":
                self.planned.remove()

    def _loop_step(self):
        loss = self._model()
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss

    def _results_of(self, train):
        weights = dict(self._model.named_parameters())
        ready = [each for each in weights.values() if not nn.parameter.is_lazy(each)]
        before = [each.detach().clone() for each in ready]
        found = {"loss": train(), **self._model.state_dict(), **_random_states()}
        for name, weight in weights.items():
            for gradient in tree_leaves(self._optimizer.state.pop(weight, {})):
                found[f"{name}.grad"] = gradient
        found = {name: tensor.detach().clone() for name, tensor in found.items()}
        for weight, earlier in zip(ready, before, strict=True):
            weight.detach().copy_(earlier)  # zero times an infinite gradient has made it NaN
        return found

    @property
    def is_traced(self):
        return self.planned._tape is None

    def differences_from(self, other):
        ours, theirs = (
            {name: _bytes_of(tensor) for name, tensor in run.tensors.items()}
            for run in (self, other)
        )
        return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
