"""Sizes an optimizer's state and step, and runs a stock one on a few parameters at a time."""

import contextlib
import copy
import functools
import random
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from remate import _core
from remate._errors import UnsupportedError
from remate.torch import _ops
from remate.torch._compat import modes, private
from remate.torch._measure import meter
from remate.torch._memory import devices

# In these optimizers, each parameter's update depends on that parameter alone.
_SEPARABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
_CPU_BYTES_A_SECOND, _GPU_BYTES_A_SECOND = 3e10, 1e12
_TICKS_A_CALL = 3
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_STEPS, _STEPS_OF_A_WRAPPER = 2, 12  # Lookahead copies the weights only after a few steps


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def inside(wrapper: object) -> list[Optimizer]:
    held = getattr(wrapper, "__dict__", {}).values()
    return [each for each in held if isinstance(each, Optimizer) and each is not wrapper]


def unwrapped(optimizer: Any) -> Any:
    """Strips wrappers that have no state of their own, such as accelerate's and Lightning's."""
    inner = inside(optimizer)
    if len(inner) == 1 and "state" not in vars(optimizer):
        return unwrapped(inner[0])
    return optimizer


def optimizer_class(name: str) -> Any:
    classes = {
        key.lower(): value
        for key, value in vars(torch.optim).items()
        if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
    }
    if name.lower() not in classes:
        raise ValueError(
            f"unknown optimizer {name!r}; pass the object, or one of {sorted(classes)}"
        )
    return classes[name.lower()]


def optimizer_named(name: str, parameters: list[torch.Tensor]) -> Optimizer:
    """Makes an optimizer to size in place of the user's. SGD is taken to have momentum."""
    options = {"momentum": 0.9} if name.lower() == "sgd" else {}
    optimizer: Optimizer = optimizer_class(name)([{"params": parameters}], **options)
    return optimizer


def given_or_named(optimizer: Optimizer | str, parameters: Iterable[torch.Tensor]) -> Optimizer:
    if isinstance(optimizer, str):
        return optimizer_named(optimizer, list(parameters))
    return given(optimizer)


def given(optimizer: object) -> Optimizer:
    if not isinstance(inner := unwrapped(optimizer), Optimizer):
        raise TypeError(f"optimizer must be a torch.optim object or its name, not {optimizer!r}")
    return inner


def settings_of(optimizer: Optimizer) -> tuple[Any, ...]:
    """Returns a key that changes whenever the optimizer's memory might, and not with `lr`."""
    return tuple(
        (
            tuple(map(id, group["params"])),
            *(
                key
                for key, value in group.items()
                if isinstance(value, int | float) and value and not key.endswith("lr")
            ),
        )
        for group in optimizer.param_groups
    )


def state_bytes_of(optimizer: Optimizer, parameters: Sequence[torch.Tensor]) -> int:
    """The bytes of state that the optimizer holds for these parameters now."""
    tensors = private.tensors_in([optimizer.state.get(each) for each in parameters])
    return sum(_ops.bytes_of(each) or each.nbytes for each in tensors)


def whole_state_bytes(optimizer: Optimizer) -> int:
    states = {id(each.state): each for each in (optimizer, *inside(optimizer))}
    return sum(state_bytes_of(each, list(each.state)) for each in states.values())


@dataclass(frozen=True)
class Footprint:
    """The state that an optimizer keeps, and the workspace and work of one of its steps."""

    state_bytes: int = 0
    workspace: int = 0
    calls: int = 0
    touched_bytes: int = 0
    movable_bytes: int = 0
    """The part of `state_bytes` that can be offloaded."""

    def __add__(self, other: "Footprint") -> "Footprint":
        """The footprint of this step followed by the other."""
        return Footprint(
            self.state_bytes + other.state_bytes,
            max(self.workspace, other.workspace),
            self.calls + other.calls,
            self.touched_bytes + other.touched_bytes,
            self.movable_bytes + other.movable_bytes,
        )

    def seconds(self, device: torch.device, tick: float) -> float:
        """Estimates the step's time, taking each call to be one pass over its tensors."""
        speed = _GPU_BYTES_A_SECOND if devices.is_for_gpu(device) else _CPU_BYTES_A_SECOND
        return _TICKS_A_CALL * tick * self.calls + self.touched_bytes / speed


