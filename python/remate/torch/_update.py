"""Adds the optimizer's update to a step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from remate._core import Effect, Phase
from remate._probing import Probe
from remate.torch import _optimizer
from remate.torch._nodes import Node
from remate.torch._planning import Outline


def in_model_order(parameters: list[torch.Tensor], model: torch.nn.Module) -> list[torch.Tensor]:
    """The total norm is rounded in the order of its terms, and the model's is the usual one."""
    rank = {id(parameter): index for index, parameter in enumerate(model.parameters())}
    return sorted(parameters, key=lambda parameter: rank.get(id(parameter), len(rank)))


def _step_all(
    optimizer: Optimizer,
    max_grad_norm: float | None,
    parameters: list[torch.Tensor],
    gradients: list[torch.Tensor],
) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    try:
        if max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters, max_grad_norm)
        optimizer.step()
    finally:
        for parameter in parameters:
            parameter.grad = None


def add_update(
    outline: Outline, model: torch.nn.Module, optimizer: Optimizer, max_grad_norm: float | None
) -> None:
    trace = outline.trace
    position_of = {id(outline.inputs[position]): position for position in trace.gradients}
    updated = [each for each in _optimizer.parameters_of(optimizer) if id(each) in position_of]

    def add(kind: str, call: Callable[..., None], args: Any, writes: Any, workspace: int) -> None:
        node = Node(kind, call, args, writes=writes, phase=Phase.UPDATE, layer="optimizer")
        node.probe = Probe(workspace=workspace)
        outline.nodes.append(node)

    if max_grad_norm is None and _optimizer.is_separable(optimizer):
        state_bytes = 0
        footprints: dict[Any, _optimizer.Footprint] = {}
        for index, group in enumerate(optimizer.param_groups):
            for parameter in (each for each in group["params"] if id(each) in position_of):
                position = position_of[id(parameter)]
                weight = trace.inputs[position]
                key = index, weight.layout
                if key not in footprints:
                    footprints[key] = _optimizer.footprint(optimizer, [parameter])
                state_bytes += footprints[key].state_bytes
                call = functools.partial(_optimizer.update_one, optimizer, index)
                args = (weight, trace.gradients[position])
                add("update", call, args, [weight], footprints[key].workspace)
    else:
        updated = in_model_order(updated, model)
        weights = [trace.inputs[position_of[id(each)]] for each in updated]
        gradients = [trace.gradients[position_of[id(each)]] for each in updated]
        whole = _optimizer.footprint(optimizer, updated)
        state_bytes = whole.state_bytes
        call = functools.partial(_step_all, optimizer, max_grad_norm)
        add("step", call, (weights, gradients), weights, whole.workspace + 16 * len(updated))
        outline.nodes[-1].effect = Effect.ORDERED  # a hook may draw random numbers

    idle = [each for each in optimizer.state if id(each) not in position_of]
    state_bytes += _optimizer.state_bytes_of(optimizer, idle)
    outline.set_aside["optimizer state"] = state_bytes
    outline.held = [*outline.held, *_optimizer.parameters_of(optimizer)]
