"""The time and memory of ATen calls and autograd nodes, measured when each is first met."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from remate.torch import _ops
from remate.torch._compat import kernels, private
from remate.torch._layout import Layout
from remate.torch._measure import meter
from remate.torch._tape.cells import map_arguments, tensors_among
from remate.torch._tape.tape import Tape

_MOST_ENTRIES = 200_000
_EXACT_TYPES = (int, str, torch.dtype, torch.device, torch.layout, torch.memory_format, type(None))


class Gradient(NamedTuple):
    layout: Layout
    bytes: int
    storage: int
    """Its number among the storages of the node's inputs, and then of its outputs."""


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    """Outputs included."""
    workspace: int = 0
    gradients: Sequence[Gradient | None] = ()


def describe(argument: Any) -> Hashable:
    """All that a cost depends on. A float or a function is data."""
    if isinstance(argument, torch.Tensor):
        if _ops.is_plain(argument):
            return argument.shape, argument.stride(), argument.dtype, argument.device
        return type(argument), argument.dtype, *(each.shape for each in _ops.dense_parts(argument))
    if isinstance(argument, list | tuple):
        return tuple(map(describe, argument))
    return argument if isinstance(argument, _EXACT_TYPES) else type(argument)


def timed(
    device: torch.device, function: Callable[[], Any], *, may_repeat: bool
) -> tuple[Any, float, int]:
    # On a GPU the first run loads the kernel, and may try out algorithms in whatever is free.
    if device.type == "cuda" and may_repeat:
        function()
    return meter.where_readable(device, functools.partial(meter.run_alone, device, function))


def _storage_sizes(*arguments: Any) -> dict[int, int]:
    parts = (part for tensor in tensors_among(*arguments) for part in _ops.dense_parts(tensor))
    return {private.storage_id(part): part.untyped_storage().nbytes() for part in parts}


def _guess_output_bytes(op: Any, args: Any, kwargs: Any, input_bytes: int) -> int:
    def on_meta(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
        return torch.device("meta") if isinstance(value, torch.device) else None

    if _ops.is_aten(op):
        kinds = torch.Tensor | torch.device | torch.Generator
        try:
            named = dict(zip(kwargs, map_arguments(kinds, on_meta, kwargs.values()), strict=True))
            named |= {"device": torch.device("meta")} if private.takes_device(op) else {}
            result = op(*map_arguments(kinds, on_meta, args), **named)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            pass  # the size depends on data, as that of indices does, or the call is invalid
        else:
            return sum(_storage_sizes(result).values())
    return 8 * input_bytes


class Costs:
    def __init__(self) -> None:
        self.known: dict[Hashable, Cost] = {}
        self.assumed: set[str] = set()
        """The names that have had their warning."""
        self._workspace_shares: dict[Hashable, float] = {}

    def remember(self, key: Hashable, cost: Cost, kind: Hashable, touched_bytes: int) -> Cost:
        if len(self.known) > _MOST_ENTRIES:
            self.known.clear()
        self.known[key] = cost
        share = cost.workspace / max(1, touched_bytes)
        self._workspace_shares[kind] = max(share, self._workspace_shares.get(kind, 0))
        return cost

    def guess_peak(self, kind: Hashable, input_bytes: int, output_bytes: int) -> int:
        share = self._workspace_shares.get(kind, 2)
        return output_bytes + int(share * (input_bytes + output_bytes))

    def run(
        self, op: Any, args: Any, kwargs: Any, tape: Tape, *, is_pure: bool
    ) -> tuple[Any, Cost]:
        """Make the call for real, once there is room for it."""
        values = [*args, *kwargs.values()]
        key = op, describe(values), kernels.settings()
        cost, storages = self.known.get(key), tape.storages
        is_sized = cost is not None and not (_ops.is_aten(op) and private.has_dynamic_shape(op))
        input_bytes = 0 if is_sized else sum(map(_ops.bytes_of, tensors_among(values)))
        if storages.kept.bytes and cost and is_sized:
            storages.make_room(cost.peak_bytes)
        elif storages.kept.bytes:
            output_bytes = _guess_output_bytes(op, args, kwargs, input_bytes)
            storages.make_room(self.guess_peak(op, input_bytes, output_bytes))
        if cost or _ops.is_collective(op):
            return op(*args, **kwargs), cost or Cost(0, 0)

        given = _storage_sizes(values)
        run = functools.partial(op, *args, **kwargs)
        result, seconds, peak = timed(tape.device, run, may_repeat=is_pure)
        made = sum(size for each, size in _storage_sizes(result).items() if each not in given)
        cost = Cost(seconds, peak, max(0, peak - made))
        return result, self.remember(key, cost, op, input_bytes + made)
