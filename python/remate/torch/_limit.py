"""Keeps the user's own training loop within a budget."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from remate import _core
from remate._core import Effect
from remate._planner import Planner
from remate.torch import _dynamo, _optimizer, _private
from remate.torch._codegen import generator_of
from remate.torch._loop import Company, guess_tangents, outline_loop, written_inputs
from remate.torch._passes import Pass, Variant, run_forward
from remate.torch._planning import BASELINE, OutlinePlanner
from remate.torch._trace import Region, Tangents, trace_region

_PATCHED = ("forward", "__getstate__")


@dataclass
class _RegionPlans:
    tangents: Tangents | None = None
    """As the latest backward had them."""
    order: list[int] | None = None
    """Fixed by the first plan, so that any other can serve a pass that is under way."""
    variants: dict[tuple[Any, ...], Variant] = field(default_factory=dict)


class Limit:
    """A budget in force on a model. Make one with `limit_memory`."""

    def __init__(
        self,
        model: torch.nn.Module,
        planner: Planner,
        optimizer: Optimizer | str,
        reserve: int | None,
    ) -> None:
        self._model = model
        self._planner = OutlinePlanner(planner)
        self._optimizer = optimizer
        self._reserve = reserve
        self._intercepted = _dynamo.Intercepted(self._run)
        self._plans: dict[Region, _RegionPlans] = {}
        self._latest: Variant | None = None
        self._pending: weakref.ref[Pass] | None = None
        self._living: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._passes = 0
        self._replaced = {key: vars(model)[key] for key in _PATCHED if key in vars(model)}
        self._patches = self._make_patches(model.forward)
        vars(model).update(self._patches)

    @property
    def plan(self) -> _core.Plan | None:
        """The plan that the latest pass followed; None before the first."""
        return self._latest.planned.plan if self._latest else None

    @property
    def graph(self) -> _core.Graph | None:
        """The graph of that plan, with the measured costs."""
        return self._latest.planned.graph if self._latest else None

    def remove(self) -> None:
        """Put the model back as it was. A backward that is still to come works."""
        self._restore(vars(self._model))
        self._patches = {}

    def _restore(self, attributes: dict[str, Any]) -> None:
        for key, patch in self._patches.items():
            if attributes.get(key) is patch:
                del attributes[key]
                attributes.update({key: self._replaced[key]} if key in self._replaced else {})

    def _make_patches(self, original: Callable[..., Any]) -> dict[str, Any]:
        planned = torch.compiler.disable(self._call, recursive=False)

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if _dynamo.state.is_running or not torch.is_grad_enabled() or not self._patches:
                return original(*args, **kwargs)
            return planned(original, args, kwargs)

        def get_state() -> Any:
            """Copies and saved files are of the model alone."""
            state = dict(type(self._model).__getstate__(self._model))
            self._restore(state)
            return state

        vars(forward)["_remate_limit"] = self
        return {"forward": forward, "__getstate__": get_state}

    def _call(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before = self._passes
        outputs = self._intercepted(original, args, kwargs)
        if self._passes == before and any(
            isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None
            for leaf in _private.tree_leaves(outputs)
        ):
            raise _dynamo.never_ran()
        return outputs

    def _run(self, region: Region, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        self._passes += 1
        if not any(tensor.requires_grad for tensor in inputs):
            results: Sequence[torch.Tensor] = region.module(*inputs)  # nothing is saved
            return results
        self._evict_pending()
        plans = self._plans.setdefault(region, _RegionPlans())
        company = Company(self._has_gradients(inputs), self._count_unfinished())
        variant = self._variant(region, inputs, plans.tangents, company)
        owner = Pass(variant, inputs, functools.partial(self._prepare_replay, region))
        self._pending = weakref.ref(owner)
        self._living.add(owner)
        return run_forward(owner, inputs)

    def _evict_pending(self) -> None:
        """The budget has room for one pass's activations."""
        if self._pending is not None and (owner := self._pending()) is not None:
            owner.evict()

    def _count_unfinished(self) -> int:
        """Rounded up to a power of two, so that a growing number needs few plans."""
        count = sum(not owner.is_finished for owner in self._living)
        return count and 1 << (count - 1).bit_length()

    def _has_gradients(self, inputs: Sequence[torch.Tensor]) -> bool:
        tensors = (*inputs, *self._model.parameters())
        return any(tensor.is_leaf and tensor.grad is not None for tensor in tensors)

    def _prepare_replay(
        self, region: Region, owner: Pass, inputs: Sequence[torch.Tensor], tangents: Tangents
    ) -> Variant:
        # Autograd may be holding a later pass's gradients, to which this one's are added.
        is_latest = self._pending is not None and self._pending() is owner
        self._evict_pending()
        self._plans[region].tangents = tangents
        company = Company(not is_latest or self._has_gradients(inputs), self._count_unfinished())
        return self._variant(region, inputs, tangents, company)

    def _variant(
        self,
        region: Region,
        inputs: Sequence[torch.Tensor],
        tangents: Tangents | None,
        company: Company,
    ) -> Variant:
        plans = self._plans[region]
        optimizer = self._optimizer
        settings = optimizer if isinstance(optimizer, str) else _optimizer.settings_of(optimizer)

        def key(layouts: Tangents | None) -> tuple[Any, ...]:
            return layouts and tuple(layouts.items()), company, settings

        variant = plans.variants.get(key(tangents))
        if variant is None:
            variant = self._plan(region, inputs, tangents, company)
            plans.tangents, plans.order = variant.tangents, variant.order
            plans.variants[key(variant.tangents)] = variant
        self._latest = variant
        return variant

    def _plan(
        self,
        region: Region,
        inputs: Sequence[torch.Tensor],
        tangents: Tangents | None,
        company: Company,
    ) -> Variant:
        model = self._model
        optimizer = _optimizer.given_or_named(self._optimizer, model)
        wanted = [at for at, tensor in enumerate(inputs) if tensor.requires_grad]
        choose = guess_tangents if tangents is None else lambda _: tangents
        trace = trace_region(region, inputs, wanted, choose)
        self._planner.prober.measure(trace, inputs)
        order = self._plans[region].order or list(dict.fromkeys([*trace.gradients, *wanted]))
        outline = outline_loop(
            model,
            trace,
            inputs,
            order=order,
            optimizer=optimizer,
            reserve=self._reserve,
            company=company,
        )
        owned = _optimizer.state_bytes_of(optimizer, list(optimizer.state))
        owned += sum(each.grad.nbytes for each in model.parameters() if each.grad is not None)
        planned = self._planner.plan(outline, model, owned)

        written, advanced = written_inputs(trace)
        computing = [node for node in trace.forward + trace.backward if not node.is_view]
        read = {value.storage for node in computing for value in node.inputs}
        read.difference_update(trace.inputs[at] for at in advanced)
        draws = [generator_of(node) for node in trace.forward if node.effect == Effect.RANDOM]
        return Variant(
            planned=planned,
            tangents={at: value.layout for at, value in trace.tangents.items()},
            differentiable=trace.differentiable,
            delivered=frozenset(trace.gradients),
            order=order,
            written=written,
            advanced=advanced,
            generators=list(dict.fromkeys(draws)),
            read_later=[
                at for at, value in enumerate(trace.inputs + trace.outputs) if value.storage in read
            ],
        )


