"""Sizes TensorLists and Optionals, in which loops and branches keep their activations."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from remate._probing import Probe
from remate.tensorflow._trace.nodes import Holding, Node, Value, unsupported

_Known = Callable[[Any, Any, bool], Value]


def like(value: Value) -> Value:
    """Returns a new value of the same size, without the original's content or storage."""
    return Value(value.dtype, value.shape, value.exact, holding=value.holding)


def outline(value: Value) -> tuple[Any, ...]:
    """Returns a key that is equal for values with the same sizes and known content."""
    held = value.holding
    inside = held and (held.length, held.exact, *map(outline, held.entry + held.by_branch))
    return value.shape, value.exact, id(value.content), inside


def either(node: Node, first: Value, second: Value) -> Value:
    """A value that is large enough to be one or the other."""
    if first is second:
        return first
    if len(first.shape) != len(second.shape):
        raise unsupported(node, f"a tensor has shape {first.shape} or {second.shape}; use one rank")
    exact = first.exact and second.exact and first.shape == second.shape
    merged = Value(first.dtype, tuple(map(max, first.shape, second.shape)), exact)
    if first.content is second.content:
        merged.content = first.content
    if first.holding and second.holding:
        merged.holding = _merge(node, first.holding, second.holding, max)
    return merged


def one_of_branches(results: Sequence[Value]) -> Value:
    """Returns an Optional as large as the largest of the branches' `results`."""
    held = [standing_alone(value.holding) for value in results if value.holding]
    borrowed = frozenset().union(*(each.borrowed for each in held))
    most = max(each.bytes for each in held)
    return _variant(Holding((), 0, True, most, borrowed, is_optional=True, by_branch=(*results,)))


def _merge_entries(node: Node, first: Sequence[Value], second: Sequence[Value]) -> Any:
    if not (first and second):
        return tuple(first or second)
    return tuple(either(node, *pair) for pair in zip(first, second, strict=True))


def _merge(node: Node, first: Holding, second: Holding, combine: Callable[..., int]) -> Holding:
    if len(first.by_branch) != len(second.by_branch):
        return one_of_branches([_variant(first), _variant(second)]).holding or first
    merged = Holding(
        _merge_entries(node, first.entry, second.entry),
        max(first.length, second.length),
        first.exact and second.exact and first.length == second.length,
        combine((first.bytes, second.bytes)),
        first.borrowed | second.borrowed,
        first.origin or second.origin,
        max(first.pushed, second.pushed),
        first.is_optional,
        _merge_entries(node, first.by_branch, second.by_branch),
    )
    if first.origin and second.origin and (first.origin is not second.origin or combine is sum):
        return replace(merged, bytes=merged.full_bytes, origin=None)
    return capped(merged)


def capped(holding: Holding) -> Holding:
    return replace(holding, bytes=min(holding.bytes, holding.full_bytes))


def standing_alone(holding: Holding) -> Holding:
    """Returns the list without an origin, so that all its entries count as its own bytes."""
    return replace(holding, bytes=holding.full_bytes, origin=None) if holding.origin else holding


def _store(node: Node, holding: Holding, values: Sequence[Value], *, longer: int) -> Holding:
    added, borrowed, entry = 0, set(holding.borrowed), []
    for value in values:
        if value.holding:
            value = replace(value, holding=standing_alone(value.holding), view_of=None)
        if value.storage.variable is not None:
            borrowed.add(value.storage)
        elif value.storage.tensor is None:
            added += value.bytes
        # Only pushed entries keep their content: a list filled by index may also read as zeros.
        entry.append(value if longer and value.content is not None else like(value))
    stored = replace(
        holding,
        entry=_merge_entries(node, holding.entry, entry),
        length=holding.length + longer,
        bytes=holding.bytes + added,
        borrowed=frozenset(borrowed),
        pushed=holding.pushed + longer,
    )
    return capped(stored)


def _declared(dtype: Any, shape: Value) -> tuple[Value, ...]:
    """Returns the entry that an `element_shape` input describes, or () if the shape is partial."""
    if shape.content is None or len(shape.shape) != 1 or any(shape.content.numpy() < 0):
        return ()
    return (Value(dtype, tuple(shape.content.numpy().tolist()), shape.exact),)


def _entry(node: Node, holding: Holding, traced: Any, *, stacked: bool = False) -> Value:
    """Returns the value that reading the list gives. An unset entry takes its declared shape."""
    shape = traced.shape[1:] if stacked else traced.shape
    entry = holding.entry or _declared(traced.dtype, node.inputs[-1])
    if not entry and not shape.is_fully_defined():
        raise unsupported(node, "the size of the list's entries is unknown; give an element_shape")
    return entry[0] if entry else Value(traced.dtype, tuple(shape))


