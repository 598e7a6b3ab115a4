"""Optimizers, and what `compile_step`, `capture` and `measure` return, print and refuse."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy

import remate
from remate.torch import capture, compile_step, measure
from torch_checks import Trainee, any_device, check, size_of
from torch_models import labels, perceptron


def in_groups(parameters):
    parameters = list(parameters)
    groups = [{"params": parameters[::2], "weight_decay": 0.1}, {"params": parameters[1::2]}]
    return optim.Adam(groups, amsgrad=True, foreach=True)


def scheduled(train, trainee):
    scheduler = optim.lr_scheduler.ExponentialLR(trainee.optimizer, 0.5)

    def step(x, y):
        loss = train(x, y)
        scheduler.step()
        return loss

    return step


@any_device
@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True),
        lambda parameters: optim.RMSprop(parameters, momentum=0.5, centered=True),
        lambda parameters: optim.AdamW(parameters, fused=True),
        in_groups,
        optim.Adafactor,
    ],
    ids=["SGD", "RMSprop", "fused AdamW", "Adam in groups", "another optimizer"],
)
def test_optimizer_with_a_scheduler(optimizer):
    check("compile_step", perceptron(), optimizer=optimizer, wrap=scheduled)


@any_device
def test_clipping():
    setup = perceptron()
    eager, ours = Trainee(*setup), Trainee(*setup)
    norms = []
    eager.optimizer.register_step_pre_hook(
        lambda *_: norms.append(nn.utils.clip_grad_norm_(eager.model.parameters(), 0.01))
    )
    eager.train(eager.loop_step)
    ours.train(*ours.budgeted("compile_step", "75%", max_grad_norm=0.01))
    ours.assert_equals(eager)
    assert min(norms) > 0.01


@any_device
def test_gradients_are_freed_as_they_are_used():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(12)))
    trainee = Trainee(model, torch.randn(8, 512), labels(8))
    train, step = trainee.budgeted("compile_step", "min")
    weights = size_of(list(model.parameters()))
    for _ in range(2):
        peak = trainee.peak_of(train, trainee.x, trainee.y)
        assert peak <= step.plan.peak_bytes < 3 * weights + weights / 3


@any_device
def test_predictions_and_the_table(capfd):
    model, x, y = perceptron()
    expected = model(x)
    step = compile_step(model, cross_entropy, optim.SGD(model.parameters()), predictions=True)
    assert step.plan is None
    predictions, loss = step(x, y)
    assert torch.equal(predictions, expected)
    assert torch.equal(loss, cross_entropy(expected, y))
    assert not loss.requires_grad
    assert step.plan.steps == list(range(step.graph.op_count))
    assert capfd.readouterr().out.count("against eager PyTorch") == 1
    compile_step(model, cross_entropy, optim.SGD(model.parameters()), "75%", verbose=0)(x, y)
    assert tuple(capfd.readouterr()) == ("", "")


def test_measure_sees_known_allocations_and_nests():
    def outer():
        held = torch.ones(1_000_000)
        inner.extend(measure(lambda: torch.ones(500_000)) for _ in range(2))
        return held

    with pytest.raises(ZeroDivisionError):
        measure(lambda: 1 / 0)
    inner = []
    assert measure(outer).added_bytes == 6_000_000
    assert [each.added_bytes for each in inner] == [2_000_000] * 2


@any_device
def test_first_step_works_under_the_users_profiler():
    trainee = Trainee(*perceptron())
    train, step = trainee.budgeted("compile_step", "75%")
    with torch.profiler.profile(profile_memory=True) as profile:
        train(trainee.x, trainee.y)
    assert any(event.name == "aten::addmm" for event in profile.events())
    assert trainee.peak_of(train, trainee.x, trainee.y) <= step.plan.peak_bytes


def test_capture_allocates_no_activations(tmp_path):
    model, x, y = perceptron(nn.BatchNorm1d(64))
    graphs = []
    assert measure(lambda: graphs.append(capture(model, cross_entropy, x, y))).added_bytes < 50_000
    assert model[2].num_batches_tracked == 0
    assert graphs[0].resident_bytes == size_of(list(model.state_dict().values()), x, y)
    graphs[0].save(tmp_path / "graph.json")
    saved = json.loads((tmp_path / "graph.json").read_text())
    norms = [(op["layer"], op["phase"]) for op in saved["ops"] if "batch_norm" in op["kind"]]
    assert norms == [("2", "forward"), ("2", "backward")]
    held = sum(saved["tensors"][index]["bytes"] for index in saved["outputs"])
    assert held == size_of(list(model.parameters())) + 4


SEVEN_BILLION = """
import re, torch, transformers, remate, remate.torch
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False))
ids = torch.zeros(1, 2048, dtype=torch.long)
graph = remate.torch.capture(model, None, input_ids=ids, labels=ids)
floor = 2 * graph.resident_bytes  # the weights and their gradients
plan = remate.plan(graph, (floor + graph.plain_peak_bytes) // 2)
most = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(graph.resident_bytes, plan.overhead, most)
"""


def test_seven_billion_parameters_are_planned_on_the_meta_device():
    output = subprocess.check_output([sys.executable, "-c", SEVEN_BILLION], text=True)
    resident, overhead, kibibytes = map(float, output.split())
    assert resident > 4 * 6.7e9
    assert overhead > 0
    assert kibibytes * 1024 < 2e9


def test_bad_arguments_name_the_fault():
    model, x, y = perceptron()
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(TypeError, match=r"torch\.optim object"):
        compile_step(model, cross_entropy, 0.01, "1GiB")
    with pytest.raises(TypeError, match="then y"):
        compile_step(model, cross_entropy, optimizer, "1GiB")(x)
    with pytest.raises(ValueError, match="one element"):
        compile_step(model, nn.CrossEntropyLoss(reduction="none"), optimizer, "1GiB")(x, y)
    with pytest.raises(ValueError, match="none of the optimizer's"):
        compile_step(model, cross_entropy, optim.SGD(nn.Linear(1, 1).parameters()), "1GiB")(x, y)
    with pytest.raises(remate.UnsupportedError, match="LBFGS"):
        compile_step(model, cross_entropy, optim.LBFGS(model.parameters()), "1GiB")(x, y)
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.raises(remate.UnsupportedError, match="turned off"),
    ):
        compile_step(model, cross_entropy, optimizer, "1GiB")(x, y)
