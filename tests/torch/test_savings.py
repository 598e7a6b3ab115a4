"""What lowers the floor: ops that write over an input, narrow masks and a loss in chunks."""

import json
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional

import remate
import torch_models
from remate.torch import compile_step, limit_memory
from remate.torch._trace import overwriting
from torch_checks import Trainee, any_device, check, cpu_only, repeated_kinds
from torch_models import DEVICE, labels, perceptron

pytestmark = any_device
LOGITS_BYTES = 1024 * 2000 * 4


def ops_of(planned, tmp_path):
    planned.graph.save(tmp_path / "graph.json")
    return json.loads((tmp_path / "graph.json").read_text())["ops"]


class Assorted(nn.Module):
    """Its odd width leaves each vectorised kernel a remainder."""

    def forward(self, x):
        y = x[:, :61] * 1.5
        for function in (torch.neg, torch.exp, torch.tanh, torch.sigmoid, torch.relu):
            y = function(y - 0.3) / (y.square() + 1)
        for function in (functional.silu, functional.gelu, functional.hardtanh):
            y = 2 - function(y + 0.1)
        return functional.pad((y * 3).softmax(-1) + (y * 2).log_softmax(-1), (0, 3))


def test_each_op_that_may_overwrite_gives_the_same_bits(tmp_path):
    planned = check("compile_step", perceptron(Assorted()), "min")
    kinds = {op["kind"] for op in ops_of(planned, tmp_path) if op.get("reuses")}
    listed = [*overwriting._ELEMENTWISE, *(overwriting._ROWWISE if DEVICE == "cpu" else ())]
    assert {op.overloadpacket.__name__ for op in listed if hasattr(op, "overloadpacket")} <= kinds


def test_the_callers_gradient_is_not_overwritten():
    model, x, _ = perceptron()
    limit_memory(model.append(nn.Tanh()), "min", verbose=0)
    gradient = torch.ones(2048, 10, device=DEVICE)
    model(x).backward(gradient)
    assert gradient.eq(1).all()


@cpu_only
def test_a_dropout_mask_is_kept_as_bytes(tmp_path):
    setup = perceptron(*(nn.Dropout(0.15) for _ in range(8)))
    repeated = repeated_kinds(check("compile_step", setup, "65%"), tmp_path)
    assert "copy" in repeated
    assert "bernoulli_" not in repeated


def wide_head():
    model = nn.Sequential(torch_models.tower(2), nn.Linear(64, 2000))
    return model, torch.randn(1024, 64), labels(1024, below=2000).index_fill(0, labels(9), -100)


@cpu_only  # a GPU takes larger chunks, and its softmax cannot overwrite
def test_cross_entropy_holds_the_logits_once():
    plan = check("compile_step", wide_head(), "min").plan
    assert plan.peak_bytes - plan.resident_bytes < 1.2 * LOGITS_BYTES


class Output(NamedTuple):
    loss: torch.Tensor


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_loss_in_half_precision_casts_only_what_it_picks(reduction, tmp_path):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = model

        def forward(self, x, y):
            with torch.autocast(DEVICE, torch.bfloat16):
                shares = self.body(x).log_softmax(1, torch.bfloat16)
                return Output(loss=functional.nll_loss(shares, y, reduction=reduction).sum())

    model, x, y = wide_head()
    planned = check("compile_step", (Classifier(), {"x": x, "y": y}, None), "min")
    planned.graph.save(tmp_path / "graph.json")
    tensors = json.loads((tmp_path / "graph.json").read_text())["tensors"]
    assert max(tensor["bytes"] for tensor in tensors) == LOGITS_BYTES // 2


def test_the_loss_runs_in_chunks_only_if_asked():
    setup = wide_head()
    eager, ours = Trainee(*setup, torch.optim.SGD), Trainee(*setup, torch.optim.SGD)
    eager.train(eager.loop_step)
    with pytest.raises(remate.BudgetError, match="exact=False"):
        ours.budgeted("compile_step", LOGITS_BYTES // 2)[0](ours.x, ours.y)
    train, _ = ours.budgeted("compile_step", LOGITS_BYTES // 2, exact=False)
    assert max(ours.train(train)) <= LOGITS_BYTES // 2
    assert ours.losses == pytest.approx(eager.losses, rel=1e-6)
    for trained, plain, start in zip(
        *(model.cpu().parameters() for model in (ours.model, eager.model, setup[0])), strict=True
    ):
        assert (trained - plain).norm() < 1e-3 * (plain - start).norm()


def test_a_hugging_face_loss_runs_in_chunks(tmp_path):
    trainee = Trainee(*torch_models.llama())
    model, batch = trainee.model, trainee.x
    expected = model(**batch).loss.item()
    optimizer = torch.optim.SGD(model.parameters())
    step = compile_step(model, None, optimizer, "1GiB", exact=False, verbose=0)
    assert step(**batch).item() == pytest.approx(expected, rel=1e-6)
    assert sum(op["kind"] == "_log_softmax" for op in ops_of(step, tmp_path)) == 8
