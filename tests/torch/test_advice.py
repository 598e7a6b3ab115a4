"""Each piece of advice is tested by following it."""

import re

import peft
import pytest
import torch
from torch import nn

import remate
import torch_models
from remate.torch import compile_step, limit_memory
from torch_checks import Trainee, size_of
from torch_models import labels, perceptron


def images():
    layers = [each for _ in range(4) for each in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())]
    model = nn.Sequential(nn.Conv2d(3, 16, 3), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return model, torch.randn(32, 3, 34, 34), labels(32)


def text():
    model, ids = torch_models.llama()[0], labels(16, 64, below=500)
    model.config.use_cache = False
    return model, {"input_ids": ids, "labels": ids}, None


def lora():
    model, batch, _ = text()
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])), batch, None


def train(interface, setup, budget, size=None, autocast=False):
    """Returns the peak of two steps on the first samples."""
    model, *batch = setup
    batch = torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each[:size].clone(), batch)
    trainee = Trainee(model, *batch)
    step = trainee.budgeted(interface, budget)[0] if budget else trainee.loop_step
    if autocast:
        trainee.loss = torch.autocast("cpu")(trainee.loss)
    return max(trainee.train(step, batches=[batch] * 2))


@pytest.mark.parametrize(
    ("interface", "make", "autocast"),
    [
        *(("limit_memory", make, False) for make in (perceptron, images, text)),
        ("limit_memory", lora, True),
        ("compile_step", perceptron, False),
    ],
)
def test_the_advised_batch_fits(interface, make, autocast):
    setup = make()
    one, whole = (train(interface, setup, None, size, autocast) for size in (1, None))
    budget = one + (whole - one) // 10
    with pytest.raises(remate.BudgetError) as caught:
        train(interface, setup, budget, None, autocast)
    advised = int(re.search(r"would fit is about (\d+)", str(caught.value))[1])
    assert train(interface, setup, budget, advised, autocast) <= budget
    with pytest.raises(remate.BudgetError):
        train(interface, setup, budget, 2 * advised + 1, autocast)


def test_the_advice_holds_for_a_batch_that_only_the_model_has():
    model, _, _ = perceptron()
    limit_memory(model, "1MB", verbose=0)
    with pytest.raises(remate.BudgetError) as caught:
        model(torch.randn(2048, 16)).square().mean().backward()
    advised = int(re.search(r"would fit is about (\d+)", str(caught.value))[1])
    model(torch.randn(advised, 16)).square().mean().backward()


def test_no_batch_is_advised_where_none_fits():
    setup = perceptron()
    budget = 2 * size_of(list(setup[0].parameters()))
    with pytest.raises(remate.BudgetError, match="Not even a batch of 1") as caught:
        train("limit_memory", setup, budget)
    assert "smaller batch" not in str(caught.value)
    with pytest.raises(remate.BudgetError):
        train("limit_memory", setup, budget, 1)


def test_a_share_is_told_a_share_that_works():
    setup = perceptron()
    with pytest.raises(remate.BudgetError) as caught:
        train("limit_memory", setup, "5%")
    assert "smaller batch" not in str(caught.value)
    train("limit_memory", setup, re.search(r"([\d.]+%) of the plain peak", str(caught.value))[1])


@pytest.mark.parametrize(
    ("wasteful", "remedy"),
    [
        ({"use_cache": True}, "use_cache = False"),
        ({"output_hidden_states": True}, "output_hidden_states=False"),
    ],
)
def test_dropping_an_output_frees_what_was_said(wasteful, remedy, capsys):
    model, batch, _ = text()
    residents = []
    for options in (wasteful, {}):
        limit = limit_memory(model, "1GiB")
        outputs = model(**batch, **options)
        outputs.loss.backward()
        model.zero_grad()
        residents.append(limit.plan.resident_bytes)
    size = re.search(rf"pins ([\d.]+ \w+) .*{remedy}", capsys.readouterr().out)[1]
    assert residents[0] - residents[1] == pytest.approx(remate._core.parse_size(size), rel=0.01)


@pytest.mark.parametrize("interface", ["limit_memory", "compile_step"])
def test_layers_have_their_own_names_under_peft(interface):
    model, batch, _ = lora()
    with pytest.raises(remate.BudgetError) as caught:
        if interface == "limit_memory":
            limit_memory(model, "1MB")
            model(**batch).loss.backward()
        else:
            compile_step(model, None, torch.optim.AdamW(model.parameters()), "1MB")(**batch)
    layers = set(re.findall(r"in layer '(.*?)'(?:,|\.| \()", str(caught.value))) - {"loss"}
    assert layers
    assert layers <= dict(model.named_modules()).keys()
