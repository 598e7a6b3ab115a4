"""Takes each ATen call in place of the kernels, and tells the simulation what it would take."""

from typing import Any

import torch

from remate.torch import _ops
from remate.torch._compat import modes, private
from remate.torch._dry_run.hollow import Hollows
from remate.torch._dry_run.kernels import Behaviour, Given, Made, behaviour_of, map_tensors
from remate.torch._layout import Layout
from remate.torch._measure.simulation import Simulation

aten = torch.ops.aten
MOST_KNOWN_BYTES = 8 * 2**20
"""A larger tensor is hollow even if its values could be found."""


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value), None if isinstance(value, torch.Generator) else value


def _worst_routing(indices: torch.Tensor, scores: torch.Tensor, dim: int) -> None:
    """Routes nearly all rows to the same experts, and the last few to each of the others."""
    count, choices = (
        scores.size(dim) if scores.dim() else 1,
        indices.size(dim) if indices.dim() else 1,
    )
    rows = indices.numel() // max(1, choices)
    table = torch.arange(choices, device="cpu").repeat(rows, 1)
    if spread := min(rows - 1, (count - 1) // max(1, choices)) if rows else 0:
        table[-spread:] += choices * torch.arange(1, spread + 1, device="cpu").unsqueeze(1)
    moved = indices.movedim(dim, -1) if indices.dim() else indices
    moved.copy_((table % count).view(moved.shape))


class DryDevice(modes.BottomMode):
    def __init__(self, simulation: Simulation, hollows: Hollows) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.simulation, self.hollows = simulation, hollows
        self._behaviours: dict[Any, Behaviour] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with modes.without_function_modes():
            inputs = _ops.tensors_among(args, [*kwargs.values()])
            if types and any(map(private.has_own_dispatch, inputs)):
                return NotImplemented  # a subclass makes its own calls, which come here in turn
            is_free = op.namespace in ("prim", "profiler") or _ops.only_views(op)
            place = kwargs.get("device") or (inputs[0].device if inputs else None)
            if is_free or str(place) == "meta" or _ops.kind_of(op) == "set_":
                return op(*args, **kwargs)
            return self._call(op, args, kwargs, inputs)

    def _behaviour(self, op: Any, args: Any, kwargs: Any) -> Behaviour:
        key = op, _described(args), _described([*kwargs.items()])
        if key not in self._behaviours:
            is_gpu = self.simulation.target.type == "cuda"
            self._behaviours[key] = behaviour_of(op, args, kwargs, is_gpu)
        return self._behaviours[key]

    def _call(self, op: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
        is_known = all(map(self.hollows.is_known, inputs))
        if op is aten._local_scalar_dense.default:
            return (
                op(*args) if is_known else torch.zeros((), dtype=args[0].dtype, device="cpu").item()
            )
        behaviour = self._behaviour(op, args, kwargs)
        is_pure = _ops.is_aten(op) and torch.Tag.nondeterministic_seeded not in op.tags
        is_small = behaviour.made_bytes <= MOST_KNOWN_BYTES or _ops.has_dynamic_shape(op)
        # A known mask fixes the size of what it selects, even from a hollow tensor.
        selects = (
            _ops.has_dynamic_shape(op)
            and len(inputs) > 1
            and all(map(self.hollows.is_known, inputs[1:]))
        )
        if is_pure and is_small and is_known:
            result = op(*args, **kwargs)
        elif selects and any(each.dtype == torch.bool for each in inputs[1:]):
            result = self._selected(op, args, kwargs)
        else:
            result = self._make(op, args, kwargs, inputs, behaviour)
        given = {each.untyped_storage() for each in inputs}
        made = {each.untyped_storage() for each in _ops.tensors_among(result)} - given
        self.simulation.note_op(made, behaviour.workspace, behaviour.seconds)
        return result

    def _selected(self, op: Any, args: Any, kwargs: Any) -> torch.Tensor:
        """Returns a hollow `tensor[mask]`, finding its shape on booleans to save memory."""
        shape = op(
            torch.zeros((), dtype=torch.bool, device="cpu").expand(args[0].shape),
            *args[1:],
            **kwargs,
        ).shape
        return self.hollows.tensor(Layout.contiguous(shape, args[0].dtype, args[0].device))

    def _make(
        self, op: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor], behaviour: Behaviour
    ) -> Any:
        chooses = _ops.rule_of(op).decides or op in (aten.max.dim, aten.min.dim)

        def make(result: Made | Given) -> torch.Tensor:
            if isinstance(result, Given):
                return inputs[result.position]
            if chooses and result.layout.dtype == torch.int64 and result.size <= MOST_KNOWN_BYTES:
                return _choices(op, args, kwargs, result)
            return self.hollows.tensor(result.layout, result.size, result.offset)

        if _ops.may_write(op):
            effects = _ops.effects_of(op, args, kwargs)
            for tensor in filter(self.hollows.is_known, effects.writes + effects.statistics):
                self.hollows.forget(tensor.untyped_storage())
        return map_tensors(make, behaviour.results, Made | Given)


def _choices(op: Any, args: Any, kwargs: Any, result: Made) -> torch.Tensor:
    """The indices that an op such as `topk` picks from scores that are not known."""
    indices, scores = result.layout.zeros(), args[0]
    named = {name: value for name, value, _ in private.named_arguments(op, args, kwargs)}
    dim = named.get("dim")
    if dim is None and _ops.kind_of(op).startswith("argm"):
        return indices
    dim = -1 if dim is None else dim
    whole = indices if indices.dim() == scores.dim() else indices.unsqueeze(dim)
    _worst_routing(whole, scores, dim)
    return indices
