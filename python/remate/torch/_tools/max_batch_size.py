"""The largest batch within a budget."""

from typing import Any

import torch
from torch.optim import Optimizer

from remate import _core
from remate._batches import LargestBatch, find_largest
from remate.torch._compat import private
from remate.torch._memory import devices, optimizers, snapshot
from remate.torch._planning import distinct_bytes
from remate.torch._tools.capture import capture
from remate.torch._trace.objective import Loss, check_arguments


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
    """The largest batch that `compile_step` trains within `budget`.

    Single ops run at batches of up to 8, and the rest is extrapolated.

    Args:
        model, loss: As for `compile_step`.
        *args, **kwargs: An example batch of any size. Each tensor's first dimension is the batch.
        budget: A size, or "auto".
        max_overhead: The expected slowdown to allow, or None for any.
        optimizer: The object or its name.
        probe: With False no op runs, so costs are estimated and workspace is left out.
        time_limit, seed: For the search. The limit is in seconds.

    Returns:
        An `int` that also has `.plain`, the largest batch without a plan, and `.overhead`.

    Raises:
        BudgetError: If not even one sample fits.
        UnsupportedError: If the forward pass is not one graph, or has quantised weights.

    Example:
        >>> size = remate.torch.max_batch_size(model, loss, x, y, budget="16MB")
    """
    check_arguments(model, loss)
    stepping = optimizers.given_or_named(optimizer, model.parameters())
    batch = private.tensors_in((args, kwargs))
    held = [*snapshot.named_tensors(model, stepping).values(), *batch]
    device = devices.training_device(held)

    def capture_at(size: int, probe: bool) -> _core.Graph:
        listed, named = private.tree_map_only(
            torch.Tensor, lambda tensor: _resized(tensor, size), (args, kwargs)
        )
        return capture(model, loss, *listed, optimizer=stepping, probe=probe, **named)

    def usable_bytes() -> int:
        return devices.free_bytes(device) + distinct_bytes(held)

    shapes = [tensor.shape for tensor in batch]
    set_aside = devices.overhead_bytes(device)
    return find_largest(
        capture_at, shapes, budget, usable_bytes, max_overhead, probe, time_limit, seed, set_aside
    )
