"""Adds the optimizer's update to a step."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from remate._core import Effect, Phase
from remate._probing import Probe
from remate.torch._layout import Layout
from remate.torch._memory import optimizers
from remate.torch._planning import Outline
from remate.torch._trace.nodes import Node

# A bucket of this size takes about as long to update as the optimizer's call around it.
_HOST_BUCKET_BYTES, _GPU_BUCKET_BYTES = 2**20, 2**26
_FEWEST_BUCKETS = 8  # a bucket's gradients are all held at once


def in_model_order(parameters: list[torch.Tensor], model: torch.nn.Module) -> list[torch.Tensor]:
    """Sorts parameters in the model's order, since the total norm's rounding depends on order."""
    rank = {id(parameter): index for index, parameter in enumerate(model.parameters())}
    return sorted(parameters, key=lambda parameter: rank.get(id(parameter), len(rank)))


def _step_all(
    optimizer: Optimizer,
    max_grad_norm: float | None,
    parameters: list[torch.Tensor],
    gradients: list[torch.Tensor],
) -> None:
    with optimizers.with_gradients(parameters, gradients):
        if max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters, max_grad_norm)
        optimizer.step()


def _buckets(parameters: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Groups neighbouring parameters, since one optimizer call each would outlast the kernels."""
    is_on_gpu = any(each.is_cuda for each in parameters)
    most = _GPU_BUCKET_BYTES if is_on_gpu else _HOST_BUCKET_BYTES
    most = min(most, sum(each.nbytes for each in parameters) // _FEWEST_BUCKETS)
    bucket: list[torch.Tensor] = []
    size = 0
    for parameter in parameters:
        # A bias stays with its weight, however large that is.
        if bucket and size + parameter.nbytes > most and min(size, parameter.nbytes) > most // 16:
            yield bucket
            bucket, size = [], 0
        bucket.append(parameter)
        size += parameter.nbytes
    if bucket:
        yield bucket


def add_update(
    outline: Outline, model: torch.nn.Module, optimizer: Optimizer, max_grad_norm: float | None
) -> None:
    trace = outline.trace
    position_of = {id(outline.inputs[position]): position for position in trace.gradients}
    updated = [each for each in optimizers.parameters_of(optimizer) if id(each) in position_of]

    def add(
        kind: str, call: Callable[..., None], stepped: list[torch.Tensor], workspace: int
    ) -> None:
        positions = [position_of[id(each)] for each in stepped]
        weights = [trace.inputs[at] for at in positions]
        args = weights, [trace.gradients[at] for at in positions]
        node = Node(kind, call, args, writes=weights, phase=Phase.UPDATE, layer="optimizer")
        node.probe = Probe(workspace=workspace)
        outline.nodes.append(node)

    if max_grad_norm is None and optimizers.is_separable(optimizer):
        state_bytes = 0
        footprints: dict[Any, optimizers.Footprint] = {}
        for index, group in enumerate(optimizer.param_groups):
            members = set(map(id, group["params"]))
            as_ready = [outline.inputs[at] for at in trace.gradients]
            for bucket in _buckets([each for each in as_ready if id(each) in members]):
                key = index, *map(Layout.of, bucket)
                if key not in footprints:
                    footprints[key] = optimizers.footprint(optimizer, bucket)
                state_bytes += footprints[key].state_bytes
                call = functools.partial(optimizers.update_some, optimizer, index)
                add("update", call, bucket, footprints[key].workspace)
    else:
        updated = in_model_order(updated, model)
        whole = optimizers.footprint(optimizer, updated)
        state_bytes = whole.state_bytes
        call = functools.partial(_step_all, optimizer, max_grad_norm)
        add("step", call, updated, whole.workspace + 16 * len(updated))
        outline.nodes[-1].effect = Effect.ORDERED  # a hook may draw random numbers

    idle = [each for each in optimizer.state if id(each) not in position_of]
    state_bytes += optimizers.state_bytes_of(optimizer, idle)
    outline.set_aside["optimizer state"] = state_bytes
    outline.held = [*outline.held, *optimizers.parameters_of(optimizer)]
