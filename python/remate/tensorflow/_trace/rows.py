"""Sizes the ops that read weights, but whose numbers of rows follow from the batch alone."""

from typing import Any

import tensorflow as tf

_SEGMENT_IDS = {
    **{f"Segment{name}": 1 for name in ("Sum", "Mean", "Max", "Min", "Prod")},
    **{f"SparseSegment{name}": 2 for name in ("Sum", "Mean", "SqrtN")},
}
_STITCHES = ("DynamicStitch", "ParallelDynamicStitch")


def row_inputs(op: Any) -> list[Any]:
    """Returns the inputs that set the op's first dimensions, which most ops do not have."""
    if op.type in _SEGMENT_IDS:
        return [op.inputs[_SEGMENT_IDS[op.type]]]
    if op.type == "DynamicPartition":
        return [op.inputs[1]]
    if op.type in _STITCHES and not op.outputs[0].shape.is_fully_defined():
        return list(op.inputs[: len(op.inputs) // 2])
    return list(op.inputs[3:]) if op.type == "RaggedTensorToTensor" else []


def _largest(counts: Any) -> Any:
    return tf.cast(tf.maximum(tf.reduce_max(counts), 0), tf.int64)


def leading_sizes(op: Any, rows: list[Any]) -> list[Any]:
    """Computes a bound on those dimensions from `rows`, which stand for `row_inputs(op)`."""
    if op.type in _SEGMENT_IDS or op.type in _STITCHES:
        return [_largest([_largest(each + 1) for each in rows])]
    if op.type == "DynamicPartition":
        count = op.get_attr("num_partitions")  # one size for each output
        sizes = tf.math.bincount(rows[0], minlength=count, maxlength=count, dtype=tf.int64)
        return list(tf.unstack(sizes, count))
    sizes = []
    for kind, partition in zip(op.get_attr("row_partition_types"), rows, strict=True):
        if kind == b"ROW_SPLITS":
            lengths = partition[1:] - partition[:-1]
            sizes += ([] if sizes else [_largest(tf.size(lengths))]) + [_largest(lengths)]
        elif kind == b"VALUE_ROWIDS":
            sizes.append(_largest(tf.unique_with_counts(partition).count))
        else:  # the number of rows
            sizes.append(_largest(partition))
    return sizes
