"""Keeps each variable in one buffer, so that a read is a view and a write allocates nothing."""

from collections import Counter

import tensorflow as tf

from remate.tensorflow._trace.function import replace_definition
from remate.tensorflow._trace.nodes import Constants, FlatStep, Node, Value


def _copy_stale_reads(step: FlatStep) -> None:
    """Turn a read into a copy where it is used after the variable's next write."""
    writes_so_far: Counter[Value] = Counter()
    origin: dict[Value, tuple[Node, int]] = {}

    def copy_if_stale(values: list[Value], at_end: bool = False) -> None:
        for value in values:
            if value in origin:
                read, writes_then = origin[value]
                if at_end or writes_so_far[read.inputs[0]] > writes_then:
                    read.copies = True
                    read.outputs[0].view_of = None

    for node in step.nodes:
        writes_so_far.update(node.writes)
        if not node.is_view:
            copy_if_stale(node.inputs)
        elif node.kind == "ReadVariableOp":
            origin[node.outputs[0]] = (node, writes_so_far[node.inputs[0]])
        elif node.outputs:
            copy_if_stale(node.inputs[1:])
            if node.inputs[0] in origin:
                origin[node.outputs[0]] = origin[node.inputs[0]]
    copy_if_stale(step.results, at_end=True)


def whole_range(constants: Constants) -> Value:
    """Returns the empty begin, end and strides with which a strided slice takes everything."""
    return constants.get([], tf.int32)


def _assign_in_place(step: FlatStep, constants: Constants) -> None:
    """Rewrites assignments, which would swap the variable's buffer, as copies into that buffer."""
    for node in step.nodes:
        if node.kind != "AssignVariableOp":
            continue
        handle, value = node.inputs
        fits = handle.variable is not None and tuple(handle.variable.shape) == value.shape
        if fits and value.exact and value.dtype.is_floating:  # GPUs lack the other kernels
            whole = whole_range(constants)
            node.inputs = [handle, whole, whole, whole, value]
            node.definition = replace_definition(
                node.definition, "ResourceStridedSliceAssign", T=value.dtype, Index=tf.int32
            )
        else:
            step.kept.append(value)


def keep_in_place(step: FlatStep, constants: Constants) -> None:
    for each in step.with_bodies():
        _copy_stale_reads(each)
        _assign_in_place(each, constants)


def makes_reads_copy(node: Node) -> bool:
    """Whether the op may access a variable sparsely, after which TensorFlow copies it on reads."""
    return node.kind.startswith("Resource") or bool(node.bodies)