def is_movable(state: torch.Tensor) -> bool:
    is_dense = type(state) is torch.Tensor and state.layout == torch.strided
    return is_dense and state.untyped_storage().nbytes() >= state.nbytes >= _core.LEAST_MOVED_BYTES


def _apart(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="meta")


class _Lifetimes(private.TorchDispatchMode):
    """Logs when each storage is made and when Python frees it."""

    def __init__(self, rounding: _core.Rounding) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rounding = rounding
        self.events: list[tuple[int, int]] = []
        self.calls = self.touched_bytes = 0
        self.kernels: dict[Any, tuple[int, Any]] = {}
        """The largest call of each op that may have a workspace."""
        self._addresses: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self._dead: list[weakref.ref[torch.UntypedStorage]] = []

    def log_deaths(self) -> None:
        self.events += [(self._addresses.pop(each), 0) for each in self._dead]
        self._dead.clear()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0
        if _ops.is_collective(op):
            raise UnsupportedError("it communicates with other ranks")
        if any(map(private.has_own_dispatch, private.tensors_in((args, kwargs)))):
            return NotImplemented  # a subclass makes its own calls, which come here in turn
        is_foreign = not _ops.is_aten(op) and op.namespace not in ("prim", "profiler")
        if is_foreign or _ops.kind_of(op) in _PRODUCTS:
            size = sum(each.nbytes for each in private.tensors_in((args, kwargs)))
            if size > self.kernels.get(op, (0,))[0]:
                layouts = private.tree_map_only(torch.Tensor, _apart, (args, kwargs or {}))
                self.kernels[op] = size, layouts
        result = op(*args, **(kwargs or {}))
        self.log_deaths()
        self.calls += 1
        self.touched_bytes += sum(each.nbytes for each in private.tensors_in((args, result)))
        seen = {
            private.storage_id(leaf)
            for leaf in private.tensors_in((args, kwargs))
            if op is not torch.ops.aten.lift_fresh.default
        }
        for leaf in private.tensors_in(result):
            if private.storage_id(leaf) not in seen:
                storage, address = leaf.untyped_storage(), private.storage_id(leaf)
                self.events.append((address, _core.block_bytes(storage.nbytes(), self._rounding)))
                # A callback written in Python would swallow Ctrl-C.
                self._addresses[weakref.ref(storage, self._dead.append)] = address
        return result


def _twin(parameter: torch.Tensor) -> torch.Tensor:
    twin = torch.nn.Parameter(torch.empty_like(private.local_part(parameter), device="meta"))
    twin.grad = torch.empty_like(twin)
    return twin


def _shadow(optimizer: Optimizer, twins: dict[int, Any]) -> Optimizer:
    """Copies the optimizer without its state, and with only `twins`, the meta copies of weights."""
    groups = []
    for group in optimizer.param_groups:
        own = [parameter for parameter in group["params"] if id(parameter) in twins]
        # Meta tensors have no fused kernels, and the unfused step has the same state.
        changes: dict[str, Any] = {key: False for key in ("fused", "capturable") if key in group}
        if "foreach" in group and group["foreach"] is None:
            changes["foreach"] = not group.get("fused") and private.defaults_to_foreach(own)
        if isinstance(group.get("lr"), torch.Tensor) and _is_stock(optimizer):
            changes["lr"] = float(group["lr"])
        groups.append({**group, **changes, "params": [twins[id(each)] for each in own]})

    shadow = object.__new__(type(optimizer))
    memo: dict[int, Any] = {id(each): each for each in parameters_of(optimizer)} | twins
    memo |= {id(each): _shadow(each, twins) for each in inside(optimizer)}
    for key, value in vars(optimizer).items():
        # Drop the hooks: a subclass's step may call its parent's, which runs them.
        if key.endswith("_hooks"):
            vars(shadow)[key] = {}
        elif isinstance(value, torch.nn.Module):  # a copy would double the weights
            raise UnsupportedError("it holds a module")
        elif key not in ("state", "param_groups", "step"):
            vars(shadow)[key] = copy.deepcopy(value, memo)
    vars(shadow).update(param_groups=groups, state=defaultdict(dict))
    return shadow


