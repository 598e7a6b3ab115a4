"""profile, max_batch_size, check_step, and what the errors say about memory."""

import copy
import itertools
import json
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import remate
from remate.torch import check_step, compile_step, max_batch_size, measure, profile
from torch_checks import Trainee, any_device, differences, was_recomputed
from torch_models import DEVICE, labels, perceptron, tower

ACTIVATION = 2048 * 64 * 4
ONES = torch.ones(1000, 100)


@pytest.fixture
def trainee():
    """In the middle of training, with buffers, randomness, optimizer state and gradients."""
    trainee = Trainee(*perceptron(nn.BatchNorm1d(64), nn.Dropout(0.2)))
    trainee.loop_step(trainee.x, trainee.y)
    trainee.loss(trainee.x, trainee.y).backward()
    return trainee


def state_of(trainee):
    trainee.random_state = {"cpu": torch.get_rng_state()}
    return copy.deepcopy(trainee.state())


def step_of(trainee, budget, **options):
    model, optimizer = trainee.model, trainee.optimizer
    return compile_step(model, cross_entropy, optimizer, budget, verbose=0, **options)


@any_device
def test_a_profile_within_a_budget_has_every_phase_and_changes_nothing(trainee):
    model, optimizer, x, y = trainee.model, trainee.optimizer, trainee.x, trainee.y
    before = state_of(trainee)
    found = profile(model, nn.CrossEntropyLoss(), x, y, optimizer=optimizer, budget="60%", steps=2)
    assert differences(state_of(trainee), before) == []

    phases = ["forward", "loss", "backward", "update", "recomputed"]
    assert [row.name for row in found.phases if row.seconds > 0] == phases
    layers = {row.name: row for row in found.layers}
    assert layers["1.0"].output_bytes == 2 * ACTIVATION + 64 * 65 * 4
    assert layers["loss"].phase_seconds["forward"] == 0 < layers["loss"].phase_seconds["backward"]
    assert found.samples_per_second == pytest.approx(2048 / found.seconds)
    assert 0.9 * found.plan.peak_bytes < found.peak_bytes <= found.plan.peak_bytes

    step = step_of(trainee, "60%", costs=found)
    step(x, y)
    assert remate._core.verify(found.graph, step.plan).cost == pytest.approx(step.plan.cost)
    with pytest.raises(ValueError, match="another step"):
        step_of(Trainee(*perceptron()), "60%", costs=profile(torch.relu, None, x))(x, y)


