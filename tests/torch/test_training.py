"""Layers and batches that must train as they do eagerly, through both interfaces."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import remate
from torch_checks import Trainee, any_device, check, differences, repeated_kinds
from torch_models import DEVICE, labels, perceptron, tower

pytestmark = [
    any_device,
    pytest.mark.parametrize("interface", ["limit_memory", "compile_step"]),
]


class Siblings(nn.Module):
    """Two dropouts that the data flow leaves in either order, and a norm that is used twice."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(64)

    def forward(self, x):
        first, second = functional.dropout(x, 0.15), functional.dropout(x, 0.5)
        return self.norm(second) * self.norm(first) + torch.randn_like(x)


def test_repeats_replay_masks_and_leave_statistics_alone(interface, tmp_path):
    planned = check(interface, perceptron(Siblings(), Siblings(), Siblings()), "min")
    dropout = "native_dropout" if DEVICE == "cuda" else "bernoulli_"
    assert {dropout, "native_batch_norm"} <= repeated_kinds(planned, tmp_path)


class Sharing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(64, 64) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        # These two get the very same tensor as their gradient.
        self.left, self.right = (nn.Parameter(torch.randn(64)) for _ in range(2))
        self.transposed = nn.Parameter(torch.randn(64, 64).t() / 8)

    def forward(self, x):
        x = self.tied(self.frozen(self.first(x).tanh()).tanh()) + (self.left + self.right)
        return self.first(x @ self.transposed)


def test_tied_frozen_and_unused_parameters(interface):
    check(interface, perceptron(Sharing()))


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = self.linear(x)
        before = y * 2
        y[:, :32] *= self.calls.clone()
        y += torch.tensor([0.5], device=DEVICE).mul_(2)
        y.t_().t_()
        return functional.relu(y, inplace=True) + before.sin()


def test_in_place_ops_and_buffers(interface):
    check(interface, perceptron(InPlace(), InPlace()), "min")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].square()  # not the true one, so that it shows


class Custom(nn.Module):
    def forward(self, x):
        return Cube.apply(x)


def test_custom_function(interface):
    check(interface, perceptron(Custom()))


@torch.library.custom_op("remate_tests::soft_sign", mutates_args=())
def soft_sign(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs())


soft_sign.register_fake(torch.empty_like)
soft_sign.register_autograd(
    lambda ctx, gradient: gradient * (1 - ctx.saved_tensors[0].abs()).square(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator(DEVICE).manual_seed(7)

    def forward(self, x):
        return soft_sign(x) * torch.rand(x.shape, generator=self.generator, device=DEVICE)


def test_custom_op_and_private_generator(interface, tmp_path):
    planned = check(interface, perceptron(Noisy(), Noisy(), Noisy()), "min")
    assert "rand" in repeated_kinds(planned, tmp_path)


class Checkpointed(nn.Module):
    def __init__(self, use_reentrant):
        super().__init__()
        self.body, self.use_reentrant = nn.Sequential(tower(2), nn.Dropout()), use_reentrant

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=self.use_reentrant)


def test_the_models_own_checkpoints_are_replaced(interface):
    check(interface, perceptron(Checkpointed(False), Checkpointed(False)), "60%")


def test_a_reentrant_checkpoint_runs_as_written(interface):
    check(interface, perceptron(Checkpointed(True), Checkpointed(False)), "min")


def test_autocast(interface):
    def under_autocast(train, trainee):
        eager_loss = trainee.loss
        trainee.loss = torch.autocast(DEVICE)(eager_loss)
        return train if train == trainee.loop_step else torch.autocast(DEVICE)(train)

    check(interface, perceptron(Sharing(), nn.LayerNorm(64)), "80%", wrap=under_autocast)


def test_eval_and_a_changed_attribute_are_noticed(interface):
    def changing(train, trainee):
        def step(x, y):
            count = len(trainee.losses)
            trainee.model.train(count != 1)
            trainee.model[2].p = 0.3 if count == 2 else 0.5
            return train(x, y)

        return step

    check(interface, perceptron(nn.Dropout(), nn.BatchNorm1d(64)), wrap=changing)


def test_smaller_and_larger_batches_stay_within_the_budget(interface):
    bound = "budget_bytes" if interface == "limit_memory" else "peak_bytes"
    batches = [(torch.randn(size, 16), labels(size)) for size in (1500, 1, 2048, 1500)]
    planned = check(interface, perceptron(), "4MB", batches=batches, bound=bound)
    assert planned.plan.budget_bytes == 4_000_000


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = tower(8)

    def forward(self, pair, *, extras, scale=1.0):
        hidden = self.body(pair[0] + pair[1] * extras["gate"]) * scale
        return Output(loss=hidden.square().mean(), parts={"first": hidden[:, 0]})


class Output(dict):
    loss = property(lambda self: self["loss"])


def test_keyword_and_nested_inputs(interface):
    pair = (torch.randn(2048, 64), torch.randn(2048, 64))
    x = {"pair": pair, "extras": {"gate": torch.rand(64)}, "scale": 2.0}
    check(interface, (Nested(), x, None), "90%")


def test_impossible_budget_changes_nothing_and_names_one_that_works(interface):
    setup = perceptron(nn.BatchNorm1d(64), nn.Dropout())
    trainee = Trainee(*setup)
    random_state = torch.get_rng_state()
    with pytest.raises(remate.BudgetError, match="resident") as caught:
        trainee.budgeted(interface, "1MB")[0](trainee.x, trainee.y)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert differences(trainee.model.state_dict(), setup[0].state_dict()) == []
    check(interface, setup, caught.value.smallest_budget)
