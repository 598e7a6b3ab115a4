"""The GPU's way of offloading, by copies and swapped pointers, with the CPU in a GPU's place."""

from unittest import mock

import pytest
import torch

from remate import _core
from remate.torch import limit_memory
from remate.torch._memory.offload import cuda, offload
from remate.torch._memory.offload.place import Place
from torch_checks import differences, size_of
from torch_loops import descend
from torch_offload import OffloadedTraining, classify, needs_offload, wide_perceptron

pytestmark = needs_offload


class InstantCopies(cuda.HostMemory):
    def __init__(self, device, file):
        Place.__init__(self, device, file)
        self.loads = self.stores = None
        self.overlaps_weights = True

    def copy(self, _stream, target, source):
        return target.copy_(source).numel()

    def measure_bandwidth(self, _size):
        return _core.Bandwidth(1e9, 1e9, 1e9, 0)


def with_update_in_hooks(models, _optimizers, *batch):
    def update(weight):
        weight.data.add_(weight.grad, alpha=-0.1)
        weight.grad = None

    hooks = [each.register_post_accumulate_grad_hook(update) for each in models[0].parameters()]
    classify(*models, *batch).backward()
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize("step", [descend(classify), with_update_in_hooks])
def test_results_are_equal_and_the_budget_holds(step, tmp_path, monkeypatch):
    monkeypatch.setattr(offload, "MappedFile", InstantCopies)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: mock.Mock())
    model, batch = wide_perceptron(rows=128)
    plain, ours = (OffloadedTraining([model], batch, step, torch.optim.AdamW) for _ in range(2))
    limit = ours.limit = limit_memory(ours.models, "5MiB", offload=tmp_path, verbose=0)
    away_bytes = limit._loop.offload.away_bytes
    ours._held_bytes = lambda: size_of(ours.residents(), batch) - away_bytes()
    assert differences(ours.run(is_within_budget=True).result, plain.run().result) == []
    assert limit.plan.loaded_bytes > 0
    limit.remove()
    assert differences(ours.run().result, plain.run().result) == []
