"""The model as `limit_memory` leaves it, and the loops that people write around it."""

import copy
import gc
import inspect
import io
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import remate
from remate.torch import limit_memory, measure
from torch_checks import Trainee, check, size_of, was_recomputed
from torch_models import perceptron, tower

EXAMPLES = Path(__file__).parents[2] / "examples"


def stateful_perceptron():
    return perceptron(nn.BatchNorm1d(64), nn.Dropout(0.15))


def test_model_is_untouched_and_remove_undoes_it():
    model, x, _ = perceptron()
    attributes, signature = set(vars(model)), inspect.signature(model.forward)
    keys, plain_node = list(model.state_dict()), model(x).grad_fn.name()
    limit_memory(model, "1GiB", verbose=0)
    limit = limit_memory(model, "75%", verbose=0)
    assert model.forward(x).grad_fn.name() != plain_node
    assert was_recomputed(limit.plan)
    assert (type(model), list(model.state_dict())) == (nn.Sequential, keys)
    assert inspect.signature(model.forward) == signature

    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"remate" not in saved.getvalue()
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    copied = copy.deepcopy(model)
    limit.remove()
    for plain in (loaded, copied, model):
        assert set(vars(plain)) == attributes
        assert plain(x).grad_fn.name() == plain_node


def test_no_grad_runs_as_before():
    model, x, _ = perceptron()
    expected = model(x)
    limit = limit_memory(model, "1kB")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(model(x), expected)
    assert limit.plan is None


def check_loop(backward, budget="5.5MB", setup=None):
    """`backward(model, x, y)` returns the loss once it has left the gradients."""

    def with_backward(_, trainee):
        def step(x, y):
            loss = backward(trainee.model, x, y)
            trainee.optimizer.step()
            trainee.optimizer.zero_grad()
            return loss

        return step

    return check("limit_memory", setup or stateful_perceptron(), budget, wrap=with_backward)


def test_accumulation_holds_no_second_set_of_gradients():
    def backward(model, x, y):
        for _ in range(2):
            loss = cross_entropy(model(x), y)
            loss.backward()
        return loss

    model = nn.Sequential(*(each for _ in range(8) for each in (nn.Linear(256, 256), nn.Tanh())))
    setup = model, torch.randn(256, 256), torch.randint(256, (256,))
    limit = check_loop(backward, "min", setup)
    assert limit.plan.peak_bytes < 5 * size_of(list(model.parameters()))


def test_gradients_cleared_between_forward_and_backward():
    def late_zeroing(_, trainee):
        def step(x, y):
            loss = trainee.loss(x, y)
            trainee.optimizer.zero_grad()
            loss.backward()
            trainee.optimizer.step()
            return loss

        return step

    check("limit_memory", stateful_perceptron(), "5.5MB", wrap=late_zeroing)


def test_two_forward_passes_before_one_backward():
    def backward(model, x, y):
        loss = (model(x) * model(x.flip(0))).mean()
        loss.backward()
        return loss

    check_loop(backward)


def test_retain_graph_and_a_gradient_of_another_layout():
    def backward(model, x, y):
        output = model(x)
        output.sum().backward(retain_graph=True)
        loss = cross_entropy(output, y)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            output.sum().backward()
        return loss

    check_loop(backward)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = tower(8), nn.Linear(64, 4), nn.Linear(64, 4)

    def forward(self, x):
        hidden = self.body(x)
        return self.left(hidden), self.right(hidden), hidden.argmax(1)


def test_unused_output_leaves_none_and_the_input_gets_its_gradient():
    eager, ours = TwoHeads(), TwoHeads()
    ours.load_state_dict(eager.state_dict())
    limit = limit_memory(ours, "75%", verbose=0)
    source = torch.randn(2048, 64, requires_grad=True)
    gradients = []
    for model in (eager, ours):
        source.grad = None
        model(source * 2)[1].square().sum().backward()
        gradients.append([source.grad, *(weight.grad for weight in model.parameters())])
    assert was_recomputed(limit.plan)
    assert ours.left.weight.grad is None
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_changes_between_forward_and_backward_are_never_silent():
    model, x, _ = perceptron()
    limit_memory(model, "75%", verbose=0)
    loss = model(x).square().mean()
    x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    with pytest.raises(remate.UnsupportedError, match="create_graph"):
        torch.autograd.grad(model(x).square().mean(), list(model.parameters()), create_graph=True)


def test_reserve_covers_a_larger_loss():
    def backward(model, x, y):
        loss = model(x).repeat(1, 8).softmax(1).square().mean()
        loss.backward()
        return loss

    for reserve, holds in ((None, False), ("3.5MB", True)):
        trainee = Trainee(*perceptron())
        _, limit = trainee.budgeted("limit_memory", "6MB", reserve=reserve)
        train = lambda x, y, model=trainee.model: backward(model, x, y)  # noqa: E731
        assert (trainee.peak_of(train, trainee.x, trainee.y) <= limit.plan.budget_bytes) == holds


def test_memory_is_flat_when_some_passes_get_no_backward():
    trainee = Trainee(*stateful_perceptron())
    trainee.budgeted("limit_memory", "5.5MB")
    model, optimizer = trainee.model, trainee.optimizer

    def loop(steps):
        for index in range(steps):
            output = model(trainee.x.clone())
            loss = cross_entropy(output, trainee.y)
            if index % 3:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

    loop(3)
    held = size_of(list(model.state_dict().values()), list(optimizer.state.values()), trainee.y)
    gc.disable()  # nothing may wait for the collector
    try:
        short, long = (measure(lambda count=count: loop(count)).added_bytes for count in (6, 200))
    finally:
        gc.enable()
    assert long == short
    assert held + long <= 5_500_000


def test_a_dropped_model_is_freed():
    model, x, _ = perceptron()
    limit_memory(model, "75%", verbose=0)
    model(x).square().sum().backward()
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_optimizer_by_name_and_bad_arguments():
    model, x, _ = perceptron()
    resident = {}
    for name in ("sgd", "AdamW"):
        limit = limit_memory(model, "1GiB", optimizer=name, verbose=0)
        model(x)
        resident[name] = limit.plan.resident_bytes
    one_set = size_of(list(model.parameters()))
    assert resident["AdamW"] - resident["sgd"] == pytest.approx(one_set, abs=100)
    with pytest.raises(ValueError, match="unknown optimizer"):
        limit_memory(model, "1GiB", optimizer="adamx")
    with pytest.raises(ValueError, match="reserve must be a size"):
        limit_memory(model, "1GiB", reserve="10%")


def run_example(*arguments):
    command = [sys.executable, EXAMPLES / arguments[0], *arguments[1:]]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_example_trains():
    assert "step 1: loss" in run_example("torch_train.py", "--steps", "2").stdout


def test_memory_wall():
    plain = run_example("memory_wall.py")
    assert plain.returncode != 0
    assert "allocate memory" in plain.stderr
    budgeted = run_example("memory_wall.py", "--budget", "auto")
    assert budgeted.returncode == 0, budgeted.stderr
    assert "step 2: loss" in budgeted.stdout
