"""Finds the sizes that depend on a batch's data, such as the number of words in its strings.

The ops behind those sizes run once ahead of the step, one at a time. The step runs them again, so
its plan counts them like any others. It also keeps room for that early run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from remate.tensorflow._compat import private
from remate.tensorflow._trace.bounds import Extent
from remate.tensorflow._trace.free_ops import FreeOps, has_body
from remate.tensorflow._trace.function import copy_op
from remate.tensorflow._trace.nodes import Constants, Value
from remate.tensorflow._trace.rows import leading_sizes, row_inputs


@dataclass
class Observed:
    """The sizes that a `Prelude` found, by op of the traced graph."""

    outputs: dict[Any, list[Value]] = field(default_factory=dict)
    leading_sizes: dict[Any, tuple[int, ...]] = field(default_factory=dict)
    """The first output dimensions of segment and ragged ops that the prelude cannot run itself."""
    early: frozenset[Any] = frozenset()
    """The ops that the prelude runs."""


class Prelude:
    """The ops that are run ahead of each step, to read the sizes that are in the batch's data."""

    def __init__(
        self, concrete: Any, is_part: Sequence[bool], shapes: Sequence[tuple[int, ...]]
    ) -> None:
        """`is_part` says which tensors belong to a sparse or ragged one. `shapes` are a batch's."""
        graph = concrete.graph
        batch = graph.inputs[: len(is_part)]
        self._free = free = FreeOps(graph, batch)
        # What the shapes of a dense batch decide is sized as usual, and need not run.
        by_data = free.sized_by_data(
            [
                tf.TensorSpec(tensor.shape if part else shape, tensor.dtype)
                for tensor, part, shape in zip(batch, is_part, shapes, strict=True)
            ]
        )
        parts = [tensor for tensor, part in zip(batch, is_part, strict=True) if part]
        self._by_rows = [
            op
            for op in graph.get_operations()
            if op not in free.ops
            and (rows := row_inputs(op))
            and all(each.op in free.ops for each in rows)
        ]
        self._sizes = [each for each in free.sizes(by_data, parts) if not _only_gives_rows(each)]
        unknown = by_data | {each.ref() for each in (*parts, *self._sizes)}
        # A call's or block's outputs do not show the sizes inside it, so it is sized as usual.
        self._ops = [
            op
            for op in free.ops
            if any(each.ref() in unknown for each in (*op.inputs, *op.outputs)) and not has_body(op)
        ]
        outputs = [tensor for op in self._ops for tensor in op.outputs]
        self._open = [each for each in outputs if not each.shape.is_fully_defined()]
        rows = [each for op in self._by_rows for each in row_inputs(op)]
        self._early = free.behind([*self._open, *self._sizes, *rows])
        self._options = private.verbatim_options()
        specs = list(map(tf.TensorSpec.from_tensor, batch))
        self._find = tf.function(self._write, autograph=False).get_concrete_function(specs)

    def _write(self, tensors: list[Any]) -> list[Any]:
        """Copies the early ops as a chain. Each result is read at once, so that it can be freed."""
        copies = self._free.copy_inputs(tensors)
        shapes = dict.fromkeys(each.ref() for each in self._open)
        previous: list[Any] = []

        def copy_of(tensor: Any) -> Any:
            return copies[tensor.op][tensor.value_index]

        for op in self._early:
            if op not in copies:
                with tf.control_dependencies(previous):
                    made = copy_op(op, list(map(copy_of, op.inputs)))
                copies[op], previous = made.outputs, [made]
            for each in filter(lambda each: each.ref() in shapes, op.outputs):
                shapes[each.ref()] = shape = tf.raw_ops.Shape(input=copy_of(each))
                previous.append(shape.op)
        with tf.control_dependencies(previous):
            return [
                *shapes.values(),
                *(tf.reshape(copy_of(each), [-1]) for each in self._sizes),
                *(
                    tf.stack(leading_sizes(op, list(map(copy_of, row_inputs(op)))))
                    for op in self._by_rows
                ),
            ]

    def run(self, tensors: Sequence[Any]) -> Extent:
        arguments = [*tensors, *self._find.captured_inputs]
        count = len(self._find.outputs)
        found = private.call_function(self._find.name, count, arguments, self._options)
        return tuple(tuple(each.numpy().tolist()) for each in found)

    def describe(self, found: Extent, constants: Constants) -> Observed:
        """Turns `found`, a result of `run` or a bound on one, into sizes for each op."""
        entries = iter(found)
        values = {each.ref(): Value(each.dtype, next(entries), False) for each in self._open}
        for each in self._sizes:
            elements = next(entries)
            content = constants.get(elements if each.shape.rank else elements[0], each.dtype)
            values[each.ref()] = Value(each.dtype, content.shape, False, content.content)
        outputs = {
            op: [
                values.get(each.ref()) or Value(each.dtype, tuple(each.shape))
                for each in op.outputs
            ]
            for op in self._ops
        }
        leading = dict(zip(self._by_rows, entries, strict=True))
        return Observed(outputs, leading, frozenset(self._early))


def _only_gives_rows(tensor: Any) -> bool:
    return all(any(tensor is each for each in row_inputs(op)) for op in tensor.consumers())
