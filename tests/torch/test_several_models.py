"""Several passes and several models under one budget."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import remate
from remate.torch import limit_memory
from torch_checks import any_device, was_recomputed
from torch_loops import compare, descend
from torch_models import DEVICE, tower

pytestmark = any_device


def rows(count=1):
    return [torch.randn(1024, 64) for _ in range(count)]


def siamese():
    return [tower(8)], rows(2), descend(lambda model, a, b: (model(a) - model(b)).square().mean())


def one_backward_each():
    def step(models, optimizers, a, b):
        for loss in [models[0](each).square().mean() for each in (a, b)]:
            loss.backward()
        optimizers[0].step()
        optimizers[0].zero_grad()

    return [tower(8)], rows(2), step


def two_losses():
    def step(models, optimizers, x):
        output = models[0](x)
        output.square().mean().backward(retain_graph=True)
        output.abs().mean().backward()
        optimizers[0].step()
        optimizers[0].zero_grad()

    return [tower(12)], rows(), step


def gan():
    """As in PyTorch's tutorial: the generator's graph waits through the critic's update."""

    def step(models, optimizers, noise, real):
        maker, critic = models
        critic.zero_grad()
        critic(real).square().mean().backward()
        fake = maker(noise)
        (critic(fake.detach()) - 1).square().mean().backward()
        optimizers[1].step()
        maker.zero_grad()
        critic(fake).square().mean().backward()
        optimizers[0].step()

    maker = nn.Sequential(tower(6), nn.BatchNorm1d(64), nn.Dropout(0.1), tower(2))
    return [maker, tower(8)], rows(2), step


def wide_teacher():
    layers = nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 64)
    return nn.Sequential(*layers).requires_grad_(False).eval()


def teacher_first():
    def loss(student, teacher, x):
        with torch.no_grad():
            target = teacher(x).softmax(1)
        return functional.cross_entropy(student(x), target)

    return [tower(32), wide_teacher()], rows(), descend(loss)


def teacher_second():
    def loss(student, teacher, x):
        output = student(x)
        with torch.no_grad():
            target = teacher(x).softmax(1)
        return functional.cross_entropy(output, target)

    return [tower(32), wide_teacher()], rows(), descend(loss)


def frozen_teacher():
    step = descend(lambda student, teacher, x: functional.mse_loss(student(x), teacher(x)))
    return [tower(32), wide_teacher()], rows(), step


TEACHERS = [teacher_first, teacher_second, frozen_teacher]
LOOPS = [siamese, one_backward_each, two_losses, gan, *TEACHERS]


@pytest.mark.parametrize("make", LOOPS)
def test_a_tight_budget_holds(make):
    plain, ours = compare(*make(), "min")
    assert ours.limit.plan.budget_bytes < 0.8 * plain.peak
    assert ours.count_tanh() > plain.count_tanh()
    assert ours.walks[-1] == 0
    compare(*make(), (ours.limit.plan.budget_bytes + plain.peak) // 2)


@pytest.mark.parametrize("share", [1.35, 100])
@pytest.mark.parametrize("make", LOOPS)
def test_a_budget_with_room_recomputes_nothing(make, share):
    plain, ours = compare(*make(), lambda plain: int(share * plain.peak))
    assert not was_recomputed(ours.limit.plan)
    assert ours.count_tanh() == plain.count_tanh()
    assert ours.walks[-1] == 0


@pytest.mark.parametrize("make", TEACHERS)
def test_a_teacher_that_is_not_listed_counts_too(make):
    plain, _ = compare(*make(), lambda plain: int(0.8 * plain.peak), limited=slice(1))
    with pytest.raises(remate.BudgetError):
        compare(*make(), plain.peak // 3, limited=slice(1), is_within_budget=False)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_teacher_that_sets_the_peak(is_first):
    """It has a fused kernel on nested tensors, and the student alone would not be recorded."""

    def loss(student, teacher, x):
        def taught():
            mask = torch.arange(128, device=DEVICE).expand(8, -1) > 100
            with torch.no_grad():
                return teacher(x.view(8, 128, 64), src_key_padding_mask=mask).mean()

        return taught() * student(x[:8]).sum() if is_first else student(x[:8]).sum() * taught()

    layer = nn.TransformerEncoderLayer(64, 4, 1024, batch_first=True)
    setup = [tower(2), nn.TransformerEncoder(layer, 1).requires_grad_(False).eval()], rows()
    plain, _ = compare(*setup, descend(loss), "min")
    with pytest.raises(remate.BudgetError):
        compare(
            *setup, descend(loss), plain.peak * 3 // 4, limited=slice(1), is_within_budget=False
        )


def test_a_models_own_pass_without_gradients_counts():
    def loss(model, queries, keys):
        with torch.no_grad():
            negatives = model(keys)
        return (model(queries) @ negatives[:16].t()).square().mean()

    model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 64))
    compare([model], (torch.randn(64, 64), torch.randn(2048, 64)), descend(loss), "min")


def test_fast_weights_and_loose_gradients_count():
    def step(models, optimizers, support, query):
        weights = dict(models[0].named_parameters())
        slopes = torch.autograd.grad(models[0](support).square().mean(), [*weights.values()])
        fast = {
            name: each - slope for (name, each), slope in zip(weights.items(), slopes, strict=True)
        }
        torch.func.functional_call(models[0], fast, query).square().mean().backward()
        optimizers[0].step()
        optimizers[0].zero_grad()

    model = nn.Sequential(*(each for _ in range(6) for each in (nn.Linear(256, 256), nn.Tanh())))
    compare([model], [torch.randn(512, 256) for _ in range(2)], step, "min")


def test_what_validation_runs_does_not_count():
    models, metric, (x, y) = [tower().to(DEVICE) for _ in range(2)], wide_teacher(), rows(2)
    limit, residents = limit_memory(models, "1GiB", verbose=0), []
    for validates in (True, False, False):
        models[1](models[0](x.to(DEVICE))).sum().backward()
        residents.append(limit.plan.resident_bytes)
        for model in models:
            model.zero_grad()
        held = models[0](y[:1].to(DEVICE)) if validates else None
        if held is not None:
            metric.to(DEVICE)(torch.ones(1, 64, device=DEVICE))
    assert residents[2] == residents[0]


def test_an_unrelated_model_does_not_count():
    model, other, (x, y) = tower().to(DEVICE), wide_teacher().to(DEVICE), rows(2)
    limit, residents = limit_memory(model, "1GiB", verbose=0), []
    for _ in range(2):
        model(x.to(DEVICE)).sum().backward()
        model.zero_grad()
        residents.append(limit.plan.resident_bytes)
        other(y.to(DEVICE))
    assert residents[0] == residents[1]


def test_a_list_keeps_no_model_alive():
    models = [tower().to(DEVICE), tower().to(DEVICE)]
    limit_memory(models, "1GiB", verbose=0)
    models[1](models[0](rows()[0].to(DEVICE))).sum().backward()
    first = weakref.ref(models.pop(0))
    gc.collect()
    assert first() is None
    models[0](rows()[0].to(DEVICE)).sum().backward()


def test_bad_lists():
    with pytest.raises(TypeError, match="not list"):
        limit_memory([], "1GiB")
    with pytest.raises(TypeError, match="not str"):
        limit_memory([tower(), "critic"], "1GiB")
    with pytest.raises(ValueError, match="takes one model"):
        limit_memory([tower(), tower()], "1GiB", backend="inductor")
