"""What an ATen call does besides making its outputs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from remate import _core
from remate.torch._compat import private
from remate.torch._layout import Layout

FILLERS = _core.aten_fillers()


def filled(layout: Layout, filler: int | None) -> torch.Tensor:
    return layout.empty() if filler is None else layout.empty().fill_(filler)


@functools.cache
def kind_of(op: Any) -> str:
    return str(getattr(op, "overloadpacket", op).__name__)


@functools.cache
def is_aten(op: Any) -> bool:
    """False for another library's op, and for a higher-order op such as `flex_attention`."""
    return bool(op.namespace == "aten" and hasattr(op, "overloadpacket"))


@functools.cache
def rule_of(op: Any) -> _core.AtenRule:
    return _core.aten_rule(kind_of(op) if is_aten(op) else "")


def has_dynamic_shape(op: Any) -> bool:
    return is_aten(op) and private.has_dynamic_shape(op)


@functools.cache
def may_write(op: Any) -> bool:
    return rule_of(op).hides_statistics or any(each for *_, each in private.typed_arguments(op))


def is_collective(op: Any) -> bool:
    return "c10d" in op.namespace


@functools.cache
def only_views(op: Any) -> bool:
    if not is_aten(op):
        return False
    changes_layout = torch.Tag.inplace_view in op.tags and not kind_of(op).startswith("resize")
    return bool(op.is_view or changes_layout or rule_of(op).hides_view)


def is_dense(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested
    return is_plain and not private.has_own_dispatch(tensor)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is fully described by a real storage and a `Layout`."""
    return is_dense(tensor) and not tensor.is_meta and private.has_storage(tensor)


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the dense tensors that hold the data of any tensor, even a sparse or wrapped one."""
    if private.has_own_dispatch(tensor):
        return [part for inner in private.inner_tensors(tensor) for part in dense_parts(inner)]
    if tensor.layout != torch.strided:
        return private.sparse_parts(tensor)
    return [tensor] if not tensor.is_meta and private.has_storage(tensor) else []


def tensors_among(*arguments: Any) -> list[torch.Tensor]:
    """Finds tensors in an op's arguments, which nest only in lists. A pytree is much slower."""
    tensors = []
    for each in arguments:
        if isinstance(each, torch.Tensor):
            tensors.append(each)
        elif isinstance(each, list | tuple):
            tensors += tensors_among(*each)
    return tensors


def bytes_of(tensor: torch.Tensor) -> int:
    return sum(part.nbytes for part in dense_parts(tensor))


def is_continuous(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_decision(op: Any, results: Sequence[Any]) -> bool:
    """Whether the call chooses indices from data, as the router of a mixture of experts does."""
    if rule_of(op).decides:
        return True
    return private.has_dynamic_shape(op) and any(
        isinstance(each, torch.Tensor) and each.dtype == torch.int64 for each in results
    )


@dataclass
class Effects:
    writes: list[Any] = field(default_factory=list)
    statistics: list[Any] = field(default_factory=list)
    """The running statistics that the op updates, although its schema does not say so."""
    draws: bool = False
    generator: torch.Generator | None = None
    has_own_random_state: bool = False
    """Whether the op draws from a private state, so that a repeat would draw other numbers."""


def effects_of(op: Any, args: Any, kwargs: Any) -> Effects:
    effects, named = Effects(), {}
    if not hasattr(op, "overloadpacket"):  # a higher-order op has no schema
        return effects
    for name, value, is_written in private.named_arguments(op, args, kwargs):
        named[name] = value
        if is_written:
            effects.writes += [leaf for leaf in private.tree_leaves(value) if leaf is not None]
    effects.generator = named.get("generator")
    effects.draws = torch.Tag.nondeterministic_seeded in op.tags and (
        "scaled_dot_product" not in str(op) or bool(named.get("dropout_p"))
    )
    rule = rule_of(op)
    effects.has_own_random_state = rule.has_own_random_state and bool(
        named["dropout"] and named["train"]
    )
    if rule.hides_statistics and named.get("training", True):
        running = (named["running_mean"], named["running_var"])
        effects.statistics = [value for value in running if value is not None]
    return effects
