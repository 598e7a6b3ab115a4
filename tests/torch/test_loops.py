"""The loops that people write around a limited model."""

import gc

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import remate
from remate.torch import limit_memory, measure
from torch_checks import Trainee, any_device, check, size_of, was_recomputed
from torch_models import DEVICE, llama, perceptron, tower

pytestmark = any_device


def stateful_perceptron():
    return perceptron(nn.BatchNorm1d(64), nn.Dropout(0.15))


def wide_perceptron():
    """Its weights are as large as its activations."""
    model = nn.Sequential(*(each for _ in range(8) for each in (nn.Linear(256, 256), nn.Tanh())))
    return model, torch.randn(256, 256), torch.randint(256, (256,))


def check_loop(backward, budget="5.5MB", setup=None, **options):
    """`backward(model, x, y)` returns the loss once it has left the gradients."""

    def with_backward(_, trainee):
        def step(x, y):
            loss = backward(trainee.model, x, y)
            trainee.optimizer.step()
            trainee.optimizer.zero_grad()
            return loss

        return step

    return check(
        "limit_memory", setup or stateful_perceptron(), budget, wrap=with_backward, **options
    )


def test_accumulation_holds_no_second_set_of_gradients():
    def backward(model, x, y):
        for _ in range(2):
            loss = cross_entropy(model(x), y)
            loss.backward()
        return loss

    setup = wide_perceptron()
    limit = check_loop(backward, "min", setup)
    assert limit.plan.peak_bytes < 5 * size_of(list(setup[0].parameters()))


def test_a_loop_that_holds_the_previous_outputs():
    def holding(_, trainee):
        def steps(x, y):
            for _ in range(2):
                outputs = trainee.model(**x)
                outputs.loss.backward()
                trainee.optimizer.step()
                trainee.optimizer.zero_grad()
            return outputs.loss

        return steps

    check("limit_memory", llama(), "min", wrap=holding)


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

    check_loop(backward, bound="budget_bytes")


def test_retain_graph_and_a_gradient_of_another_layout():
    def backward(model, x, y):
        output = model(x)
        output.sum().backward(retain_graph=True)
        loss = cross_entropy(output, y)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            output.sum().backward()
        return loss

    check_loop(backward, bound="budget_bytes")


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = tower(8), nn.Linear(64, 4), nn.Linear(64, 4)

    def forward(self, x):
        hidden = self.body(x)
        return self.left(hidden), self.right(hidden), hidden.argmax(1)


def test_unused_output_leaves_none_and_the_input_gets_its_gradient():
    eager, ours = TwoHeads().to(DEVICE), TwoHeads().to(DEVICE)
    ours.load_state_dict(eager.state_dict())
    limit = limit_memory(ours, "75%", verbose=0)
    source = torch.randn(2048, 64, device=DEVICE, requires_grad=True)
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


def test_the_loss_is_planned_with_the_model():
    def backward(model, x, y):
        loss = model(x).repeat(1, 8).softmax(1).square().mean()
        loss.backward()
        return loss

    check_loop(backward, "5MB", perceptron())


def test_reserve_is_added_to_the_resident_bytes():
    model, x, _ = perceptron()
    resident = []
    for reserve in (None, "3MB"):
        limit = limit_memory(model, "1GiB", reserve=reserve, verbose=0)
        model(x).sum().backward()
        model.zero_grad()
        resident.append(limit.plan.resident_bytes)
    assert resident[1] - resident[0] == 3_000_000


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


def test_grad_scaler_with_clipping_and_an_overflow():
    def scaled(_, trainee):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**26, backoff_factor=2.0**-12)

        def step(x, y):
            with torch.autocast(DEVICE, torch.float16):
                loss = trainee.loss(x, y)
            scaler.scale(loss).backward()
            scaler.unscale_(trainee.optimizer)
            nn.utils.clip_grad_norm_(trainee.model.parameters(), 0.01)
            scaler.step(trainee.optimizer)
            scaler.update()
            trainee.optimizer.zero_grad()
            assert scaler.get_scale() == 2.0**14
            return loss

        return step

    check("limit_memory", perceptron(), "80%", wrap=scaled)


def test_two_passes_while_gradients_accumulate():
    def backward(model, x, y):
        for _ in range(2):
            loss = (model(x) * model(x.flip(0))).mean()
            loss.backward()
        return loss

    check_loop(backward, "min", wide_perceptron(), bound="budget_bytes")


def test_generator_and_discriminator():
    """The limited discriminator sees two batches for its own step, and one for the generator's."""
    noise, real = torch.randn(2, 2048, 16, device=DEVICE)
    results = []
    for budget in (None, 6_000_000):
        torch.manual_seed(0)
        maker, critic = nn.Linear(16, 16).to(DEVICE), stateful_perceptron()[0]
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (maker, critic)]
        limit = budget and limit_memory(
            critic, budget, optimizer=optimizers[1], reserve="1MB", verbose=0
        )

        def train(maker=maker, critic=critic, optimizers=optimizers):
            for _ in range(2):
                fake = maker(noise)
                optimizers[1].zero_grad()
                (critic(fake.detach()).square().mean() - critic(real).square().mean()).backward()
                optimizers[1].step()
                optimizers[0].zero_grad()
                critic(fake).square().mean().neg().backward()
                optimizers[0].step()

        peak = size_of(critic.state_dict(), noise, real) + measure(train).added_bytes
        results.append((peak, maker.state_dict(), critic.state_dict()))
    assert results[1][0] <= budget < results[0][0]
    assert was_recomputed(limit.plan)
    torch.testing.assert_close(results[0][1:], results[1][1:], rtol=0, atol=0)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapters = nn.ModuleDict({name: tower(1) for name in ("policy", "critic")})
        self.active = "policy"

    def forward(self, x):
        return x + self.adapters[self.active](x)


def test_adapter_switched_between_two_forward_passes():
    def backward(model, x, y):
        losses = []
        for model[2].active in ("policy", "critic"):
            losses.append(cross_entropy(model(x), y))
        sum(losses).backward()
        return losses[0]

    check_loop(backward, "6MB", perceptron(Adapted()), bound="budget_bytes")


@pytest.mark.parametrize("kind", ["forward", "backward", "tensor", "parameter"])
def test_hooks_added_later_run_once_a_step(kind):
    calls = []

    def hooked(train, trainee):
        layer, seen = trainee.model[1][2], []
        calls.append(seen)

        def halve(tensor):
            seen.append(kind)
            return tensor / 2

        def on_output(module, inputs, output):
            output.register_hook(halve)

        def step(x, y):
            if len(trainee.losses) == 1:
                {
                    "forward": lambda: layer.register_forward_hook(lambda *all: halve(all[2])),
                    "backward": lambda: layer.register_full_backward_pre_hook(
                        lambda _, gradients: (halve(gradients[0]),)
                    ),
                    "tensor": lambda: layer.register_forward_hook(on_output),
                    "parameter": lambda: layer.weight.register_hook(halve),
                }[kind]()
            return train(x, y)

        return step

    check("limit_memory", perceptron(), "5MB", wrap=hooked, bound="budget_bytes")
    assert calls == [[kind] * 2] * 2


def test_torch_func_is_refused():
    model, x, _ = perceptron()
    limit_memory(model, "1GiB", verbose=0)
    with pytest.raises(remate.UnsupportedError, match=r"torch\.func"):
        torch.func.grad(lambda x: model(x).sum())(x)
