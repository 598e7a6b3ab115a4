"""A limit follows the model's parameters, however they are reached, or else it raises."""

import accelerate
import pytest
import torch
from torch import nn

import remate
from remate.torch import limit_memory
from torch_checks import Trainee, any_device, check, cross_entropy, was_recomputed
from torch_models import CLASSES, labels, tower

pytestmark = any_device


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = tower(10), nn.Linear(64, CLASSES)
        self.gain = nn.Parameter(torch.ones(64))

    def forward(self, x):
        return self.head(self.encoder(x))

    def classify(self, x):
        hidden = self.encoder(x).sin().cos() * self.gain
        return self.head(hidden.exp().tanh())


def parts():
    return Parts(), torch.randn(2048, 64), labels(2048)


def calling(function):
    def wrap(train, trainee):
        trainee.loss = lambda x, y: cross_entropy(function(trainee.model, x), y)
        return train

    return wrap


CALLS = {
    "its modules": lambda model, x: model.head(model.encoder(x)),
    "another method": lambda model, x: model.classify(x),
    "forward itself": lambda model, x: model.forward(x),
    "layer by layer": lambda model, x: nn.Sequential(*model.encoder, model.head)(x),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_model_need_not_be_called(name):
    check("limit_memory", parts(), "60%", wrap=calling(CALLS[name]))


def test_forward_may_be_replaced():
    def replaced(train, trainee):
        trainee.model.forward = trainee.model.classify
        return train

    check("limit_memory", parts(), "60%", wrap=replaced)


def test_a_layer_that_is_added_later_is_planned():
    def extended(train, trainee):
        trainee.model.encoder.extend([nn.Tanh(), nn.Softsign()])
        return train

    check("limit_memory", parts(), "60%", wrap=extended)


def test_a_step_that_calls_no_module_raises_before_any_gradient():
    model, x, _ = parts()
    limit = limit_memory(model, "1GiB", verbose=0)
    with pytest.raises(remate.UnsupportedError, match="never saw"):
        (x * model.gain).sum().backward()
    assert model.gain.grad is None
    limit.remove()
    (x * model.gain).sum().backward()
    assert torch.equal(model.gain.grad, x.sum(0))


def test_a_penalty_on_the_weights_may_have_its_own_backward():
    def penalised(_, trainee):
        def step(x, y):
            loss = trainee.loss(x, y)
            loss.backward()
            trainee.model.head.weight.square().sum().backward()
            trainee.optimizer.step()
            trainee.optimizer.zero_grad()
            return loss

        return step

    check("limit_memory", parts(), "60%", wrap=penalised)


def test_accelerate_cannot_unwrap_a_limit():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    try:
        eager, ours = (Trainee(*setup) for setup in [parts()] * 2)
        eager.train(eager.loop_step)
        ours.model = accelerator.prepare(ours.model)
        train, limit = ours.budgeted("limit_memory", "60%")
        ours.model = accelerator.unwrap_model(ours.model, keep_fp32_wrapper=False)
        ours.train(train, limit)
    finally:
        accelerator.state._reset_state(reset_partial_state=True)
    ours.assert_equals(eager)
    assert was_recomputed(limit.plan)