def _is_stock(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _is_fused(optimizer: Optimizer) -> bool:
    return _is_stock(optimizer) and all(group.get("fused") for group in optimizer.param_groups)


def _workspace_of(op: Any, arguments: Any, device: torch.device) -> int:
    """Measures an op's workspace on real zeros, since meta tensors show no temporaries."""
    args, kwargs = private.tree_map_only(
        torch.Tensor, lambda each: torch.zeros_like(each, device=device), arguments
    )
    run = functools.partial(meter.run_alone, device, functools.partial(op, *args, **kwargs))
    result, _, peak = meter.where_readable(device, run)
    return max(0, peak - sum(each.nbytes for each in private.tensors_in(result)))


def footprint(optimizer: Optimizer, parameters: Sequence[torch.Tensor]) -> Footprint:
    """Finds the footprint of a step on these parameters, by taking a few steps on meta tensors."""
    if not parameters:
        return Footprint()
    device = parameters[0].device
    lifetimes, drawn = _Lifetimes(devices.rounding(device)), random.getstate()
    try:
        # Leaving `suspended` also pops `lifetimes`, even after an error.
        with (
            modes.suspended(),
            modes.compiles_nothing(must=not _is_stock(optimizer)),  # stock ones compile nothing
            torch.random.fork_rng([]),
            torch.inference_mode(False),
        ):
            shadow = _shadow(optimizer, {id(each): _twin(each) for each in parameters})
            modes.DISPATCH_MODES.push(lifetimes)
            if isinstance(shadow, torch.optim.Adagrad):  # its constructor makes its state
                shadow.state = torch.optim.Adagrad(parameters_of(shadow)).state
            for _ in range(_STEPS_OF_A_WRAPPER if inside(optimizer) else _STEPS):
                lifetimes.calls = lifetimes.touched_bytes = 0
                private.bare_step(optimizer)(shadow)
            modes.DISPATCH_MODES.pop()
            calls = lifetimes.kernels.items()
            hidden = max((_workspace_of(op, given, device) for op, (_, given) in calls), default=0)
    except Exception as error:
        raise UnsupportedError(
            f"Remate cannot size a step of {type(optimizer).__name__} ({error}). With "
            "limit_memory, name a stock optimizer that holds as much, and add any rest to reserve="
        ) from error
    finally:
        random.setstate(drawn)
    lifetimes.log_deaths()
    usage = _core.replay_allocations(lifetimes.events)
    state = private.tensors_in([[*each.state.values()] for each in (shadow, *inside(shadow))])
    movable = sum({id(each): each.nbytes for each in state if is_movable(each)}.values())
    if _is_fused(optimizer):  # a fused kernel reads each tensor, or a dense copy of it, once
        copied = max((each.nbytes for each in parameters if not each.is_contiguous()), default=0)
        touched = usage.kept_bytes + 2 * sum(each.nbytes for each in parameters)
        return Footprint(usage.kept_bytes, copied, len(parameters), touched, movable)
    workspace = usage.peak_bytes - usage.kept_bytes + hidden
    return Footprint(usage.kept_bytes, workspace, lifetimes.calls, lifetimes.touched_bytes, movable)


def steps_by_group(optimizer: Optimizer) -> bool:
    """Whether `step` is one loop over the groups that updates each parameter by itself."""
    has_stock_step = private.bare_step(optimizer).__module__.startswith("torch.optim.")
    return has_stock_step and not inside(optimizer) and not isinstance(optimizer, torch.optim.LBFGS)


def is_separable(optimizer: Optimizer) -> bool:
    return type(optimizer) in _SEPARABLE and not private.has_step_hooks(optimizer)


@contextlib.contextmanager
def with_gradients(
    parameters: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]
) -> Iterator[None]:
    try:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        yield
    finally:
        for parameter in parameters:
            parameter.grad = None


def update_some(
    optimizer: Optimizer,
    group_index: int,
    parameters: list[torch.Tensor],
    gradients: list[torch.Tensor],
) -> None:
    """Run the optimizer's own step on these parameters of one group."""
    groups = optimizer.param_groups
    optimizer.param_groups = [{**groups[group_index], "params": parameters}]
    try:
        with with_gradients(parameters, gradients):
            private.bare_step(optimizer)(optimizer)
    finally:
        optimizer.param_groups = groups
