"""With `offload`, a budget below the weights and the optimizer's state holds, to the same bits."""

import functools
import json
import re

import pytest
import torch
from torch import nn

import remate
import torch_models
from remate.torch import check_step, compile_step, limit_memory
from torch_checks import any_device, cpu_only, cross_entropy, differences, size_of, was_recomputed
from torch_loops import descend
from torch_offload import (
    OffloadedTraining,
    away_bytes,
    classify,
    compare_offloaded,
    compare_perceptron,
    mappings,
    needs_offload,
    place,
    predict,
    wide_llama,
    wide_perceptron,
)

pytestmark = [any_device, needs_offload]


def moved_names(planned, folder):
    planned.graph.save(folder / "graph.json")
    planned.plan.save(folder / "plan.json")
    graph, plan = (json.loads((folder / f"{e}.json").read_text()) for e in ("graph", "plan"))
    assert graph["requires"] == plan["requires"] == ["offload"]
    return {graph["tensors"][move["tensor"]]["name"] for move in plan["moves"]}


@pytest.mark.parametrize(("lora", "share"), [(False, 0.8), (False, 0.5), (True, 0.5)])
def test_a_language_model_trains_in_less_than_its_resident_bytes(lora, share, tmp_path):
    model, batch = wide_llama(lora=lora, layers=6)
    _, ours = compare_offloaded(tmp_path, [model], batch, descend(predict), share)
    names = moved_names(ours.limit, tmp_path)
    assert any("weight" in name for name in names) or share > 2 / 3
    assert ("optimizer state" in names) == (not lora)
    assert ours.walks[-1] == 0


def test_activations_move_too_and_need_no_repeats(tmp_path):
    model, *batch = torch_models.perceptron()
    plain, ours = compare_offloaded(tmp_path, [model], batch, descend(classify), "min")
    assert any("tanh" in name for name in moved_names(ours.limit, tmp_path))
    assert ours.peak < 0.7 * plain.peak
    assert ours.count_tanh() == plain.count_tanh() + len(repeats_of("tanh", ours.limit, tmp_path))


def repeats_of(kind, planned, folder):
    ops = json.loads((folder / "graph.json").read_text())["ops"]
    steps = planned.plan.steps
    return [op for at, op in enumerate(steps) if ops[op]["kind"] == kind and op in steps[:at]]


@pytest.mark.parametrize("rate", [1e5, 1e12])
def test_the_measured_bandwidth_decides_between_moving_and_recomputing(rate, tmp_path, monkeypatch):
    for kind in ("paging.MappedFile", "cuda.HostMemory"):
        slow = remate._core.Bandwidth(rate, rate, rate, 0)
        name = f"remate.torch._memory.offload.{kind}.measure_bandwidth"
        monkeypatch.setattr(name, lambda *_, rates=slow: rates)
    model = nn.Sequential(nn.Linear(16, 64), torch_models.tower(24))
    batch = torch.randn(1024, 16), torch_models.labels(1024)
    _, ours = compare_offloaded(tmp_path, [model], batch, descend(classify), "70%")
    plan = ours.limit.plan
    assert (was_recomputed(plan), plan.loaded_bytes > 0) == (rate < 1e6, rate > 1e6)


def test_an_ample_budget_leaves_everything_on_the_device(tmp_path):
    _, ours = compare_perceptron(tmp_path, "1GiB")
    assert ours.limit.plan.loaded_bytes == 0
    assert away_bytes(ours.residents()) == 0


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            average = self.state[weight].setdefault("average", torch.zeros_like(weight))
            weight.sub_(average.lerp_(weight.grad, 0.1).sign(), alpha=1e-3)


def in_two_groups(weights):
    return torch.optim.AdamW([{"params": weights[::2]}, {"params": weights[1::2], "lr": 0.1}])


OPTIMIZERS = {
    "foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "momentum": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "no state": functools.partial(torch.optim.SGD, lr=0.1),
    "state from the start": torch.optim.Adagrad,
    "factored": torch.optim.Adafactor,
    "two groups": in_two_groups,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stock_optimizer_runs_a_chunk_at_a_time(name, tmp_path):
    _, ours = compare_perceptron(tmp_path, "min", optimizer=OPTIMIZERS[name])
    assert ours.peak < 1.6 * size_of([*ours.models[0].parameters()])


def test_any_other_optimizer_has_its_state_back_for_its_step(tmp_path):
    model, batch = wide_perceptron(rows=512)
    _, ours = compare_offloaded(tmp_path, [model], batch, descend(classify), "min", Lion)
    assert "optimizer state" in moved_names(ours.limit, tmp_path)


def with_closure(models, optimizers, *batch):
    def closure():
        optimizers[0].zero_grad()
        (loss := classify(*models, *batch)).backward()
        return loss

    assert optimizers[0].step(closure).shape == ()


def with_accumulation_and_clipping(models, optimizers, x, y):
    for rows in (32, 16, 24):
        classify(*models, x[:rows], y[:rows]).backward()
    nn.utils.clip_grad_norm_(models[0].parameters(), 0.1)
    optimizers[0].step()
    optimizers[0].zero_grad()


def with_writes_behind_the_version(models, optimizers, *batch):
    for weight in models[0].parameters():
        weight.data.mul_(0.99)
    descend(classify)(models, optimizers, *batch)


def with_hooks_and_a_scheduler(models, optimizers, *batch):
    def halve(optimizer, *_):
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad /= 2

    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)
    with optimizers[0].register_step_pre_hook(halve):
        descend(classify)(models, optimizers, *batch)
    scheduler.step()


