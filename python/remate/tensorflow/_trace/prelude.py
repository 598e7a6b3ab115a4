"""Finds the sizes that depend on a batch's data, such as the number of words in its strings.

The ops that need only the batch run once ahead of the step, for their sizes alone. The step runs
them again, so its plan counts them like any others.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from remate.tensorflow._compat import private
from remate.tensorflow._trace import effects
from remate.tensorflow._trace.bounds import Extent
from remate.tensorflow._trace.function import copy_op
from remate.tensorflow._trace.nodes import Constants, Value, in_order

_TABLE_READS = ("LookupTableFind", "LookupTableSize")
# The axes that a gradient sums over are worked out from shapes, as in any other step.
_NEVER_FREE = ("Placeholder", "BroadcastGradientArgs")
_LONGEST_SHAPE = 8
_SEGMENT_IDS = {
    **{f"Segment{name}": 1 for name in ("Sum", "Mean", "Max", "Min", "Prod")},
    **{f"SparseSegment{name}": 2 for name in ("Sum", "Mean", "SqrtN")},
}


@dataclass
class Observed:
    """The sizes that a `Prelude` found, by op of the traced graph."""

    outputs: dict[Any, list[Value]] = field(default_factory=dict)
    leading_sizes: dict[Any, tuple[int, ...]] = field(default_factory=dict)
    """The first output dimensions of segment and ragged ops that the prelude cannot run itself."""


def _free_ops(graph: Any, batch: Sequence[Any]) -> list[Any]:
    """Returns the free ops: those that can also run ahead of the step, with the same result."""
    ops = in_order(graph.get_operations())
    tables_change = any(
        op.type.startswith(("LookupTableInsert", "LookupTableRemove")) for op in ops
    )
    captured = [each for each in graph.internal_captures if private.variable_spec(each) is None]
    free = dict.fromkeys(tensor.op for tensor in (*batch, *captured))
    for op in ops:
        reads_table = op.type.startswith(_TABLE_READS) and not tables_change
        is_pure = not (op.op_def.is_stateful or effects.may_hide_state(op.type))
        is_plain = op.type not in _NEVER_FREE and all(
            each.dtype != tf.variant for each in op.outputs
        )
        if (is_pure or reads_table) and is_plain and all(each.op in free for each in op.inputs):
            free[op] = None
    return list(free)


def _has_body(op: Any) -> bool:
    return any("func" in attribute.type for attribute in op.op_def.attr)


def _row_inputs(op: Any) -> list[Any]:
    if op.type in _SEGMENT_IDS:
        return [op.inputs[_SEGMENT_IDS[op.type]]]
    return list(op.inputs[3:]) if op.type == "RaggedTensorToTensor" else []


def _leading_sizes(op: Any, rows: list[Any]) -> list[Any]:
    def largest(counts: Any) -> Any:
        return tf.cast(tf.maximum(tf.reduce_max(counts), 0), tf.int64)

    if op.type in _SEGMENT_IDS:
        return [largest(rows[0] + 1)]
    sizes: list[Any] = []
    for kind, partition in zip(op.get_attr("row_partition_types"), rows, strict=True):
        if kind == b"ROW_SPLITS":
            lengths = partition[1:] - partition[:-1]
            sizes += ([] if sizes else [largest(tf.size(lengths))]) + [largest(lengths)]
        elif kind == b"VALUE_ROWIDS":
            sizes.append(largest(tf.unique_with_counts(partition).count))
        else:  # the number of rows
            sizes.append(largest(partition))
    return sizes


class Prelude:
    """The ops that need only the batch, run ahead of each step to read data-dependent sizes."""

    def __init__(self, concrete: Any, is_part: Sequence[bool]) -> None:
        """`is_part` says which of the batch's tensors belong to a sparse or ragged one."""
        graph = concrete.graph
        batch = graph.inputs[: len(is_part)]
        free = dict.fromkeys(_free_ops(graph, batch))
        varying = {tensor.op for tensor, part in zip(batch, is_part, strict=True) if part}
        for op in free:
            is_open = not all(each.shape.is_fully_defined() for each in op.outputs)
            if is_open or any(each.op in varying for each in op.inputs):
                varying.add(op)
        # A call's or block's outputs do not show the sizes inside it, so it is sized as usual.
        self._ops = [op for op in free if op in varying and not _has_body(op)]
        outputs = [tensor for op in self._ops for tensor in op.outputs]
        self._open = [each for each in outputs if not each.shape.is_fully_defined()]
        self._sizes = [each for each in outputs if self._may_be_a_size(each, free)]
        self._by_rows = [
            op
            for op in graph.get_operations()
            if op not in free and (rows := _row_inputs(op)) and all(t.op in free for t in rows)
        ]
        self._options = private.verbatim_options()
        specs = list(map(tf.TensorSpec.from_tensor, batch))
        find = tf.function(self._finder(graph, batch, list(free)), autograph=False)
        self._find = find.get_concrete_function(specs)

    @staticmethod
    def _may_be_a_size(tensor: Any, free: dict[Any, None]) -> bool:
        """Whether the tensor is a few integers that an op outside the prelude reads."""
        shape = tensor.shape
        is_short = shape.is_fully_defined() and shape.rank <= 1
        is_short = is_short and shape.num_elements() <= _LONGEST_SHAPE
        is_read = any(
            op not in free and not any(tensor is each for each in _row_inputs(op))
            for op in tensor.consumers()
        )
        return is_short and is_read and tensor.dtype in (tf.int32, tf.int64)

    def _finder(self, graph: Any, batch: list[Any], free: list[Any]) -> Callable[..., list[Any]]:
        def find(tensors: list[Any]) -> list[Any]:
            here = tf.compat.v1.get_default_graph()
            copies = {each.op: [tensor] for each, tensor in zip(batch, tensors, strict=True)}
            for outer, inner in graph.captures:
                if inner.op in free:
                    copies[inner.op] = [here.capture(outer)]

            def copy_of(tensor: Any) -> Any:
                return copies[tensor.op][tensor.value_index]

            for op in free:
                if op not in copies:
                    copies[op] = copy_op(op, list(map(copy_of, op.inputs))).outputs
            return [
                *(tf.raw_ops.Shape(input=copy_of(each)) for each in self._open),
                *(tf.reshape(copy_of(each), [-1]) for each in self._sizes),
                *(
                    tf.stack(_leading_sizes(op, list(map(copy_of, _row_inputs(op)))))
                    for op in self._by_rows
                ),
            ]

        return find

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
        return Observed(outputs, dict(zip(self._by_rows, entries, strict=True)))
