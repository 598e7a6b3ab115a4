"""Keeps the user's own training loop within a budget."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from remate import _core
from remate.torch import _advice
from remate.torch._compat import distributed, private
from remate.torch._eager.engine import EagerEngine
from remate.torch._memory import optimizers
from remate.torch._memory.loop import Loop
from remate.torch._planning import make_planner
from remate.torch._trace import dynamo
from remate.torch._trace.region import NotOneGraphError
from remate.torch._trace.traced_module import CompiledEngine

_OWNER = "_remate_limit"


def _entry_point(model: torch.nn.Module) -> str:
    """Lightning's trainer calls `training_step`, which need not call `forward`."""
    is_trained_so = private.is_lightning_module(model) and model.automatic_optimization
    return "training_step" if is_trained_so else "forward"


class Limit:
    """A budget in force on a model. Make one with `limit_memory`."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._model = loop, loop.model
        self._entry = _entry_point(loop.model)
        # A training step logs as it goes, so it is never one graph.
        self._compiled = CompiledEngine(loop) if self._entry == "forward" else None
        self._eager = EagerEngine(loop)
        self._has_advised = False
        self._patches = self._make_patches(getattr(loop.model, self._entry))
        attributes = vars(loop.model)
        self._replaced = {key: attributes[key] for key in self._patches if key in attributes}
        attributes.update(self._patches)

    @property
    def plan(self) -> _core.Plan | None:
        """The plan that the latest pass followed; None before the first."""
        return self._loop.latest[0] if self._loop.latest else None

    @property
    def graph(self) -> _core.Graph | None:
        """The graph of that plan, with the measured costs."""
        return self._loop.latest[1] if self._loop.latest else None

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
            if dynamo.state.is_running or not torch.is_grad_enabled() or not self._patches:
                return original(*args, **kwargs)
            return planned(original, args, kwargs)

        def get_state() -> Any:
            """Copies and saved files are of the model alone."""
            state = dict(type(self._model).__getstate__(self._model))
            self._restore(state)
            return state

        vars(forward)[_OWNER] = self
        return {self._entry: forward, "__getstate__": get_state}

    def _call(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        _advice.check_context()
        if self.plan is None:
            _advice.check_parameters(self._model)
            if distributed.has_shards(self._model):
                self._compiled = None
        outputs = self._run(original, args, kwargs)
        if not self._has_advised and self.plan is not None:
            self._has_advised = True
            for line in _advice.pinned_outputs(outputs, self.plan):
                self._loop.planner.say_once(line)
        return outputs

    def _run(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._compiled is None:
            return self._eager(original, args, kwargs)
        try:
            return self._compiled(original, args, kwargs)
        except NotOneGraphError as error:
            note = error.note()
        outputs = self._eager(original, args, kwargs)  # if the fault is the user's, this says so
        self._compiled = None
        self._loop.planner.note_eager(note)
        return outputs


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
    backend: str = "eager",
    verbose: int = 1,
    time_limit: float | None = None,
    seed: int = 0,
) -> Limit:
    """Change `model` in place so that a loop of forward, backward and step fits in `budget`.

    `budget` is bytes, "8GiB", "50%", "min" or "auto". It covers the model, the state and step of
    `optimizer` (the object or its name) and `reserve`, the bytes set aside for your loss: by
    default what a cross-entropy on the output takes. The model plans on its first call with
    gradients enabled, and again for each new shape; `time_limit` and `seed` go to the planner.
    `backend="inductor"` fuses kernels, which changes the rounding. `verbose=0` prints nothing.
    An earlier limit on the model is replaced.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(optimizer, str):
        optimizers.optimizer_class(optimizer)
    elif not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim object or its name, not {optimizer!r}")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    _advice.check_parameters(model)
    planner = make_planner(budget, verbose, time_limit, seed, backend)
    loop = Loop(model, planner, optimizer, _reserve_bytes(reserve))
    if earlier := getattr(getattr(model, _entry_point(model)), _OWNER, None):
        earlier.remove()
    return Limit(loop)