def _read(entry: Value) -> Value:
    return entry if entry.tensor is not None else replace(entry, view_of=None)


def _variant(holding: Holding) -> Value:
    return Value(tf.variant, (), holding=holding)


def _computed(holding: Holding) -> Holding:
    """Returns the list with the same sizes, but with its entries' contents unknown."""
    branches = [_variant(_computed(each.holding)) for each in holding.by_branch if each.holding]
    return replace(holding, entry=tuple(map(like, holding.entry)), by_branch=tuple(branches))


def _possible_entries(holding: Holding) -> list[tuple[Value, ...]]:
    inner = [_possible_entries(each.holding) for each in holding.by_branch if each.holding]
    return [holding.entry, *itertools.chain(*inner)]


def _unwrap(node: Node, holding: Holding, traced: list[Any]) -> list[Value] | None:
    wanted = [each.dtype for each in traced]
    fitting = [each for each in _possible_entries(holding) if [v.dtype for v in each] == wanted]
    if fitting:
        return list(map(_read, functools.reduce(functools.partial(_merge_entries, node), fitting)))
    if all(each.shape.is_fully_defined() for each in traced):
        return [Value(each.dtype, tuple(each.shape)) for each in traced]
    return None


def _make(node: Node) -> Holding | None:
    """Returns the list that the op creates, or None if it is not an op that creates one."""
    inputs = node.inputs
    match node.kind:
        case "EmptyTensorList":
            return Holding()
        case "OptionalNone":
            return Holding(is_optional=True)
        case "OptionalFromValue":
            return _store(node, Holding(is_optional=True), inputs, longer=1)
        case "TensorListReserve":
            if inputs[1].content is None:
                raise unsupported(node, "the list's size depends on data; give it a fixed size")
            dtype = tf.as_dtype(node.definition.attr["element_dtype"].type)
            return Holding(_declared(dtype, inputs[0]), int(inputs[1].content), inputs[1].exact)
        case "TensorListFromTensor":
            whole = inputs[0]
            row = Value(whole.dtype, whole.shape[1:], whole.exact)
            return Holding((row,), whole.shape[0], whole.exact, whole.bytes)
    return None


def _change(node: Node, holding: Holding) -> Holding | None:
    """Returns the op's input list after the op has changed it, or None for any other op."""
    match node.kind:
        case "TensorListPushBack":
            return _store(node, holding, node.inputs[1:], longer=1)
        case "TensorListSetItem":
            grows = node.definition.attr.get("resize_if_index_out_of_bounds")
            if grows is not None and grows.b:
                raise unsupported(node, "the list has no largest size; use dynamic_size=False")
            return _store(node, holding, node.inputs[2:], longer=0)
        case "ZerosLike":
            zeros = _computed(replace(holding, borrowed=frozenset(), origin=None, pushed=0))
            return replace(zeros, bytes=zeros.full_bytes)
        case "AddN":
            for other in node.inputs[1:]:
                holding = _merge(node, holding, other.holding or Holding(), sum)
            return _computed(holding)
    return None


def _query(node: Node, holding: Holding, traced: list[Any], known: _Known) -> list[Value] | None:
    match node.kind:
        case "TensorListGetItem":
            return [_read(_entry(node, holding, traced[0]))]
        case "TensorListPopBack":
            rest = replace(holding, length=max(0, holding.length - 1), pushed=holding.pushed - 1)
            return [_variant(capped(rest)), _read(_entry(node, holding, traced[1]))]
        case "TensorListStack":
            row = _entry(node, holding, traced[0], stacked=True)
            node.probe = Probe(workspace=row.bytes)
            return [Value(row.dtype, (holding.length, *row.shape), holding.exact and row.exact)]
        case "TensorListLength":
            return [known(holding.length, tf.int32, holding.exact)]
        case "TensorListElementShape" if holding.entry:
            return [known(holding.entry[0].shape, traced[0].dtype, holding.entry[0].exact)]
        case "TensorListElementShape":
            return [Value(traced[0].dtype, (8,), exact=False)]
        case "OptionalHasValue":
            return [Value(tf.bool, ())]
        case "OptionalGetValue":
            return _unwrap(node, holding, traced)
    return None


def outputs(node: Node, traced: list[Any], known: _Known) -> list[Value]:
    """Size an op that takes or returns a variant. `known` makes a value with given elements."""
    made = _make(node)
    holding = node.inputs[0].holding if node.inputs else None
    if made is None and holding is not None:
        made = _change(node, holding)
        if made is None and (values := _query(node, holding, traced, known)):
            return values
    if made is None:
        raise unsupported(node, "it handles an opaque object of unknown size")
    return [_variant(made)]
