"""Finds a call's results and cost, by running it on zeros if it is small, or else from rules."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from remate import _core
from remate._errors import UnsupportedError
from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._layout import Layout
from remate.torch._measure import meter, simulation

_CPU, _META = torch.device("cpu"), torch.device("meta")
# A kernel with an erratic workspace is worth a longer run, since no rule comes close to it.
_MOST_BYTES, _MOST_FLOPS, _ERRATIC_FACTOR = 64 * 2**20, 1e10, 8
_FAILURES = RuntimeError, IndexError, ValueError, TypeError, AssertionError


@dataclass(frozen=True)
class Made:
    """A new tensor among a call's results."""

    layout: Layout
    size: int
    offset: int


@dataclass(frozen=True)
class Given:
    """A result that is one of the call's tensors."""

    position: int


@dataclass(frozen=True)
class Behaviour:
    results: Any
    """The call's results, with a `Made` or a `Given` in place of each tensor."""
    made_bytes: int
    workspace: int = 0
    seconds: float = 0


def map_tensors(function: Callable[[Any], Any], value: Any, kind: Any = torch.Tensor) -> Any:
    """Maps over an op's arguments or results, which nest only in lists and tuples."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, each, kind) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _call(op: Any, args: Any, kwargs: Any, change: Any, device: torch.device) -> Behaviour:
    """Makes the call with `change` applied to each tensor, and describes what it did."""
    args, kwargs = map_tensors(change, args), {k: map_tensors(change, v) for k, v in kwargs.items()}
    if _ops.is_aten(op) and private.takes_device(op):
        kwargs["device"] = device
    if "generator" in kwargs:
        kwargs["generator"] = None
    given = _ops.tensors_among(args, [*kwargs.values()])
    call = functools.partial(op, *args, **kwargs)
    if device == _META:
        result, peak = call(), 0
    else:
        result, _, peak = meter.where_readable(_CPU, lambda: meter.run_alone(_CPU, call))
    sizes: list[int] = []

    def describe(tensor: torch.Tensor) -> Made | Given:
        if positions := [at for at, each in enumerate(given) if each is tensor]:
            return Given(positions[0])
        sizes.append(tensor.untyped_storage().nbytes())
        return Made(
            replace(Layout.of(tensor), device=_CPU), sizes[-1], int(tensor.storage_offset())
        )

    results = map_tensors(describe, result)
    return Behaviour(results, sum(sizes), max(0, peak - sum(sizes)))


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return replace(Layout.of(tensor), device=_META).empty()


def _run_on_zeros(op: Any, args: Any, kwargs: Any) -> Behaviour:
    effects = _ops.effects_of(op, args, kwargs)
    written = set(map(id, effects.writes + effects.statistics))

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if _ops.has_dynamic_shape(op) and tensor.dtype == torch.bool:  # a full mask selects most
            return Layout.of(tensor).zeros().fill_(True)
        return Layout.of(tensor).zeros() if id(tensor) in written else tensor

    with simulation.simulating(None):
        return _call(op, args, kwargs, stand_in, _CPU)


def _assumed_workspace(
    op: Any, inputs: Sequence[torch.Tensor], made_bytes: int, cpu_threads: int
) -> int:
    kind, tags = (_ops.kind_of(op), op.tags) if _ops.is_aten(op) else ("", ())
    call = _core.AtenCall(
        kind=kind,
        is_pointwise=torch.Tag.pointwise in tags,
        is_reduction=torch.Tag.reduction in tags,
        inputs=[
            _core.Operand(
                x.stride(), x.numel(), x.itemsize, x.is_floating_point(), x.is_contiguous()
            )
            for x in inputs
        ],
        made_bytes=made_bytes,
    )
    has_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return _core.assumed_workspace(call, cpu_threads, has_bfloat16)


def _records(layouts: Sequence[Layout]) -> list[_core.ValueRecord]:
    return [_core.ValueRecord(each.shape, each.bytes) for each in layouts]


def behaviour_of(op: Any, args: Any, kwargs: Any, is_gpu: bool) -> Behaviour:
    inputs, kind = _ops.tensors_among(args, [*kwargs.values()]), _ops.kind_of(op)
    found: Behaviour | None = None
    reason = ""
    try:
        with private.selecting_everything():
            found = _call(op, args, kwargs, _on_meta, _META)
    except _FAILURES as error:
        reason = str(error)  # the error's traceback would keep the tensors

    made: list[Made] = []
    map_tensors(made.append, found and found.results, Made)
    records = _records([*map(Layout.of, inputs)]), _records([each.layout for each in made])
    if kind in _ops.FILLERS or _ops.rule_of(op).picks:  # they do not read their first input whole
        records = records[0][1:], records[1]
    factor = _ERRATIC_FACTOR if _ops.rule_of(op).has_erratic_workspace else 1
    size = max([found.made_bytes if found else 0, *(each.nbytes // 4 for each in inputs)])
    is_small = (
        size <= factor * _MOST_BYTES and _core.count_flops(kind, *records) <= factor * _MOST_FLOPS
    )
    is_harmless = hasattr(op, "overloadpacket") and _core.is_pure_library(op.namespace)
    workspace = None
    if is_small and is_harmless and not (is_gpu and found):
        try:
            found = _run_on_zeros(op, args, kwargs)
            workspace = found.workspace
        except _FAILURES as error:
            reason = str(error)
    if found is None:
        raise UnsupportedError(
            f"Remate cannot tell the sizes of {op}'s results without running it: "
            + reason.partition("\n")[0]
        )
    cpu_threads = 0 if is_gpu else torch.get_num_threads()
    if workspace is None:
        workspace = _assumed_workspace(op, inputs, sum(each.size for each in made), cpu_threads)
    seconds = _core.estimate_seconds(kind, *records, cpu_threads)
    return replace(found, workspace=workspace, seconds=seconds)
