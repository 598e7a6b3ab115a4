"""A step that repeats an earlier one reuses its plan, and one that strays keeps its budget."""

from collections import Counter

import pytest
import torch
from torch import nn

import torch_models
from remate.torch._measure import meter
from remate.torch._tape.backward import Walk
from torch_checks import Trainee, any_device, train_both, was_recomputed
from torch_models import labels, perceptron


@pytest.fixture
def work(monkeypatch):
    """Counts the walks of autograd's graph, which planning needs, and the measurements of ops."""
    counts = Counter()

    def counted(name, function):
        def call(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(Walk, "__init__", counted("walks", Walk.__init__))
    monkeypatch.setattr(meter, "run_alone", counted("measurements", meter.run_alone))
    return counts


def masked_batches(*lengths):
    batches = []
    for length in lengths:
        ids = torch.randint(500, (4, length))
        mask = torch.ones_like(ids)
        mask[1, length // 2 :] = 0
        batches.append(({"input_ids": ids, "attention_mask": mask, "labels": ids}, None))
    return batches


def language_model():
    model, batch, _ = torch_models.llama()
    model.config.use_cache = False
    return model, batch, None


@any_device
@pytest.mark.parametrize("budget", ["60%", "min"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shorter_batches_reuse_the_plan(budget, dtype, work):
    model, batch, _ = language_model()
    seen = []
    batches = masked_batches(128, 128, 127, 113, 96, 65, 128)
    limit, *_ = train_both(
        (model.to(dtype), batch, None), budget, batches, lambda: seen.append(+work)
    )
    assert was_recomputed(limit.plan)
    assert seen[0]["walks"]
    assert seen[-1] == seen[0]


def test_a_size_that_is_an_argument_may_shrink_too(work):
    class Padding(nn.Module):
        def forward(self, x):
            return x + x.new_zeros(x.shape) + torch.arange(len(x))[:, None].sin()

    batches = [(torch.randn(size, 16), labels(size)) for size in (2048, 2000, 1900)]
    seen = []
    train_both(perceptron(Padding()), "60%", batches, lambda: seen.append(+work))
    assert seen[-1] == seen[0]


@any_device
def test_a_longer_batch_is_planned(work):
    seen = []
    batches = masked_batches(96, 128, 112)
    train_both(language_model(), "12MB", batches, lambda: seen.append(work["walks"]))
    assert seen[0] < seen[1] == seen[2]


def test_a_convolution_is_measured_at_each_size(work):
    """Its workspace does not shrink with its input."""
    layers = [each for _ in range(6) for each in (nn.Conv2d(8, 8, 3, padding=1), nn.Tanh())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    batches = [(torch.randn(8, 8, side, side), torch.randint(8, (8,))) for side in (32, 30, 32)]
    seen = []
    train_both((model, *batches[0]), "min", batches, lambda: seen.append(work["measurements"]))
    assert seen[0] < seen[1] == seen[2]


class Looping(nn.Module):
    """It calls no module in its loop, whose length the batch's values decide."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(16))
        self.was_observed = []

    def forward(self, x):
        self.was_observed.append(torch._C._len_torch_dispatch_stack() > 0)
        for _ in range(int(x[0, 0])):
            x = (x @ self.weight).tanh()
        return x


def looping_batches(*counts):
    batches = [(torch.randn(4096, 16), labels(4096)) for _ in counts]
    for (x, _), count in zip(batches, counts, strict=True):
        x[0, 0] = count
    return batches


@any_device
def test_an_ample_budget_records_only_the_first_step():
    batches = looping_batches(4, 4, 4)
    limit, *_ = train_both((Looping(), *batches[0]), "1GiB", batches)
    assert limit._members[0].was_observed == [True, False, False]


def test_a_language_model_is_recorded_once_at_each_length():
    model, batch, _ = language_model()
    recorded = []
    model.lm_head.register_forward_hook(
        lambda *_: recorded.append(torch._C._len_torch_dispatch_stack() > 0)
    )
    train_both((model, batch, None), "1GiB", masked_batches(128, 128, 96, 96, 128, 96))
    assert recorded[-6:] == [True, False, True, False, False, False]


@any_device
def test_a_step_that_was_not_recorded_may_outgrow_the_budget():
    batches = looping_batches(3, 3, 40, 3, 40)
    limit, _, plain_peaks = train_both((Looping(), *batches[0]), "5MB", batches)
    assert limit._members[0].was_observed[:3] == [True, False, False]
    assert max(plain_peaks) > 2 * limit.plan.budget_bytes


@any_device
@pytest.mark.parametrize("make", [language_model, lambda: perceptron(nn.BatchNorm1d(64))])
def test_an_ample_budget_takes_no_more_than_the_plain_step(make):
    _, peaks, plain_peaks = train_both(make(), "1GiB", None)
    assert max(peaks) <= max(plain_peaks)
    assert peaks[-1] <= plain_peaks[-1]


@pytest.mark.parametrize("budget", ["60%", "1GiB"])
def test_a_saved_output_that_is_changed_on_a_known_path_is_refused(budget):
    model, x, y = perceptron()
    trainee = Trainee(nn.Sequential(model, nn.Tanh()), x, y)
    train, _ = trainee.budgeted("limit_memory", budget)
    trainee.train(train)
    output = trainee.model(x)
    output.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@any_device
def test_another_limit_finds_the_costs_on_disk(work, monkeypatch, tmp_path):
    monkeypatch.setenv("REMATE_CACHE_DIR", str(tmp_path))
    setup = language_model()
    first, *_ = train_both(setup, "60%", None)
    assert work.pop("measurements")
    second, *_ = train_both(setup, "60%", None)
    assert not work["measurements"]
    assert second.plan.steps == first.plan.steps
