"""ATen computes a few calls in another way under any dispatch mode, and the tape is one."""

import contextlib
import itertools
import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_samples
from remate.torch._compat import modes
from remate.torch._tape.apart import Shield
from torch_checks import any_device, differences, was_recomputed
from torch_loops import compare, descend
from torch_models import DEVICE, labels, tower

pytestmark = [any_device, pytest.mark.filterwarnings("ignore")]


def weighted_and_smoothed(output, y):
    options = {"ignore_index": 1, "label_smoothing": 0.5}
    parts = zip(output.chunk(4), y.chunk(4), torch.rand(4, 64, device=DEVICE), strict=True)
    return sum(functional.cross_entropy(*part, **options) for part in parts)


def broadcast_product(output, y):
    return (output.view(-1, 4, 8) @ torch.randn(1, 8, 4, device=DEVICE)).square().mean()


def spectral_scale(output, y):
    return output.square().mean() / torch.linalg.matrix_norm(output.detach(), 2)


def gradient_of_a_product(output, y):
    total = (1 + output / 8).cumprod(1).prod(1).log().sum()
    return torch.autograd.grad(total, output, create_graph=True)[0].square().mean()


@pytest.mark.parametrize(
    "loss", [weighted_and_smoothed, broadcast_product, spectral_scale, gradient_of_a_product]
)
@pytest.mark.parametrize("is_inside", [False, True])
def test_training_is_unchanged(loss, is_inside):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = tower(16)

        def forward(self, x, y):
            return loss(self.body(x), y) if is_inside else self.body(x)

    step = descend(lambda model, x, y: model(x, y) if is_inside else loss(model(x, y), y))
    _, ours = compare([Model()], (torch.randn(1024, 64), labels(1024)), step, "90%")
    assert was_recomputed(ours.limit.plan)


@contextlib.contextmanager
def shielded_mode():
    with Shield(), modes.Calling(lambda op, args, kwargs: op(*args, **kwargs)):
        yield


def results_of(op, sample, learns, context):
    def fresh(tensor):
        return tensor.detach().clone().requires_grad_(learns and tensor.requires_grad)

    def learning(values):
        return [each for each in tree_leaves(values) if getattr(each, "requires_grad", False)]

    args, kwargs = tree_map_only(torch.Tensor, fresh, ((sample.input, *sample.args), sample.kwargs))
    torch.manual_seed(0)
    with context():
        results = op.op(*args, **kwargs)
        if outputs := learning(results):
            given = [torch.randn_like(each) for each in outputs]
            options = {"create_graph": True, "allow_unused": True}
            results = (
                results,
                torch.autograd.grad(outputs, learning((args, kwargs)), given, **options),
            )
    return dict(enumerate(each for each in tree_leaves(results) if torch.is_tensor(each)))


OPS = {name: op for name, op in torch_samples.reproducible_ops().items() if "empty" not in name}
KNOWN = ["cumprod", "masked_fill", "matmul", "__rmatmul__", "norm.nuc", "prod", "sparse.mm.reduce"]
KNOWN += [f"linalg.{name}" for name in ("cond", "eigvalsh", "matrix_norm", "vander", "svdvals")]
TRIES_ALL = os.environ.get("REMATE_TEST_SAMPLES") == "all"


@pytest.mark.parametrize("name", OPS if TRIES_ALL else KNOWN + random.Random(0).sample([*OPS], 20))
def test_no_other_call_diverges(name):
    op = OPS[name]
    samples = list(
        itertools.islice(op.sample_inputs(DEVICE, torch.float32, op.supports_autograd), 120)
    )
    compared = 0
    for sample, learns in itertools.product(samples[:: 1 + len(samples) // 32], (False, True)):
        try:
            plain = results_of(op, sample, learns, contextlib.nullcontext)
            differences(plain, plain)
        except (RuntimeError, TypeError, AssertionError):  # the last is for want of a GPU
            continue
        assert not differences(results_of(op, sample, learns, shielded_mode), plain), sample
        compared += 1
    if not compared:
        pytest.skip("PyTorch itself runs none of its samples here")
