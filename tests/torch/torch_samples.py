"""PyTorch's own samples of its ops and layers, as modules that make those calls."""

import copy
import functools
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from torch_models import DEVICE

# The import would forbid every later test to set a backend's flags.
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal import common_methods_invocations, common_modules

# Samples of random ops reseed around each call, which would hide a repeat that draws anew.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def _fresh(argument):
    """A weight becomes an activation, which a plan can drop and a call can write to."""
    if isinstance(argument, nn.Parameter):
        return argument.clone()
    if type(argument) in (list, tuple):
        return type(argument)([_fresh(each) for each in argument])
    return argument


class Call(nn.Module):
    """A call of a function or a layer. Its tensors are this module's weights and buffers."""

    def __init__(self, function, args, kwargs):
        super().__init__()
        self.function = function
        self.args, self.kwargs = tree_map_only(torch.Tensor, self._own, (tuple(args), kwargs))

    def _own(self, tensor):
        name, own = f"tensor{len(self.state_dict())}", tensor.detach().clone()
        if tensor.requires_grad:
            self.register_parameter(name, nn.Parameter(own))
        else:
            self.register_buffer(name, own)
        return getattr(self, name)

    def forward(self):
        kwargs = {name: _fresh(value) for name, value in self.kwargs.items()}
        return self.function(*_fresh(self.args), **kwargs)


class Calls(nn.ModuleList):
    def forward(self):
        return [call() for call in self]


def _calls_of_op(op, dtype):
    for sample in op.sample_inputs(DEVICE, dtype, requires_grad=op.supports_autograd):
        arguments = (sample.input, *sample.args), sample.kwargs
        yield Call(op.op, *arguments)
        if op.inplace_variant and not sample.broadcasts_input:
            yield Call(op.inplace_variant, *arguments)


def _calls_of_layer(layer, dtype):
    options = {"device": DEVICE, "dtype": dtype, "requires_grad": True, "training": True}
    for sample in layer.module_inputs_func(layer, **options):
        made, given = copy.deepcopy(sample.constructor_input), sample.forward_input
        if given is not None:
            module = layer.module_cls(*made.args, **made.kwargs).to(DEVICE, dtype)
            yield Call(module, given.args, given.kwargs)


def reproducible_ops(dtype=torch.float32):
    """PyTorch 2.11 does not mark the ops that return whatever their memory held."""
    return {
        op.full_name: op
        for op in common_methods_invocations.op_db
        if dtype in op.supported_dtypes(DEVICE)
        and not getattr(op, "has_nondeterministic_output", "empty" in op.name)
    }


def sources(dtype=torch.float32):
    """By the name of each op or layer, a function that yields its calls."""
    ops = {
        name: functools.partial(_calls_of_op, op, dtype)
        for name, op in reproducible_ops(dtype).items()
    }
    layers = {
        layer.name: functools.partial(_calls_of_layer, layer, dtype)
        for layer in common_modules.module_db
    }
    return ops | layers
