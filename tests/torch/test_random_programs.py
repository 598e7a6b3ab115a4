"""Seeded random programs keep the promises. REMATE_TEST_SEEDS sets how many."""

import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from torch_checks import Trainee, any_device, was_recomputed
from torch_loops import compare
from torch_models import CLASSES, DEVICE, labels

pytestmark = any_device
WIDTH, ROWS = 32, 512


def write_through_a_view(program, x, y):
    result = x * 1.5
    earlier = result + y
    result[:, ::2].mul_(0.5).add_(y[:, 1::2])
    return result + earlier.sin()


def write_through_data(program, x, y):
    result = x + y
    earlier = (result + 1).cos()
    result.data.clamp_(-1, 1)
    return result.sin() * earlier


def assign_rows(program, x, y):
    result = x.clone()
    rows = torch.randperm(ROWS, device=DEVICE)[:100]
    result[rows] = y[rows].to(result.dtype)
    return result


def reshape_in_place(program, x, y):
    result = (x - y).unsqueeze_(0).transpose_(1, 2)
    return result.sin()[0].t()


def scale_by_a_changing_buffer(program, x, y):
    result = (x + program.average).tanh()
    program.average.lerp_(y.detach().float().mean(0), 0.25)
    return result


def replace_a_buffer(program, x, y):
    program.total = program.total + x.detach().float().mean()
    return x * program.total.cos()


def count_calls(program, x, y):
    program.calls += 1
    return x.sin() * (1 + program.calls % 3) if program.calls % 2 else x.cos()


def branch_on_data(program, x, y):
    return (x * y).tanh() if x[0, 0].item() > y[1, 1].item() else x + y


def halve_the_gradient(program, x, y):
    result = x * y.sigmoid()
    if result.requires_grad:
        result.register_hook(lambda gradient: gradient / 2)
    return result


def in_half_precision(program, x, y):
    with torch.autocast(DEVICE, torch.bfloat16):
        return (program.layers[0](x).tanh() @ program.layers[1].weight).float()


def without_gradients(program, x, y):
    with torch.no_grad():
        gate = program.layers[1](y).sigmoid_()
    return x * gate


def reseed(program, x, y):
    with torch.random.fork_rng([0] if DEVICE == "cuda" else []):
        torch.manual_seed(5)
        return x * torch.rand_like(x)


STATEMENTS = [
    *(write_through_a_view, write_through_data, assign_rows, reshape_in_place),
    *(scale_by_a_changing_buffer, replace_a_buffer, count_calls, branch_on_data),
    *(halve_the_gradient, in_half_precision, without_gradients, reseed),
    lambda program, x, y: program.layers[0](x).tanh(),
    lambda program, x, y: program.layers[1](x).relu_(),
    lambda program, x, y: program.layers[2](x) * y.tanh(),
    lambda program, x, y: functional.linear(x, program.layers[0].weight.t()).sin(),
    lambda program, x, y: program.norm(x),
    lambda program, x, y: functional.dropout(x, 0.3),
    lambda program, x, y: functional.rrelu(x, training=True),
    lambda program, x, y: x * torch.empty_like(x).uniform_(0.5, 1.5),
    lambda program, x, y: x * program.dice.uniform(0.5, 1.5),
    lambda program, x, y: torch.cat([x.chunk(2, 1)[1], y[:, 3:19]], 1).sin(),
    lambda program, x, y: x * y[:1].expand_as(x).cos(),
    lambda program, x, y: x.view_as(x).detach() * y.sin() + x,
    lambda program, x, y: x.gather(1, y.argsort(dim=1, stable=True)),
    lambda program, x, y: x + x[y[:, 0] > y[:, 1]].tanh().sum(0) / ROWS,
    lambda program, x, y: torch.view_as_real(torch.complex(x.float(), y.float()).conj().sin())[
        ..., 1
    ].tanh(),
    lambda program, x, y: (x * -0.0).copysign(y) + x.softmax(1),
]


