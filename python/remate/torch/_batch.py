"""The largest batch within a budget."""

from typing import Any

import torch
from torch.optim import Optimizer

from remate import _core
from remate._batches import LargestBatch, find_largest
from remate.torch import _device, _optimizer, _private, _state
from remate.torch._capture import capture
from remate.torch._objective import Loss, check_arguments
from remate.torch._planning import distinct_bytes


def _resized(tensor: torch.Tensor, size: int) -> torch.Tensor:
    if tensor.dim() == 0:
        return tensor
    return tensor.detach()[torch.arange(size, device=tensor.device) % len(tensor)]


def max_batch_size(
    model: torch.nn.Module,
    loss: Loss,
    *args: Any,
    budget: int | float | str = "auto",
    max_overhead: float | None = 0.33,
    optimizer: Optimizer | str = "AdamW",
    probe: bool = True,
    time_limit: float | None = 20,
    seed: int = 0,
    **kwargs: Any,
) -> LargestBatch:
    """The largest batch that `compile_step` trains within `budget`, a size or "auto".

    The expected slowdown is at most `max_overhead`, unless that is None. The batch given is only
    an example: single ops run at batches of up to 8, and the rest is extrapolated. `optimizer` is
    the object or its name, and `time_limit` is for the search.
    With `probe=False` no op runs: costs are estimated, and workspace is left out.
    """
    check_arguments(model, loss)
    stepping = _optimizer.given_or_named(optimizer, model.parameters())
    batch = _private.tensors_in((args, kwargs))
    held = [*_state.named_tensors(model, stepping).values(), *batch]
    device = _device.training_device(held)

    def capture_at(size: int, probe: bool) -> _core.Graph:
        listed, named = _private.tree_map_only(
            torch.Tensor, lambda tensor: _resized(tensor, size), (args, kwargs)
        )
        return capture(model, loss, *listed, optimizer=stepping, probe=probe, **named)

    def usable_bytes() -> int:
        return _device.free_bytes(device) + distinct_bytes(held)

    shapes = [tensor.shape for tensor in batch]
    set_aside = _device.overhead_bytes(device)
    return find_largest(
        capture_at, shapes, budget, usable_bytes, max_overhead, probe, time_limit, seed, set_aside
    )