def with_two_passes(models, optimizers, x, y):
    def loss(model):
        with torch.no_grad():
            target = model(-x)
        return classify(model, x, y) + (model(2 * x) - target).square().mean()

    descend(loss)(models, optimizers)


def in_bfloat16(models, optimizers, *batch):
    def loss(*arguments):
        with torch.autocast(torch_models.DEVICE, torch.bfloat16, cache_enabled=False):
            return classify(*arguments)

    descend(loss)(models, optimizers, *batch)


@pytest.mark.parametrize(
    "step",
    [
        with_closure,
        with_accumulation_and_clipping,
        with_writes_behind_the_version,
        with_hooks_and_a_scheduler,
        with_two_passes,
        in_bfloat16,
    ],
)
def test_loops(step, tmp_path):
    assert compare_perceptron(tmp_path, step=step)[1].limit.plan.loaded_bytes > 0


def test_two_models_with_an_optimizer_each(tmp_path):
    def step(models, optimizers, x, _):
        generator, critic = models
        fake = generator(x)
        critic(fake.detach()).mean().backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
        (-critic(fake).mean()).backward()
        optimizers[0].step()
        for optimizer in optimizers:
            optimizer.zero_grad()

    critic, batch = wide_perceptron(6)
    _, ours = compare_offloaded(tmp_path, [wide_perceptron(6)[0][:-1], critic], batch, step, 0.7)
    assert ours.limit.plan.loaded_bytes > 0


@cpu_only
def test_the_pages_in_memory_are_within_the_plan_throughout(tmp_path):
    model, batch = wide_perceptron(24)
    model[1:].requires_grad_(False)
    ours = OffloadedTraining([model], batch, descend(classify), torch.optim.AdamW)
    seen = []

    def look(*_):
        seen.append(sum(size for _, size in mappings()))

    def hook(_layer, _inputs, output):
        look()
        output.register_hook(look)

    for layer in ours.models[0][::3]:
        layer.register_forward_hook(hook)
    ours.limit = limit_memory(ours.models, "3MiB", offload=tmp_path, verbose=0)
    ours.run(is_within_budget=True)
    assert 2**20 < max(seen) < 3 * 2**20


def test_compile_step(tmp_path):
    model, batch = wide_perceptron()
    plain, ours = (
        OffloadedTraining([model], batch, descend(classify), torch.optim.AdamW) for _ in "12"
    )
    plain.run()
    budget = size_of(plain.residents()) * 6 // 10
    step = compile_step(
        *ours.models, cross_entropy, *ours.optimizers, budget, offload=place(tmp_path)
    )
    ours._step = lambda _models, _optimizers, *own: step(*own)
    assert ours.run().peak <= budget
    assert differences(ours.result, plain.result) == []
    assert check_step(step, *ours._batch)


def test_check_step_counts_what_is_in_memory(tmp_path):
    _, ours = compare_perceptron(tmp_path)
    found = check_step(ours.limit, ours._step_once)
    assert found
    assert found.peak_bytes == pytest.approx(ours.peak, rel=0.1)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_refusal_says_what_offloading_would_reach(is_compiled, tmp_path):
    model, batch = wide_perceptron()
    ours = OffloadedTraining([model], batch, descend(classify), torch.optim.AdamW)
    if is_compiled:
        step = compile_step(*ours.models, cross_entropy, *ours.optimizers, "1MB")
        train = functools.partial(step, *ours._batch)
    else:
        limit_memory(ours.models, "1MB")
        train = ours._step_once
    with pytest.raises(remate.BudgetError, match="With offload=") as refusal:
        train()
    advised = int(re.search(r"would be about (\d+)", str(refusal.value))[1])
    assert advised < 0.6 * refusal.value.smallest_budget
    compare_offloaded(tmp_path, [model], batch, descend(classify), advised)


def test_a_budget_that_offloading_cannot_reach_names_one_that_it_can(tmp_path):
    with pytest.raises(remate.BudgetError, match="proven impossible") as refusal:
        compare_perceptron(tmp_path, 0.1)
    assert "offload=" not in str(refusal.value)
    compare_perceptron(tmp_path, refusal.value.smallest_budget)


def test_reports_show_the_moves(tmp_path):
    plan = compare_perceptron(tmp_path)[1].limit.plan
    assert re.search(r"offloaded .* MiB stored and .* MiB loaded", repr(plan))
    plan.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(e["args"]["bytes"] for e in events if e.get("cat") == "load") == plan.loaded_bytes
    assert max(e["args"]["bytes"] for e in events if e["ph"] == "C") <= plan.budget_bytes
    plan.report(tmp_path / "plan.html", time_limit=1)
    assert "offloaded" in (tmp_path / "plan.html").read_text()
