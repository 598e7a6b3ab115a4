"""Forward passes that depend on their data, and batches whose length keeps changing."""

import logging
import random
import weakref

import pytest
import torch
from torch import nn

import remate
import remate.torch
import torch_models
from torch_checks import Trainee, any_device, check, cross_entropy, repeated_kinds
from torch_models import CLASSES, Branch, labels, perceptron, tower

pytestmark = any_device
both = pytest.mark.parametrize("interface", ["limit_memory", "compile_step"])


class Coin(nn.Module):
    """Its two paths hold different amounts, and it keeps a log."""

    def __init__(self):
        super().__init__()
        self.short, self.long, self.cache = tower(1), tower(6), []

    def forward(self, x):
        is_long = x[0, 0].item() > x[1, 0].item()
        logging.getLogger("model").warning("long: %s", is_long)
        self.cache.append(is_long)
        return self.long(x) if is_long else self.short(x)


@both
def test_a_branch_on_data(interface):
    model, x, y = perceptron(Coin())
    swapped = x[[1, 0, *range(2, len(x))]]
    caches = []

    def noting(train, trainee):
        caches.append(trainee.model[2].cache)
        return train

    batches = [(each, y) for each in (x, x, swapped, x, swapped, swapped)]
    check(interface, (model, x, y), "4.5MB", batches=batches, wrap=noting, bound="budget_bytes")
    assert caches[0] == caches[1]
    assert (len(caches[1]), set(caches[1])) == (6, {True, False})


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(64, 4)
        self.experts = nn.ModuleList(tower(2) for _ in range(4))

    def forward(self, x):
        shares, choices = self.router(x).softmax(1).topk(2)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(choices == number)
            if len(rows):
                mixed.index_add_(0, rows, expert(x[rows]) * shares[rows, ranks, None])
        return mixed + x[x[:, 0] > 0].mean(0)


@both
def test_mixture_of_experts_keeps_its_routing(interface, tmp_path):
    batches = [(torch.randn(2048, 16) * scale, labels(2048)) for scale in (1, 1, 5, 0.1, 1)]
    setup = perceptron(Experts(), Experts())
    planned = check(interface, setup, "8MB", batches=batches, bound="budget_bytes")
    repeated = repeated_kinds(planned, tmp_path)
    assert "addmm" in repeated
    assert not repeated & {"topk", "nonzero"}


class SelfConscious(nn.Module):
    def forward(self, x):
        return x.cos() if torch.compiler.is_compiling() else x.sin()


@both
def test_a_model_takes_its_eager_path(interface):
    planned = check(interface, perceptron(SelfConscious()))
    assert interface == "limit_memory" or planned._tape is None


def test_a_language_model_without_a_mask_is_one_graph():
    assert check("compile_step", torch_models.llama())._tape is None


def test_a_padding_mask_chooses_attentions_kernel_as_it_does_eagerly():
    model, batch, _ = torch_models.llama()
    full = {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}
    padded = {**batch, "attention_mask": full["attention_mask"].triu()}
    batches = [(each, None) for each in (full, padded, full)]
    check("limit_memory", (model, full, None), "70%", batches=batches, bound="budget_bytes")


def test_it_says_once_why_it_runs_eagerly(capsys):
    model, x, y = perceptron(Branch())
    optimizer = torch.optim.SGD(model.parameters())
    step = remate.torch.compile_step(model, cross_entropy, optimizer, "80%")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        step(x[:, :3], y)
    for _ in range(2):
        step(x, y)
    printed = capsys.readouterr().out
    assert (printed.count("is not one graph"), printed.count("Remate plan")) == (1, 1)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_dropped_output_is_freed_at_once(backend):
    def one_pass():
        output = model(x)
        return weakref.ref(output)

    model, x, _ = perceptron(Branch())
    remate.torch.limit_memory(model, "80%", backend=backend, verbose=0)
    assert one_pass()() is None


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
        self.head = nn.Linear(32, CLASSES)

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.embed(tokens) + places[:, None] / tokens.shape[1]
        for layer in self.layers:
            x = x + (layer(x) @ x.mT / 32).softmax(-1) @ x
        return self.head(x).mean(1)


@pytest.mark.parametrize(("interface", "count"), [("limit_memory", 100), ("compile_step", 12)])
def test_many_lengths_share_a_capture_and_a_few_searches(interface, count):
    lengths = random.Random(0).sample(range(100, 200), count)
    batches = [(labels(8, length, below=50), labels(8)) for length in lengths]
    eager, ours = (Trainee(model, *batches[0]) for model in [Attention()] * 2)
    plain_peaks = eager.train(eager.loop_step, batches=batches)
    budget = int(0.8 * max(plain_peaks))
    train, planned = ours.budgeted(interface, budget)
    captures = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert max(ours.train(train, batches=batches)) <= budget
    ours.assert_equals(eager)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - captures <= 3
    planner = planned._planner if interface == "compile_step" else planned._loop.planner
    assert 1 <= planner._planner.searches <= 4
    assert count < 100 or sum(peak > budget for peak in plain_peaks) > 15