def test_time_goes_to_the_op_that_took_it(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("remate.torch._measure.stopwatch.time.perf_counter", lambda: now[0])

    class Optimizer(torch.optim.SGD):
        def step(self):
            now[0] += 3
            super().step()

    model, x, y = perceptron()
    found = profile(model, cross_entropy, x, y, optimizer=Optimizer(model.parameters()), steps=2)
    assert [(row.name, row.seconds) for row in found.phases if row.seconds] == [("update", 3)]


def test_without_a_loss_it_profiles_inference_or_any_function(trainee):
    before = state_of(trainee)
    found = profile(trainee.model, None, trainee.x, steps=2)
    assert differences(state_of(trainee), before) == []
    assert trainee.model.training
    assert [row.name for row in found.phases] == ["forward"]
    assert (found.ops[0].name, found.ops[0].output_bytes) == ("0/addmm_0", ACTIVATION)
    assert "3" not in [row.name for row in found.layers], "dropout is off"

    def positive_part(x):
        return x[x > 0].sort().values if x.sum() != 0 else x

    found = profile(positive_part, None, ONES, steps=1)
    (sort,) = (row for row in found.ops if row.name.startswith("sort"))
    assert sort.output_bytes == 100_000 * (4 + 8)
    assert found.peak_bytes == 400_000 + measure(lambda: positive_part(ONES)).added_bytes


def test_inspect_reads_pytorchs_trace_and_a_profiles(tmp_path):
    def inspect():
        program = Path(sys.executable).with_name("remate")
        text = subprocess.check_output([program, "inspect", tmp_path / "trace.json", "--json"])
        return json.loads(text)

    with torch.profiler.profile() as recording:
        for _ in range(3):
            ONES @ ONES.T
    recording.export_chrome_trace(str(tmp_path / "trace.json"))
    (theirs,) = (each for each in recording.key_averages() if each.key == "aten::mm")
    (ours,) = (each for each in inspect()["top_ops"] if each["name"] == "aten::mm")
    assert ours["calls"] == 3
    assert ours["seconds"] == pytest.approx(theirs.self_cpu_time_total / 1e6, rel=0.01)

    found = profile(torch.mm, None, ONES, ONES.T, steps=1)
    found.save_trace(tmp_path / "trace.json")
    assert inspect()["total_seconds"] == pytest.approx(found.seconds, rel=0.01)


@any_device
def test_the_largest_batch_trains_and_a_larger_one_does_not(monkeypatch):
    monkeypatch.setattr("remate._batches._MOST_PROBING_SECONDS", 0)  # as for a heavy model
    model = nn.Sequential(nn.Linear(16, 64), tower(3), nn.Linear(64, 10)).to(DEVICE)
    x, y, budget = torch.randn(5, 16, device=DEVICE), labels(5).to(DEVICE), 3_000_000
    largest = max_batch_size(model, cross_entropy, x, y, budget=budget, max_overhead=None)
    assert largest > 1.5 * largest.plain

    def peaks(size, planned):
        trainee = Trainee(model, torch.randn(size, 16), labels(size))
        step = step_of(trainee, budget) if planned else None
        return trainee.train(step or trainee.loop_step, step)

    assert max(peaks(largest, planned=True)) <= budget < max(peaks(largest, planned=False))
    with pytest.raises(remate.BudgetError, match="in layer") as caught:
        peaks(int(largest * 1.05), planned=True)
    advised = int(re.search(r"would fit is about (\d+)", str(caught.value))[1])
    assert advised == pytest.approx(largest, rel=0.03)


@any_device
def test_check_step_passes_a_good_step_and_leaves_no_trace(trainee):
    before = state_of(trainee)
    step = step_of(trainee, "60%", max_grad_norm=0.1)
    result = check_step(step, trainee.x, trainee.y)
    assert differences(state_of(trainee), before) == []
    assert result and was_recomputed(step.plan)
    assert (result.identical, result.differences, result.refuses) == (True, (), True)
    trainee.optimizer.zero_grad()
    assert result.peak_bytes == pytest.approx(trainee.peak_of(step, trainee.x, trainee.y), rel=0.01)


def test_check_step_notices_each_broken_promise(monkeypatch):
    trainee = Trainee(*perceptron(), optimizer=torch.optim.SGD)
    step = step_of(trainee, "60%")
    step(trainee.x, trainee.y)
    errors = itertools.count(1e-3, 1e-3)

    def wasteful_and_unrepeatable(self):
        self.param_groups[0]["params"][0].data.add_(next(errors))
        torch.empty(20 * ACTIVATION, dtype=torch.uint8)

    monkeypatch.setattr(torch.optim.SGD, "step", wasteful_and_unrepeatable)
    monkeypatch.setattr("remate.torch._tools.check_step.compile_step", lambda *_, **__: step)
    result = check_step(step, trainee.x, trainee.y)
    assert not result and str(result).count("NO") == 2
    assert "two plain runs from the same state differ too" in str(result)
    assert {"loss 2", "0.weight"} <= set(result.differences)
    assert "loss 1" not in result.differences

    errors = itertools.chain([1e-3], itertools.repeat(0))
    assert "training is unchanged  NO" in str(check_step(step, trainee.x, trainee.y))

    monkeypatch.setattr("remate.torch._memory.devices.free_bytes", lambda _: ACTIVATION)
    assert check_step(step, trainee.x, trainee.y).identical is None


def test_pytorchs_out_of_memory_error_lists_the_peak():
    model = nn.Sequential(nn.Linear(1, 4096), nn.Tanh(), nn.Linear(4096, 2))
    trainee = Trainee(model, torch.randn(5000, 1), labels(5000, below=2))
    step = step_of(trainee, "100%")
    step(trainee.x, trainee.y)
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    in_use = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + 2**24, limits[1]))
    try:
        with pytest.raises(RuntimeError, match="DefaultCPUAllocator") as caught:
            step(trainee.x, trainee.y)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
    assert re.search(r"78.1 MiB +'1/tanh_\d+:0' in layer '1'", str(caught.value))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model, x, y: profile(model, cross_entropy, x, y, steps=0), "steps must be"),
        (lambda model, x, y: profile(model, None, x, budget="50%"), "budget is for training"),
        (lambda model, x, y: profile(torch.relu, cross_entropy, x, y), "torch.nn.Module"),
        (lambda model, x, y: profile(lambda: None, None), "no op ran"),
        (lambda model, x, y: max_batch_size(model, cross_entropy, x, y[:3]), "first dimension"),
        (lambda model, x, y: max_batch_size(model, cross_entropy, x, y, budget="50%"), "a size"),
        (lambda model, x, y: check_step(model, x, y), "from compile_step"),
        (lambda model, x, y: step_of(Trainee(model, x, y), "50%", costs={}), "profile"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call(*perceptron())
