"""Finds the size of every output, and the content of the small ones that are constant."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from remate._errors import UnsupportedError
from remate.tensorflow._trace import ceilings, lists
from remate.tensorflow._trace.function import LoneOps
from remate.tensorflow._trace.nodes import Constants, Node, Value, unsupported

_LARGEST_FOLDED = 64  # elements: enough for any shape, axis list or permutation
SHAPE_READERS: dict[str, Callable[[tuple[int, ...]], Any]] = {
    "Shape": lambda shape: shape,
    "ShapeN": lambda shape: shape,
    "Size": math.prod,
    "Rank": len,
}
# An unknown dimension of these ops' outputs is at most the first input's number of elements.
_SELECTING = {"Where", "Unique", "UniqueWithCounts", "ListDiff"}
_SLICING = {"Slice", "StridedSlice"}
_SUPPRESSING = {"NonMaxSuppressionV3", "NonMaxSuppressionV4", "NonMaxSuppressionV5"}
_FIX_SHAPE = "give it a fixed shape, with tf.ensure_shape"
_SELECT_ROWS = "select rows with tf.where and tf.gather_nd, and put them back with tf.scatter_nd"
# What to write in place of an op whose size really varies. The keys are parts of ops' names.
_REPLACEMENTS = {
    "Cudnn": "give it use_cudnn=False",
    "DynamicPartition": _SELECT_ROWS,
    "DynamicStitch": _SELECT_ROWS,
    "SplitV": "slice instead, as in x[:n] and x[n:]",
    "Bincount": "count with tf.math.unsorted_segment_sum, into a fixed number of segments",
}


def _stand_in(value: Value, content: Any) -> Any:
    """A graph tensor that tells shape inference what is known about the value."""
    if value.variable is not None:
        return tf.raw_ops.VarHandleOp(dtype=value.variable.dtype, shape=value.variable.shape)
    if content is not None:
        return tf.constant(content, value.dtype)
    return tf.compat.v1.placeholder(value.dtype, value.shape)


def _declared_shape(tensor: Any) -> Any:
    """A tensor's shape, with what `tf.ensure_shape` says of it."""
    shape = tensor.shape
    if not shape.is_fully_defined():
        for reader in tensor.consumers():
            if reader.type == "EnsureShape":
                shape = shape.merge_with(reader.outputs[0].shape)
    return shape


def _refined(inferred: Any, declared: Any) -> Any:
    """Merges two shapes. A declared dimension wins, as an inferred one may be only a bound."""
    if inferred.rank is None or inferred.rank != declared.rank:
        return declared if inferred.rank is None else inferred
    pairs = zip(inferred, declared, strict=True)
    return tf.TensorShape([size if fixed is None else fixed for size, fixed in pairs])


def _match_bounds(values: list[Value]) -> None:
    """Raises bounded shapes of one rank to their maximum, as equal sizes can get unequal bounds."""
    bounded = [value for value in values if not value.exact and value.content is None]
    for value, other in itertools.permutations(bounded, 2):
        if len(value.shape) == len(other.shape):
            value.shape = tuple(map(max, value.shape, other.shape))


def _bound_slice(node: Node, shape: Any) -> tuple[int, ...]:
    """A slice whose ends are computed is no larger than the whole."""
    whole = node.inputs[0].shape
    attributes = node.definition.attr
    if node.kind == "StridedSlice":
        if attributes["ellipsis_mask"].i or attributes["new_axis_mask"].i:
            whole = (max(whole),) * shape.rank
        else:
            dropped = attributes["shrink_axis_mask"].i
            whole = tuple(size for axis, size in enumerate(whole) if not dropped >> axis & 1)
    return tuple(most if size is None else size for size, most in zip(shape, whole, strict=True))


