"""Calls that a trace would get wrong, and whose schemas do not tell the whole story."""

import functools
import random

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint

from torch_checks import any_device, was_recomputed
from torch_forcing import ENTRY_POINTS, Forced, Run
from torch_models import DEVICE


class Between(nn.Module):
    """Puts a function or a layer between two layers, which make and use rows of 16."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(16, 16), middle, nn.Linear(16, 16)
        self.register_buffer("batch", torch.randn(32, 16))

    def forward(self):
        return self.last(self.middle(self.first(self.batch)))


def forced(middle):
    return Forced(Between(middle).to(DEVICE))


def addcdiv(x):
    return x.clone().addcdiv_(x.sin(), x.cos() + 2, value=0.3)


def largest(x):
    return x * x.max()


def pythons_max(x):
    return x * max(x[0, 0] * 0, x[0, 1] * 0)


def numpy_noise(x):
    return x * torch.from_numpy(numpy.random.rand(32, 16)).to(x)


def python_noise(x):
    return x * random.random()


class Twice(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(self.layer(x).tanh())


class Checkpointed(nn.Module):
    """Its input gets three gradients, so the order of their sum shows."""

    def __init__(self, layer, use_reentrant):
        super().__init__()
        self.layer, self.use_reentrant = layer, use_reentrant

    def body(self, x):
        return self.layer(x) * x.sin()

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=self.use_reentrant) + x.cos()


def lazy_layers():
    lazy = nn.LazyConv1d(4, 3, padding=1), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(16)
    return nn.Sequential(nn.Unflatten(1, (2, 8)), *lazy, nn.Dropout())


@torch.library.custom_op("remate_tests::untagged_dropout", mutates_args=())
def untagged_dropout(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mask = torch.rand_like(x) > 0.5
    return x * mask, mask


untagged_dropout.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x, dtype=bool)))
untagged_dropout.register_autograd(
    lambda ctx, gradient, _: gradient * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() + torch.randn_like(gradient)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(16, 16, num_layers=2, dropout=0.25)

    def forward(self, x):
        return self.layers(x.view(8, 4, 16))[0].flatten(0, 1)


def flexible_attention(x):
    """On the CPU it has no backward."""
    heads = x.view(1, 1, 32, 16) if x.is_cuda else x.detach().view(1, 1, 32, 16)
    mixed = flex_attention(heads, heads, heads, lambda score, _, __, row, key: score + (row - key))
    return x * mixed[0, 0]


def condition(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def each_of_a_list(x):
    parts = torch._foreach_mul([x.sin(), x.cos()], 3.0)
    torch._foreach_add_(parts, [x, x])
    return parts[0] * parts[1]


def into_a_buffer(x):
    return x * torch.matmul(x.detach(), x.detach()[:16], out=x.new_empty(0))


def hooked(x):
    x.register_hook(lambda gradient: gradient * 2)
    return x.sin()


UNTRACED = {
    "addcdiv": lambda: lambda x: torch.addcdiv(x, x.sin(), x.cos() + 2, value=0.3),
    "spectral norm": lambda: Twice(nn.utils.spectral_norm(nn.Linear(16, 16))),
    "parametrized spectral norm": lambda: Twice(spectral_norm(nn.Linear(16, 16))),
    "reentrant checkpoint": lambda: Checkpointed(nn.Tanh(), use_reentrant=True),
    "norm in a checkpoint": lambda: Checkpointed(nn.BatchNorm1d(16), use_reentrant=False),
    "max of a whole tensor": lambda: largest,
    "Python's max": lambda: pythons_max,
    "NumPy's noise": lambda: numpy_noise,
    "Python's noise": lambda: python_noise,
    "lazy layers": lazy_layers,
    "untagged dropout": lambda: lambda x: untagged_dropout(x)[0],
    "custom Function": lambda: NoisyGradient.apply,
    "RReLU": nn.RReLU,
    "RReLU in place": lambda: nn.RReLU(inplace=True),
    "LSTM": Recurrent,
    "poisson": lambda: lambda x: x * torch.poisson(x.detach().abs() + 1),
    "multinomial": lambda: lambda x: x * x.gather(1, torch.multinomial(x.softmax(1), 1)),
    "flex_attention": lambda: flexible_attention,
    "cond": lambda: condition,
    "foreach": lambda: each_of_a_list,
    "out": lambda: into_a_buffer,
    "hook": lambda: hooked,
}


def masked_write(x):
    x = x.sin()
    x[x > 0.5] = 0.0
    x[:, torch.arange(4, device=x.device) * 2] = x[:, :4] * 2
    return x


TRACED = {
    "checkpoint": lambda: Checkpointed(nn.Dropout(), use_reentrant=False),
    "norm twice": lambda: Twice(nn.BatchNorm1d(16)),
    "max of each row": lambda: lambda x: x * x.max(1, keepdim=True).values,
    "repeated indices": lambda: lambda x: x[torch.arange(32, device=x.device) // 3],
    "masked write": lambda: masked_write,
    "integer division": lambda: lambda x: x * (7 // (x.long().abs() + 1)),
    "dropout in place": lambda: functools.partial(functional.dropout, p=0.15, inplace=True),
}


def check(make, entry_point, **options):
    model = forced(make())
    run = Run(model, entry_point, **options)
    assert run.differences_from(Run(model)) == []
    assert was_recomputed(run.planned.plan)
    return run


@any_device
@pytest.mark.parametrize("name", UNTRACED)
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_call_that_a_trace_might_change_runs_as_written(backend, entry_point, name, capsys):
    check(UNTRACED[name], entry_point, backend=backend, verbose=1)
    printed = capsys.readouterr().out
    assert ("Inductor is not used" in printed) == (backend == "inductor")
    assert entry_point == "limit_memory" or "runs eagerly" in printed


@any_device
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_addcdiv_in_place(entry_point):
    """Only some releases of Dynamo can be told to leave it whole."""
    check(lambda: addcdiv, entry_point)


@any_device
@pytest.mark.parametrize("name", TRACED)
def test_a_known_call_keeps_the_trace(name):
    assert check(TRACED[name], "compile_step").is_traced
