"""Kernels that write behind the dispatcher, as those of Liger and other extensions do."""

import ctypes

import numpy
import pytest
import torch
from torch import nn

from torch_checks import Trainee, check
from torch_models import perceptron, tower

pytestmark = [
    pytest.mark.parametrize("interface", ["limit_memory", "compile_step"]),
]


def by_pointer(tensor):
    start = ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float))
    return numpy.ctypeslib.as_array(start, tuple(tensor.shape))


def by_numpy(tensor):
    return tensor.detach().numpy()


def from_an_extension(tensor):
    """C++ takes the pointer without any call that Python could see."""
    with torch._C.DisableTorchFunction():
        return by_pointer(tensor)


class Scale(torch.autograd.Function):
    """It scales its input and its gradient where they lie, and does not mark them dirty."""

    @staticmethod
    def forward(ctx, x, array_of):
        ctx.array_of = array_of
        array_of(x)[:] *= 1.5
        return x

    @staticmethod
    def backward(ctx, gradient):
        ctx.array_of(gradient)[:] *= 1.5
        return gradient, None


class Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, array_of):
        result = torch.zeros_like(x)
        array_of(result)[:] = array_of(x) / 2
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2, None


class Spoil(torch.autograd.Function):
    """Its backward leaves its result in the tensor that it saved."""

    @staticmethod
    def forward(ctx, x, array_of):
        ctx.array_of = array_of
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        ctx.array_of(x)[:] *= 2 * ctx.array_of(gradient)
        return x, None


class Kernel(nn.Module):
    def __init__(self, function, array_of):
        super().__init__()
        self.linear, self.function, self.array_of = nn.Linear(64, 64), function, array_of

    def forward(self, x):
        hidden = self.linear(x)
        before = (hidden + 1).sin()
        return self.function.apply(hidden, self.array_of).sin() * before


@pytest.mark.parametrize("array_of", [by_pointer, by_numpy, from_an_extension])
@pytest.mark.parametrize("function", [Scale, Fill, Spoil])
def test_a_kernel_that_writes_unseen(interface, function, array_of):
    setup = perceptron(Kernel(function, array_of), tower(2), Kernel(function, array_of))
    check(interface, setup, "min")

    eager, ours = Trainee(*setup), Trainee(*setup)
    eager.train(eager.loop_step)
    ours.train(ours.budgeted(interface, "1GiB")[0])
    ours.assert_equals(eager)


def test_an_op_that_writes_more_than_its_schema_says(interface):
    layers = (each for _ in range(16) for each in (nn.Linear(64, 64), nn.RReLU()))
    check(interface, perceptron(*layers), "50%")
