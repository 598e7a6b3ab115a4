"""Keeps the user's own training loop within a budget."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from remate import _core
from remate.torch import _advice
from remate.torch._compat import distributed, modes
from remate.torch._memory import optimizers
from remate.torch._memory.loop import Loop
from remate.torch._memory.offload.offload import Where, make_offload
from remate.torch._planning import AMPLE_BYTES, make_planner, quiet_planner
from remate.torch._tape import module_hooks, scope
from remate.torch._tape.engine import TapeEngine
from remate.torch._tape.guard import Guard
from remate.torch._tape.tally import Tally
from remate.torch._trace import loss_watch
from remate.torch._trace.region import NotOneGraphError
from remate.torch._trace.traced_module import CompiledEngine


class _Enforcer:
    """Sends a limited model's calls to the tape, or to a trace under Inductor.

    An enforcer lives as long as its model, and refers to the model only weakly.
    """

    def __init__(self, loop: Loop, is_exact: bool) -> None:
        self._loop = loop
        self._guard = Guard(loop.model)
        self.engine = TapeEngine(
            loop, self._follow_model, self._guard.note_backward, is_exact=is_exact
        )
        self._compiled: CompiledEngine | None = None
        self._is_traceable = True
        self._bypass: weakref.ref[scope.Call] | None = None

    def install(self) -> None:
        loop = self._loop
        self._guard.is_off = False
        self._guard.cover_parameters()
        for member in loop.members:
            module_hooks.add(member, self)
        if modes.is_compiled_in_place(loop.model):
            self._honour_compile()
        elif loop.planner.uses_inductor:
            self._trace_calls()

    def _follow_model(self) -> None:
        _advice.check_parameters(self._loop.model)
        self._guard.cover_parameters()

    def before_call(self, module: torch.nn.Module) -> None:
        self._guard.is_off = False
        if module is self._loop.model and modes.is_compiled_in_place(module):
            self._honour_compile()
        elif self._loop.planner.uses_inductor and self._is_traceable:
            self._loop.planner.say_once(
                "Inductor is not used, since the model is not called as a whole, as in model(x)."
            )

    def before_compiled_call(self, call: scope.Call) -> None:
        self._bypass = weakref.ref(call)
        self._honour_compile()

    def _honour_compile(self) -> None:
        if self._loop.is_group or self._loop.offload:
            which = "that share a budget" if self._loop.is_group else "that are offloaded"
            self._loop.planner.say_once(f"models {which} train without torch.compile.")
            return
        if not self._loop.planner.uses_inductor:
            self._loop.planner.use_inductor()
            self._loop.planner.say_once(
                'the model is under torch.compile, which for training means backend="inductor".'
            )
        self._trace_calls()

    def _trace_calls(self) -> None:
        """Routes calls to `_call` by the attribute that `model.compile()` sets. Copies omit it."""
        model = self._loop.model
        if (present := modes.compiled_call(model)) is None or modes.is_compiled_in_place(model):
            modes.set_compiled_call(model, functools.partial(self._call, model, present))

    def _call(self, model: torch.nn.Module, users: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the model. `users` is what the user's `model.compile()` made, for evaluation."""
        plain = modes.plain_call(model)
        if torch.compiler.is_dynamo_compiling():
            return plain(*args, **kwargs)
        scope.unwind()
        loss_watch.end_all()
        if not module_hooks.is_for_training():
            return (users or plain)(*args, **kwargs)
        if self._bypass and (bypass := self._bypass()):
            bypass.undo.close()  # turns compilation back on, for Remate's own trace
        if not self._is_traceable:
            return plain(*args, **kwargs)
        _advice.check_context()
        try:
            if distributed.has_shards(model):
                raise NotOneGraphError("FSDP gathers its weights as it runs")
            if name := _advice.quantised_weight(model):
                raise NotOneGraphError(f"the weight '{name}' is quantised")
            self._compiled = self._compiled or CompiledEngine(
                self._loop, functools.partial(Tally, self.engine)
            )
            self._guard.is_off = True
            return self._compiled(plain, args, kwargs)
        except NotOneGraphError as error:
            note = error.note()
        gc.collect()  # Dynamo's errors are in cycles that would keep the caller's frames
        self._is_traceable = False
        try:
            outputs = plain(*args, **kwargs)
        except Exception:  # the model fails without a trace too, so try tracing again next time
            self._is_traceable = True
            raise
        self._loop.planner.note_eager(note)
        return outputs

    def remove(self) -> None:
        model = self._loop.model
        self._guard.remove()
        loss_watch.end_all()
        call = modes.compiled_call(model)
        if isinstance(call, functools.partial) and call.func == self._call:
            modes.set_compiled_call(model, call.args[1])
        for member in self._loop.members:
            if module_hooks.limit_of(member) is self:
                module_hooks.remove(member)

    def stop_offload(self, *, restores: bool) -> None:
        if (offload := self._loop.offload) is not None:
            offload.stop(restores=restores)
            self.engine.experience.set_offloader(None)
            # A pending backward cannot keep a budget that relied on offloading, so lift it.
            self._loop.offload, self._loop.planner = None, quiet_planner(AMPLE_BYTES)


