"""Seeded random networks keep the promises. REMATE_TEST_SEEDS sets how many."""

import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from torch_checks import Trainee, any_device, check
from torch_models import CLASSES, labels

pytestmark = any_device
WIDTH = 16


def convolution(size):
    return nn.Conv2d(WIDTH, WIDTH, size, padding=size // 2, bias=size == 1)


LAYERS = [
    lambda: convolution(3),
    lambda: convolution(1),
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.BatchNorm2d(WIDTH),
    lambda: nn.GroupNorm(4, WIDTH),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.Dropout(0.2),
    lambda: nn.Dropout2d(0.2),
    lambda: nn.Sequential(convolution(1), nn.ReLU(inplace=True)),
    lambda: nn.AvgPool2d(3, 1, 1),
    lambda: nn.Softmax(-1),
    nn.GELU,
    nn.SiLU,
    nn.Tanh,
]
JOINS = [
    lambda x, y: x + y,
    lambda x, y: x * y.sigmoid(),
    lambda x, y: x.transpose(2, 3) - y,
    lambda x, y: torch.cat([x[:, :5], y[:, 5:]], 1),
    lambda x, y: torch.where(x > 0, x, y),
    lambda x, y: (x + 1).mul_(0.5).add_(y),
    lambda x, y: functional.scaled_dot_product_attention(x.contiguous(), *[y.contiguous()] * 2),
    lambda x, y: x + y.detach() * torch.rand_like(x),
]
OPTIMIZERS = [
    torch.optim.AdamW,
    torch.optim.Adagrad,
    lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
]


class RandomNetwork(nn.Module):
    """Each layer's result may be joined with any earlier one. A layer may be used twice."""

    def __init__(self, dice):
        super().__init__()
        count = dice.randint(8, 14)
        self.stem = convolution(3)
        self.layers = nn.ModuleList(dice.choice(LAYERS)() for _ in range(count))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.wiring = [
            (dice.randrange(count), dice.randrange(2 * len(JOINS)), dice.randint(0, at))
            for at in range(count)
        ]
        dice.choice(self.layers).requires_grad_(False)

    def forward(self, x):
        made = [self.stem(x)]
        for layer, join, other in self.wiring:
            x = self.layers[layer](made[-1])
            made.append(JOINS[join](x, made[other]) if join < len(JOINS) else x.sin())
        return self.head(made[-1].mean((2, 3)))


@pytest.mark.parametrize("seed", range(int(os.environ.get("REMATE_TEST_SEEDS", 9))))
def test_budget_holds_and_training_is_unchanged(seed):
    dice = random.Random(seed)
    setup = RandomNetwork(dice), torch.randn(32, WIDTH, WIDTH, WIDTH), labels(32)
    interface = ["compile_step", "limit_memory"][seed % 2]
    optimizer = dice.choice(OPTIMIZERS)
    plan = check(interface, setup, "min", optimizer=optimizer).plan

    ours = Trainee(*setup, optimizer)
    budget = dice.randint(plan.peak_bytes, plan.plain_peak_bytes)
    assert max(ours.train(ours.budgeted(interface, budget)[0])) <= budget
