"""Finds the ops of a trace that need only the batch, and those whose sizes are in its data."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from remate.tensorflow._compat import private
from remate.tensorflow._trace import effects
from remate.tensorflow._trace.function import copy_op
from remate.tensorflow._trace.nodes import in_order
from remate.tensorflow._trace.sizes import SHAPE_READERS

_TABLE_READS = ("LookupTableFind", "LookupTableSize")
# The axes that a gradient sums over are worked out from shapes, as in any other step.
_NEVER_FREE = ("Placeholder", "BroadcastGradientArgs")
_LONGEST_SHAPE = 16  # the gradient of a tile has twice the rank


def has_body(op: Any) -> bool:
    return any("func" in attribute.type for attribute in op.op_def.attr)


def _is_open(tensor: Any) -> bool:
    return not tensor.shape.is_fully_defined()


def _is_like_a_shape(tensor: Any) -> bool:
    shape = tensor.shape
    is_short = shape.is_fully_defined() and shape.rank <= 1
    is_short = is_short and shape.num_elements() <= _LONGEST_SHAPE
    return bool(is_short) and tensor.dtype in (tf.int32, tf.int64)


def _is_integer_scalar(tensor: Any) -> bool:
    return _is_like_a_shape(tensor) and tensor.shape.rank == 0


def _sets_a_size(readers: Iterable[Any]) -> bool:
    """Whether arithmetic on shapes leads from these ops to a block or to an open size."""
    waiting, seen = list(readers), set()
    while waiting:
        op = waiting.pop()
        if op not in seen:
            seen.add(op)
            if has_body(op) or any(map(_is_open, op.outputs)):
                return True
            waiting += [
                to for each in op.outputs if _is_like_a_shape(each) for to in each.consumers()
            ]
    return False


class FreeOps:
    """The ops that can also run ahead of the step, with the same result."""

    def __init__(self, graph: Any, batch: Sequence[Any]) -> None:
        self._graph, self._batch = graph, batch
        ops = in_order(graph.get_operations())
        tables_change = any(
            op.type.startswith(("LookupTableInsert", "LookupTableRemove")) for op in ops
        )
        captured = [each for each in graph.internal_captures if private.variable_spec(each) is None]
        self.ops = dict.fromkeys(tensor.op for tensor in (*batch, *captured))
        for op in ops:
            reads_table = op.type.startswith(_TABLE_READS) and not tables_change
            is_pure = not (effects.may_hide_state(op.type) or op.op_def.is_stateful)
            is_plain = op.type not in _NEVER_FREE and all(
                each.dtype != tf.variant for each in op.outputs
            )
            has_inputs = all(each.op in self.ops for each in op.inputs)
            if (is_pure or reads_table) and is_plain and has_inputs:
                self.ops[op] = None

    def behind(self, tensors: Iterable[Any]) -> list[Any]:
        """Returns the ops that these tensors need, in order."""
        needed = {each.op for each in tensors}
        for op in reversed(self.ops):
            if op in needed:
                needed.update(each.op for each in op.inputs)
        return [op for op in self.ops if op in needed]

    def copy_inputs(self, tensors: Sequence[Any]) -> dict[Any, Sequence[Any]]:
        """Maps the batch's ops to `tensors`, and the captures' to those of the default graph."""
        here = tf.compat.v1.get_default_graph()
        captures = [(outer, inner) for outer, inner in self._graph.captures if inner.op in self.ops]
        copies: dict[Any, Sequence[Any]] = {inner.op: [here.capture(e)] for e, inner in captures}
        return copies | {e.op: [tensor] for e, tensor in zip(self._batch, tensors, strict=True)}

    def sized_by_data(self, specs: Sequence[Any]) -> set[Any]:
        """Returns references to the tensors whose sizes stay open if the batch has these specs."""
        found: set[Any] = set()

        def infer(tensors: list[Any]) -> None:
            copies = self.copy_inputs(tensors)
            for op in self.ops:
                if op not in copies:
                    inputs = [copies[each.op][each.value_index] for each in op.inputs]
                    copies[op] = copy_op(op, inputs).outputs
                pairs = zip(op.outputs, copies[op], strict=True)
                found.update(own.ref() for own, copy in pairs if _is_open(own) and _is_open(copy))

        tf.function(infer, autograph=False).get_concrete_function(list(specs))
        return found

    def sizes(self, by_data: set[Any], parts: Iterable[Any]) -> list[Any]:
        """Returns the few integers, such as a longest length, that size ops which are not free."""
        from_data = {each.op for each in self._batch}
        # A short vector of a dense batch is likely its labels, so there sizes start from scalars.
        unknown = {each.op for each in parts}
        for op in self.ops:
            if op.type not in SHAPE_READERS and any(each.op in from_data for each in op.inputs):
                from_data.add(op)
            is_scalar = op in from_data and any(map(_is_integer_scalar, op.outputs))
            tensors = (*op.inputs, *op.outputs)
            if is_scalar or any(each.op in unknown or each.ref() in by_data for each in tensors):
                unknown.add(op)

        def is_size(tensor: Any) -> bool:
            readers = [op for op in tensor.consumers() if op not in self.ops or has_body(op)]
            return tensor.op in unknown and _sets_a_size(readers)

        outputs = [each for op in self.ops if not has_body(op) for each in op.outputs]
        return [each for each in outputs if _is_like_a_shape(each) and is_size(each)]