modes.never_compile(_Enforcer._call, inside=False)


class Limit:
    """A budget in force on a model. Make one with `limit_memory`."""

    def __init__(self, loop: Loop, is_exact: bool) -> None:
        self._loop, self._members = loop, loop.members
        self._enforcer = _Enforcer(loop, is_exact)
        self._enforcer.install()

    @contextlib.contextmanager
    def _lifted(self) -> Iterator[None]:
        self._enforcer.remove()
        try:
            yield
        finally:
            self._enforcer.install()

    @property
    def plan(self) -> _core.Plan | None:
        """The plan that the latest backward followed; None before the first forward.

        Until the first backward it is an estimate, which has no loss in it.
        """
        latest = self._enforcer.engine.latest
        return latest[0] if latest else None

    @property
    def graph(self) -> _core.Graph | None:
        """The graph that `plan` was made for, with the measured costs."""
        latest = self._enforcer.engine.latest
        return latest[1] if latest else None

    def remove(self) -> None:
        """Lift the limit. A backward that is still to come works.

        Offloaded tensors come back, as far as they fit. The others can be used where they are.
        """
        self._enforcer.remove()
        self._enforcer.stop_offload(restores=True)


def _reserve_bytes(reserve: int | str | None) -> int | None:
    if reserve is None or reserve == 0:
        return None if reserve is None else 0
    try:
        return _core.parse_size(reserve)
    except ValueError as error:
        raise ValueError(f"reserve must be a size: {error}") from None


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(model.module)
    inner = modes.compiled_module(model)
    return model if inner is None else _unwrapped(inner)


def _members_of(model: object) -> list[torch.nn.Module]:
    given: Sequence[Any] = model if isinstance(model, list | tuple) and model else [model]
    for each in given:
        if not isinstance(each, torch.nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module or a list of them, not {type(each).__name__}"
            )
    return list(dict.fromkeys(map(_unwrapped, given)))


def limit_memory(
    model: torch.nn.Module | Sequence[torch.nn.Module],
    budget: int | float | str = "auto",
    *,
    optimizer: Optimizer | str = "AdamW",
    reserve: int | str | None = None,
    offload: Where | None = None,
    exact: bool = True,
    backend: str = "eager",
    verbose: int = 1,
    time_limit: float | None = None,
    seed: int = 0,
) -> Limit:
    """Keep each training step of `model` within `budget`: forward, loss, backward and update.

    A step begins when any module of the model is called with gradients on, and is planned when
    backward is called. An earlier limit on the model is replaced.

    Args:
        model: A module, or a list of modules that share the budget. It is not changed.
        budget: Bytes, a size such as "8GiB", a share of the plain peak such as "50%", "min", or
            "auto" for what is free.
        optimizer: Remate finds the real ones. Until one exists, this object or name stands in.
        reserve: Room for tensors that you hold outside the step.
        offload: A folder, or "cpu" for a GPU, to which weights, optimizer state and activations may
            move.
        exact: False lets wide layers run a tile of tokens at a time, which changes the rounding.
        backend: "inductor" fuses kernels, which changes the rounding.
        verbose: 0 prints nothing, 1 the plan for the largest batch so far, and 2 every plan.
        time_limit, seed: For the planner. The limit is in seconds.

    Returns:
        The limit, which has the latest plan and can be removed. You need not keep it.

    Raises:
        BudgetError: From `backward`, if no plan fits. No weight has changed.
        UnsupportedError: Here or in a step, for what Remate cannot measure or repeat.
        TypeError, ValueError: For an argument that is none of the above.

    Example:
        >>> limit = remate.torch.limit_memory(model, "8GiB")
        >>> loss(model(x), y).backward()
        >>> optimizer.step()
    """
    members = _members_of(model)
    if isinstance(optimizer, str):
        optimizers.optimizer_class(optimizer)
    else:
        optimizer = optimizers.given(optimizer)
    planner = make_planner(budget, verbose, time_limit, seed, backend)
    if len(members) > 1 and planner.uses_inductor:
        raise ValueError('backend="inductor" takes one model, not a list')
    loop = Loop(
        members, planner, optimizer, _reserve_bytes(reserve), make_offload(offload, backend)
    )
    _advice.check_parameters(loop.model)
    for earlier in map(module_hooks.limit_of, members):
        if isinstance(earlier, _Enforcer):
            earlier.remove()
            earlier.stop_offload(restores=loop.offload is None)
    if loop.offload is not None:
        loop.offload.start(loop)
    return Limit(loop, exact)
