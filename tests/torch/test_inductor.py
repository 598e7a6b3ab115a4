"""With `backend="inductor"` the budget holds, and only the rounding changes."""

import json
import operator

import pytest
import torch
from torch import nn
from torch.nn import functional

import remate.torch
from torch_checks import Trainee, any_device, was_recomputed
from torch_loops import Training, descend
from torch_models import DEVICE, Branch, labels, perceptron, tower

pytestmark = any_device


class Gate(nn.Module):
    def forward(self, x):
        return functional.silu(x * 2 + 1) * x.sigmoid()


def network():
    def block():
        return nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(True), Gate(), nn.Dropout(0.1)

    model = nn.Sequential(*block(), *block(), nn.Linear(64, 10))
    return model, torch.randn(8192, 64), labels(8192)


@pytest.mark.parametrize("interface", ["limit_memory", "compile_step"])
def test_fused_kernels_keep_the_budget_and_the_statistics(interface, monkeypatch):
    monkeypatch.setattr("remate.torch._trace.fusion._LEAST_SHARE", 0)
    monkeypatch.setattr(
        "remate.torch._trace.fusion._Pass._seconds", lambda *_: 1e9
    )  # each one pays
    setup = network()
    eager, ours = (Trainee(*setup, lambda each: torch.optim.SGD(each, 0.1)) for _ in range(2))
    eager.train(eager.loop_step)
    train, planned = ours.budgeted(interface, "60%", backend="inductor")
    ours.train(train, planned)
    assert ours.losses == pytest.approx(eager.losses, rel=1e-5)
    torch.testing.assert_close(ours.state(), eager.state(), rtol=1e-4, atol=1e-5)

    with torch.profiler.profile() as recording:
        train(ours.x, ours.y)
    kinds = {event.name for event in recording.events()}
    assert "aten::addmm" in kinds
    assert not {each for each in kinds if "silu" in each or "batch_norm" in each}


class Images(nn.Module):
    """Views, dropout and a second name for a tensor, none of which may notice the layout."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(6))

    def forward(self, x):
        first, second, third, fourth, fifth, sixth = self.convolutions
        x = functional.dropout(functional.relu(second(functional.relu(first(x))), True), 0.2)
        alias = fourth(functional.relu(third(x)))
        operator.iadd(alias, x).view(-1).add_(1)
        return functional.max_pool2d(sixth(functional.relu(fifth(alias))), 2)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("interface", ["limit_memory", "compile_step"])
def test_convolutions_run_channels_last_unseen(interface, monkeypatch, tmp_path):
    monkeypatch.setattr("remate.torch._trace.fusion._LEAST_SHARE", 1)  # nothing compiles
    setup = Images(), torch.randn(32, 8, 32, 32), torch.randint(8, (32, 16, 16))
    eager, ours = (Trainee(*setup, lambda each: torch.optim.SGD(each, 0.1)) for _ in range(2))
    eager.train(eager.loop_step)
    train, planned = ours.budgeted(interface, "min", backend="inductor")
    ours.train(train, planned)
    torch.testing.assert_close(ours.state(), eager.state(), rtol=1e-4, atol=1e-5)
    assert ours.model(ours.x).is_contiguous()

    with torch.profiler.profile(record_shapes=True) as recording:
        train(ours.x, ours.y)
    recording.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls = [event for event in events if event.get("name") == "aten::convolution"]
    assert any(call["args"]["Input Strides"][0][1] == 1 for call in calls)


def test_a_graph_break_and_an_unknown_backend_are_reported(capsys):
    model, x, _ = perceptron(Branch())
    remate.torch.limit_memory(model, "80%", backend="inductor")
    assert model(x).device.type == DEVICE
    assert "Inductor is not used" in capsys.readouterr().out
    with pytest.raises(ValueError, match="backend must be"):
        remate.torch.limit_memory(model, backend="cudagraphs")


def test_a_large_loss_is_measured():
    def step(model, x, soft):
        scores = model(x).repeat(1, 16)
        return functional.kl_div(scores.log_softmax(1), soft.softmax(1), reduction="sum")

    batch = torch.randn(1024, 64), torch.randn(1024, 1024)
    setup = [tower(40)], batch, descend(step), torch.optim.AdamW
    plain, ours = Training(*setup).run(), Training(*setup)
    budget = plain.peak - 6_000_000
    ours.limit = remate.torch.limit_memory(ours.models, budget, backend="inductor", verbose=0)
    ours.run(is_within_budget=True)
    assert was_recomputed(ours.limit.plan)
    assert not torch._C._len_torch_dispatch_stack()
