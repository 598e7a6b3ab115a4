"""Decides whether a `tf.data` pipeline can be read an extra time without any effect."""

from typing import Any

from remate.tensorflow._compat import datasets, private
from remate.tensorflow._trace import effects

# Each pass over these stages starts afresh. A shuffle is absent, since a pass advances its seed.
_STATELESS_STAGES = {
    *("Range", "Tensor", "TensorSlice", "SparseTensorSlice", "TextLine", "TFRecord"),
    *("Map", "ParallelMap", "FlatMap", "Interleave", "ParallelInterleave", "Filter"),
    *("Batch", "PaddedBatch", "ParallelBatch", "Unbatch", "Rebatch", "Window", "GroupByWindow"),
    *("Zip", "Concatenate", "Repeat", "Take", "Skip", "Shard"),
    *("AssertCardinality", "Cache", "Options", "Prefetch", "Restructured"),
}
# TensorFlow calls these ops stateful, but they only read, or only call other ops.
_READERS = {"Assert", "LookupTableFindV2", "LookupTableSizeV2", "ReadFile", "ReadVariableOp"}
_CALLERS = {"Case", "If", "StatefulPartitionedCall", "While"}


def _is_harmless(kind: str) -> bool:
    if "Dataset" in kind:
        return datasets.stage_kind(kind) in _STATELESS_STAGES
    if kind in _READERS | _CALLERS:
        return True
    return not effects.may_hide_state(kind) and not private.op_def(kind).is_stateful


def can_be_reread(dataset: Any, last: datasets.Stage) -> bool:
    """`last` is the dataset's own stage."""
    kinds = set(datasets.op_kinds(dataset))
    for stage in last.walk():
        # A pass that is cut short leaves a file locked, and an early one caches old weights.
        if stage.kind == "Cache" and (stage.settings["filename"] or "ReadVariableOp" in kinds):
            return False
    return all(map(_is_harmless, kinds))