def _reserve_bytes(reserve: int | str | None) -> int | None:
    if reserve is None or reserve == 0:
        return None if reserve is None else 0
    try:
        return _core.parse_size(reserve)
    except ValueError as error:
        raise ValueError(f"reserve must be a size: {error}") from None


def limit_memory(
    model: torch.nn.Module,
    budget: int | float | str = "auto",
    *,
    optimizer: Optimizer | str = "AdamW",
    reserve: int | str | None = None,
    verbose: int = 1,
    time_limit: float | None = None,
    seed: int = 0,
) -> Limit:
    """Change `model` in place so that a loop of forward, backward and step fits in `budget`.

    `budget` is bytes, "8GiB", "50%", "min" or "auto". It covers the model, the state and step of
    `optimizer` (the object or its name) and `reserve`, the bytes set aside for your loss: by
    default what a cross-entropy on the output takes. The model plans on its first call with
    gradients enabled, and again for each new shape; `time_limit` and `seed` go to the planner.
    `verbose=0` prints nothing. An earlier limit on the model is replaced.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(optimizer, str):
        _optimizer.optimizer_class(optimizer)
    elif not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim object or its name, not {optimizer!r}")
    planner = Planner(budget, BASELINE, verbose=verbose, time_limit=time_limit, seed=seed)
    reserve_bytes = _reserve_bytes(reserve)
    if earlier := getattr(model.forward, "_remate_limit", None):
        earlier.remove()
    return Limit(model, planner, optimizer, reserve_bytes)