class Program(nn.Module):
    """Each statement takes the latest result and any earlier one."""

    def __init__(self, dice):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm, self.head = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, CLASSES)
        self.register_buffer("average", torch.zeros(WIDTH))
        self.register_buffer("total", torch.zeros(()))
        self.calls, self.dice = 0, random.Random(dice.random())
        self.layers[2].register_forward_hook(lambda _, inputs, output: output + inputs[0])
        self.layers[2].bias = self.layers[0].bias
        self.lines = [
            (dice.randrange(len(STATEMENTS)), dice.randint(max(0, at - 3), at)) for at in range(14)
        ]

    def forward(self, x):
        made = [self.layers[0](x)]
        for statement, other in self.lines:
            made.append(STATEMENTS[statement](self, made[-1], made[other]).tanh())
            made[: max(0, len(made) - 4)] = [None] * max(0, len(made) - 4)
        return self.head(made[-1])


@pytest.mark.parametrize("seed", range(int(os.environ.get("REMATE_TEST_SEEDS", 24))))
def test_budget_holds_and_training_is_unchanged(seed):
    dice = random.Random(seed)
    setup = Program(dice), torch.randn(ROWS, WIDTH), labels(ROWS)
    interface = "compile_step" if seed % 8 == 7 else "limit_memory"
    eager = Trainee(*setup)
    plain_peak = max(eager.train(eager.loop_step))

    def train_within(budget):
        ours = Trainee(*setup)
        train, planned = ours.budgeted(interface, budget)
        plans = []

        def step(x, y):
            loss = train(x, y)
            plans.append(planned.plan)
            return loss

        for peak, plan in zip(ours.train(step), plans, strict=True):
            assert peak <= plan.budget_bytes
        ours.assert_equals(eager)
        assert ours.model.calls == eager.model.calls
        return plans

    plans = train_within("min")
    assert all(map(was_recomputed, plans))
    smallest = max(plan.budget_bytes for plan in plans)
    assert smallest < plain_peak
    train_within(dice.randint(smallest, plain_peak))


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x * 16).round() / 16

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].expand(6, -1, -1).cos().mean(0)


def contrastive(model, x, y):
    scores = model(x) @ model(x.flip(0)).t()
    return functional.cross_entropy(scores.float(), torch.arange(ROWS, device=DEVICE))


def self_distilled(model, x, y):
    output = model(x)
    with torch.no_grad():
        target = model(x.flip(0)).softmax(1)
    return functional.kl_div(output.log_softmax(1), target, reduction="batchmean")


def penalised(model, x, y):
    x = x.detach().requires_grad_()
    loss = functional.cross_entropy(model(x), y)
    return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


LOSSES = [
    *(contrastive, self_distilled, penalised),
    lambda model, x, y: functional.cross_entropy(model(x).repeat(1, 20), y, label_smoothing=0.1),
    lambda model, x, y: (Rounding.apply(model(x)) - functional.one_hot(y, CLASSES)).abs().mean(),
]
OPTIMIZERS = [
    lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
    lambda weights: torch.optim.AdamW(weights, fused=True),
    lambda weights: torch.optim.Adam(weights, amsgrad=True, foreach=True),
    torch.optim.Adagrad,
    torch.optim.RMSprop,
]


def once(losses):
    losses().backward()


def accumulated(losses):
    for _ in range(2):
        losses().backward()


def summed(losses):
    (losses() + losses()).backward()


def one_after_the_other(losses):
    for loss in (losses(), losses()):
        loss.backward()


def twice(losses):
    loss = losses()
    loss.backward(retain_graph=True)
    loss.square().backward()


@pytest.mark.parametrize("seed", range(int(os.environ.get("REMATE_TEST_SEEDS", 15))))
def test_under_any_loss_optimizer_wrapper_and_number_of_passes(seed):
    dice = random.Random(1000 + seed)
    models = [Program(dice), nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    loss, optimizer = LOSSES[seed % len(LOSSES)], dice.choice(OPTIMIZERS)
    backward = dice.choice([once, accumulated, summed, one_after_the_other, twice])
    wrapper = dice.choice([lambda model: model, torch.autocast(DEVICE, torch.bfloat16)])

    def step(models, optimizers, x, y):
        model = wrapper(lambda x: models[0](models[1](x)))
        backward(lambda: loss(lambda x: model(x).float(), x, y))
        nn.utils.clip_grad_norm_(models[0].parameters(), 1.0)
        for each in optimizers:
            each.step()
            each.zero_grad()

    batch = torch.randn(ROWS, WIDTH), labels(ROWS)
    plain, ours = compare(models, batch, step, "min", optimizer=optimizer)
    assert ours.count_tanh() > plain.count_tanh()
    smallest = ours.budget_bytes
    compare(models, batch, step, dice.randint(smallest, 2 * plain.peak), optimizer=optimizer)