class Sizer:
    def __init__(self, constants: Constants, lone_ops: LoneOps) -> None:
        self.constants = constants
        self._inferred: dict[tuple[Any, ...], list[Any]] = {}
        self._lone_ops = lone_ops
        self._evaluated: dict[tuple[Any, ...], list[Any]] = {}

    def apart(self) -> "Sizer":
        """Returns a sizer for a step that will not run, whose constants are freed with it."""
        return Sizer(Constants(), self._lone_ops)

    def outputs(self, node: Node, traced: list[Any], leading: tuple[int, ...] = ()) -> list[Value]:
        """Values for the node's traced outputs. Constant ones come back resident.

        `leading` bounds the first dimensions of an output whose size depends on data.
        """
        dtypes = [tensor.dtype for tensor in traced]
        if tf.variant in (*dtypes, *(value.dtype for value in node.inputs)):
            return lists.outputs(node, traced, self.known)
        if node.kind in SHAPE_READERS:
            read = SHAPE_READERS[node.kind]
            return [
                self.known(read(source.shape), dtype, source.exact)
                for source, dtype in zip(node.inputs, dtypes, strict=True)
            ]
        if node.kind == "VariableShape" and node.inputs[0].variable is not None:
            return [self.known(tuple(node.inputs[0].variable.shape), dtypes[0], exact=True)]

        shapes = declared = list(map(_declared_shape, traced))
        is_static = all(shape.is_fully_defined() for shape in shapes)
        exact_inputs = all(value.exact for value in node.inputs)
        if not is_static:
            try:
                shapes = self._infer(node, dtypes)
            except UnsupportedError:
                _match_bounds(node.inputs)
                node.raises_bounds = True
                shapes = self._infer(node, dtypes)
            shapes = list(map(_refined, shapes, declared))
        is_small = all((shape.num_elements() or 0) <= _LARGEST_FOLDED for shape in shapes)
        if is_small and self._is_constant(node) and traced:
            return [
                self.known(content.numpy(), content.dtype, exact_inputs)
                for content in self._evaluate(node, dtypes)
            ]

        values = []
        for at, (tensor, fixed, shape) in enumerate(zip(traced, declared, shapes, strict=True)):
            rows = leading[at : at + 1] if node.kind == "DynamicPartition" else leading
            if fixed.is_fully_defined():
                values.append(Value(tensor.dtype, tuple(fixed)))
            elif shape.is_fully_defined():
                values.append(Value(tensor.dtype, tuple(shape), exact_inputs))
            elif rows and shape[len(rows) :].is_fully_defined():
                known = [
                    most if size is None else size for size, most in zip(shape, rows, strict=False)
                ]
                values.append(Value(tensor.dtype, (*known, *shape[len(rows) :]), exact=False))
            else:
                node.makes_bound = True
                values.append(Value(tensor.dtype, self._bound(node, shape, dtypes), exact=False))
        if len(values) == 1:
            ceilings.pass_on(node, values[0], lambda given: self._run(node, dtypes, given)[0])
        return values

    def _bound(self, node: Node, shape: Any, dtypes: list[Any]) -> tuple[int, ...]:
        """Returns the largest shape of an output whose size depends on data."""
        if node.kind in _SELECTING:
            most = math.prod(node.inputs[0].shape)
            return tuple(most if size is None else size for size in shape)
        if node.kind in _SUPPRESSING:
            boxes, most = node.inputs[0].shape[0], node.inputs[2].content
            return (boxes if most is None else min(boxes, int(most)),)
        if node.kind in _SLICING and shape.rank is not None:
            return _bound_slice(node, shape)
        if (largest := ceilings.at_ceiling(node)) is not None:
            bound = self._ask(largest, dtypes)[0]
            if bound.is_fully_defined():
                return tuple(bound)
        advice = next(
            (text for part, text in _REPLACEMENTS.items() if part in node.kind), _FIX_SHAPE
        )
        raise unsupported(node, f"the size of its output depends on data; {advice}")

    def known(self, elements: Any, dtype: Any, exact: bool) -> Value:
        constant = self.constants.get(elements, dtype)
        return constant if exact else Value(dtype, constant.shape, False, constant.content)

    @staticmethod
    def _is_constant(node: Node) -> bool:
        return not node.ordered and all(value.content is not None for value in node.inputs)

    def _evaluate(self, node: Node, dtypes: list[Any]) -> list[Any]:
        key = (node.signature(), *(id(value.content) for value in node.inputs))
        if key not in self._evaluated:
            self._evaluated[key] = self._run(node, dtypes, [each.content for each in node.inputs])
        return self._evaluated[key]

    def _run(self, node: Node, dtypes: list[Any], contents: list[Any]) -> list[Any]:
        alone = Node(node.definition, node.inputs, [Value(dtype, ()) for dtype in dtypes])
        return self._lone_ops.run(alone, contents)

    def _infer(self, node: Node, dtypes: list[Any]) -> list[Any]:
        inputs = [(each.shape, id(each.content), each.variable) for each in node.inputs]
        key = (node.signature(), *inputs)
        if key not in self._inferred:
            self._inferred[key] = self._ask(node, dtypes)
        return self._inferred[key]

    @staticmethod
    def _ask(node: Node, dtypes: list[Any]) -> list[Any]:
        """Reruns TensorFlow's shape inference with all that is now known about the inputs."""
        contents = [None if each.content is None else each.content.numpy() for each in node.inputs]
        with tf.Graph().as_default() as scratch:
            inputs = list(map(_stand_in, node.inputs, contents))
            try:
                op = scratch.create_op(node.kind, inputs, dtypes, attrs=dict(node.definition.attr))
            except ValueError as error:
                raise unsupported(node, f"its size has no bound that fits ({error})") from error
        return [tensor.shape for tensor in op.outputs]
