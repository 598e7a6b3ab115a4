"""Bounds the few numbers that are computed from a uniform draw, since a size may be one of them.

    u = uniform(())            lies between 0 and 1
    k = cast(u * 4, int32)     between 0 and 4
    range(6 * k | 1)           has at most 25 elements

Only ops that never fall as their inputs rise pass a ceiling on, and only among numbers that are
not negative. So running such an op on its inputs' ceilings gives the ceiling of its result.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from remate.tensorflow._trace.nodes import Node, Value

_MOST_ELEMENTS = 8
_DRAWS = {"RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"}
_RISING = {"AddV2", "Cast", "ConcatV2", "Identity", "Maximum", "Minimum", "Mul", "Pack"}
_FIRST_RISES = {"BitwiseOr", "StridedSlice"}
# Maps an op to the position of the input whose elements set the size of its result.
_SIZED_BY = {"Range": 1, "Reshape": 1, "Fill": 0, "Tile": 1}


def _is_fixed(value: Value) -> bool:
    return value.exact and value.content is not None


def _ceiling(value: Value) -> Any:
    if _is_fixed(value) and value.dtype.is_numeric and not value.dtype.is_complex:
        return value.content if (value.content.numpy() >= 0).all() else None
    return value.ceiling


def _rises(node: Node, result: Value) -> bool:
    if not result.dtype.is_floating and result.dtype not in (tf.int32, tf.int64):
        return False  # a narrow integer could wrap around
    if node.kind in _FIRST_RISES and all(map(_is_fixed, node.inputs[1:])):
        return node.kind != "BitwiseOr" or bool((node.inputs[1].content.numpy() == 1).all())
    return node.kind in _RISING


def pass_on(node: Node, result: Value, run: Callable[[list[Any]], Any]) -> None:
    """Sets the result's ceiling, if it has one. `run` runs the same op on other inputs."""
    if not result.exact or math.prod(result.shape) > _MOST_ELEMENTS:
        return
    if node.kind in _DRAWS:
        result.ceiling = tf.ones(result.shape, result.dtype)
    elif any(each.ceiling is not None for each in node.inputs) and _rises(node, result):
        ceilings = list(map(_ceiling, node.inputs))
        if all(each is not None for each in ceilings):
            result.ceiling = run(ceilings)


def at_ceiling(node: Node) -> Node | None:
    """Returns a copy of the op with its size input at the ceiling, or None if there is none."""
    position = _SIZED_BY.get(node.kind)
    if position is None or (size := node.inputs[position]).ceiling is None:
        return None
    if node.kind == "Range" and not all(
        _is_fixed(e) and _ceiling(e) is not None for e in node.inputs[::2]
    ):
        return None
    inputs = [*node.inputs]
    inputs[position] = replace(size, content=size.ceiling)
    return replace(node, inputs=inputs)
