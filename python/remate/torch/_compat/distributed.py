"""What DistributedDataParallel and FSDP2 hold on each rank, beside the model's own tensors."""

import math
import os
import sys
from types import FrameType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from remate._errors import UnsupportedError
from remate.torch._compat import private

# An innermost sharded module needs room for its weights and gradients, the next module's
# prefetched weights, and two reduce-scatter inputs.
_COPIES_OF_A_LEAF = 5
# A module with sharded modules inside stays gathered while they run, and collects its gradients.
_COPIES_OF_A_PARENT = 3
_WRAPPERS = ("torch.distributed.fsdp", "torch.nn.parallel.distributed")
# With unused parameters DDP copies the model's outputs, and those copies are part of the step.
_COPIES_OUTPUTS = "_DDPSink.forward"
# Calls made from this module are the model's own deferred calls, even if a wrapper sets them off.
_DEFERS_CALLS = "remate.torch._tape.rows.expression"


def is_first_rank() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def ranks_on_this_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_sharded(module: torch.nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and needless unless in use
    if fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel):
        raise UnsupportedError("Remate plans FSDP2: use fully_shard, not FullyShardedDataParallel")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def has_shards(model: torch.nn.Module) -> bool:
    return any(map(is_sharded, model.modules()))


def is_wrapper(module: torch.nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel) or is_sharded(module)


def is_wrapped(model: torch.nn.Module) -> bool:
    return isinstance(model, DistributedDataParallel) or has_shards(model)


def is_called_by_wrapper() -> bool:
    """Whether the running code is DDP's or FSDP's own, and not that of a module inside it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_call_impl":
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_DEFERS_CALLS):
            return False
        if module.startswith(_WRAPPERS):
            return frame.f_code.co_qualname != _COPIES_OUTPUTS
        frame = frame.f_back
    return False


def stored_parameters(model: torch.nn.Module) -> list[torch.Tensor]:
    """The parameters that the optimizer sees. A running FSDP module lists gathered ones instead."""
    shards: list[torch.Tensor] = []
    replaced: set[int] = set()
    for module in filter(is_sharded, model.modules()):
        for group in private.shard_groups(module):
            shards += group.shards
            replaced.update(map(id, (*group.shards, *group.gathered)))
    return [*shards, *(each for each in model.parameters() if id(each) not in replaced)]


def _gathered_size(shard: Any) -> int:
    """The bytes of a gathered weight, in which each rank's part is padded to the same row count."""
    ranks = shard.device_mesh.size()
    rows, *rest = shard.shape
    return int(math.ceil(rows / ranks) * ranks * math.prod(rest) * shard.element_size())


def gathered_bytes(model: torch.nn.Module) -> int:
    """The most that FSDP's whole weights, whole gradients and buffers take at once."""
    throughout, largest_leaf = 0, 0
    for module in filter(is_sharded, model.modules()):
        groups = private.shard_groups(module)
        size = sum(_gathered_size(shard) for group in groups for shard in group.shards)
        if any(is_sharded(inner) for inner in module.modules() if inner is not module):
            throughout += _COPIES_OF_A_PARENT * size
            continue
        largest_leaf = max(largest_leaf, size)
        throughout += size * any(group.stays_gathered for group in groups)
        throughout += size * any(group.holds_gradients for group in groups)
    return throughout + _COPIES_OF_A_LEAF * largest_leaf


def ddp_around(model: torch.nn.Module) -> DistributedDataParallel | None:
    """Returns the model's DDP wrapper, if any. An outer wrapper is visible only during forward."""
    return model if isinstance(model, DistributedDataParallel) else private.running_ddp()


def bucket_bytes(wrapper: DistributedDataParallel) -> int:
    """DDP holds a flat copy of the gradients, and makes a flat copy of the buffers to send them."""
    trained = [each for each in wrapper.parameters() if each.requires_grad]
    return sum(each.nbytes for each in (*trained, *wrapper.buffers()))
