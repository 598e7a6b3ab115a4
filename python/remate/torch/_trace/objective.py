"""A model and its loss as one function, which a step and `capture` both trace."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from remate._errors import UnsupportedError
from remate.torch import _advice
from remate.torch._memory import optimizers
from remate.torch._planning import (
    Outline,
)
from remate.torch._trace.nodes import Trace
from remate.torch._trace.region import Region
from remate.torch._trace.tracing import mark_loss, trace_region

Loss = Callable[[Any, Any], torch.Tensor] | None

NO_LOSS = (
    "the loss must be a tensor with one element; with loss=None the model must return it alone, "
    "first in a tuple, or as 'loss'"
)
NO_GRADIENT = "the loss depends on none of the optimizer's parameters"


def _own_loss(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    if isinstance(outputs, tuple | list):
        return outputs[0]
    return outputs if isinstance(outputs, torch.Tensor) else getattr(outputs, "loss", None)


def outputs_and_loss(
    model: torch.nn.Module, loss: Loss, args: Any, kwargs: Any
) -> tuple[Any, torch.Tensor | None]:
    """The loss comes back as None if it is not a single number."""
    if loss is None:
        outputs = model(*args, **kwargs)
        value = _own_loss(outputs)
    else:
        outputs = model(*args[:-1], **kwargs)
        value = loss(outputs, args[-1])
    return outputs, value if isinstance(value, torch.Tensor) and value.numel() == 1 else None


def forward(
    model: torch.nn.Module, loss: Loss, with_predictions: bool, args: Any, kwargs: Any
) -> tuple[Any, torch.Tensor | None]:
    """The function that Dynamo traces: the model and its loss, with the loss marked."""
    outputs, value = outputs_and_loss(model, loss, args, kwargs)
    if value is None:
        return outputs, None
    return outputs if with_predictions else None, mark_loss(value)


def check_arguments(model: Any, loss: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be callable or None, not {type(loss).__name__}")
    _advice.check_parameters(model)


def check_batch(loss: Loss, args: Any, kwargs: Any) -> None:
    if loss is not None and (not args or len(args) + len(kwargs) < 2):
        raise TypeError("this step has a loss, so call it with the model's inputs and then y")


def call_forward(intercepted: Callable[..., Any], model: Any, loss: Loss, *rest: Any) -> Any:
    check_batch(loss, *rest[1:])
    with torch.enable_grad():
        return intercepted(forward, (model, loss, *rest), {})


def trace_step(
    region: Region, inputs: Sequence[torch.Tensor], optimizer: Optimizer | None, **options: bool
) -> Trace:
    if not any(node.target is mark_loss for node in region.module.graph.nodes):
        raise ValueError(NO_LOSS)
    wanted = [position for position, tensor in enumerate(inputs) if tensor.requires_grad]
    if optimizer is not None:
        if not all(inputs[position].is_leaf for position in wanted):
            raise UnsupportedError(
                "an input comes from a computation that needs gradients: move that into the "
                "model, detach it, or use limit_memory"
            )
        stepped = set(map(id, optimizers.parameters_of(optimizer)))
        wanted = [position for position in wanted if id(inputs[position]) in stepped]
    trace = trace_region(region, inputs, wanted, None, **options)
    if not trace.gradients:
        raise ValueError(NO_GRADIENT)
    return trace


def outline_step(model: torch.nn.Module, trace: Trace, inputs: Sequence[torch.Tensor]) -> Outline:
    held = [*model.parameters(), *model.buffers()]
    nodes = trace.forward + trace.backward
    return Outline(type(model).__name__, trace, nodes, inputs, held, results=trace.outputs)
