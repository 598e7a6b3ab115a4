"""Bounds what the input pipeline of a `fit` holds, and says how much that is."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from remate.tensorflow._compat import datasets
from remate.tensorflow._memory import devices
from remate.tensorflow._memory.rereading import can_be_reread
from remate.tensorflow._memory.stages import Counter
from remate.tensorflow._trace.nodes import size_in_bytes

# A strategy holds the batch that it is splitting, and one in each of three queues.
_STRATEGY_BATCHES = 4


def _untuned(dataset: Any) -> Any:
    """Returns the dataset with AUTOTUNE meaning one call and no prefetching. Its order is kept."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.autotune.initial_parallelism = 1
    options.experimental_warm_start = False
    for rewrite in ("filter_parallelization", "map_parallelization", "map_and_batch_fusion"):
        setattr(options.experimental_optimization, rewrite, False)
    options.experimental_optimization.inject_prefetch = False
    # A rewrite copies an in-memory dataset, so it is left on only where it can change the order.
    stages = list(datasets.stage_of(dataset).walk())
    may_fuse = {"Shuffle", "Repeat"} <= {stage.kind for stage in stages}
    if not may_fuse and not any(stage.is_opaque for stage in stages):
        options.experimental_optimization.apply_default_optimizations = False
    return datasets.without_tuned_prefetch(dataset).with_options(options)


def _works_ahead(stage: datasets.Stage) -> bool:
    size = stage.settings.get("buffer_size", 0)
    if stage.kind in ("Options", "Repeat") or (stage.kind == "Prefetch" and size <= 0):
        return _works_ahead(stage.inputs[0])
    return stage.kind == "Prefetch" or "num_parallel_calls" in stage.settings


class Pipeline:
    """The input pipeline behind one of Keras's epoch iterators, which keeps this object alive."""

    def __init__(self, epochs: Any, *, warns: bool) -> None:
        """With `warns`, a warning is given if memory held during a step has to be guessed."""
        self.epochs = datasets.KerasEpochs(epochs, self)
        self._warns = warns
        self._given = self.epochs.source
        self._stage = datasets.stage_of(self._given)
        self._largest = -1
        self._bytes = 0
        self._prefetches = False
        self.has_cache = False
        if devices.on_gpu():  # the pipeline is in the host's memory
            return
        counter = Counter(())
        # A batch whose size is unknown is made between steps, when the activations are gone.
        is_sized = not counter.flow(self._stage).guessed
        is_alone = not self.epochs.is_distributed
        self._prefetches = is_sized and is_alone and not _works_ahead(self._stage)
        self.has_cache = counter.has_cache
        self.epochs.change(lambda each: _untuned(each).prefetch(int(self._prefetches)))

    def largest_batch(self) -> Any:
        """Returns the largest batch's specs, or None if they are open or a strategy splits them."""
        structure = self.epochs.source.element_spec
        specs, parts = tf.nest.flatten(structure), Counter(()).flow(self._stage).parts
        is_dense = all(isinstance(spec, tf.TensorSpec) for spec in specs)
        if self.epochs.is_distributed or not is_dense or len(parts) != len(specs):
            return None
        sized = [tf.TensorSpec(part.shape, part.dtype) for part in parts]
        if any(part.is_guess for part in parts) or not all(
            map(tf.TensorSpec.is_subtype_of, sized, specs)
        ):
            return None
        return tf.nest.pack_sequence_as(structure, sized)

    def preview(self) -> Iterable[Any]:
        """Returns an epoch's batches ahead of time, or none if reading them could have an effect.

        Workers wait for each other at every batch, so they cannot read ahead either.
        """
        can_read = not self.epochs.has_other_workers and can_be_reread(self._given, self._stage)
        return self.epochs.extra_pass() if can_read else ()

    def held_bytes(self, tensors: Sequence[Any]) -> int:
        """Returns the bytes held on all local replicas, besides the current batch, `tensors`."""
        batch = sum(size_in_bytes(each.dtype, tuple(each.shape)) for each in tensors)
        if batch > self._largest:
            self._largest = batch
            self._bytes = self._on_gpu(batch) if devices.on_gpu() else self._count(tensors, batch)
        return self._bytes

    def _on_gpu(self, batch: int) -> int:
        stage, count = self._stage, int(self.epochs.is_distributed)
        while stage.kind == "Options":
            stage = stage.inputs[0]
        if stage.kind == "Prefetch" and stage.inputs[0].kind == "CopyToDevice":
            count += max(1, stage.settings["buffer_size"])
        return count * batch

    def _count(self, tensors: Sequence[Any], batch: int) -> int:
        replicas = self.epochs.replicas
        counter = Counter(
            [
                tf.TensorSpec([replicas * each.shape[0], *each.shape[1:]], each.dtype)
                for each in tensors
                if each.shape.rank
            ]
        )
        flow = counter.flow(self._stage)
        if self._prefetches:
            flow = counter.ahead(flow, flow.element)
        if self.epochs.is_distributed:
            flow = counter.ahead(flow, _STRATEGY_BATCHES * max(flow.element, batch))
        if counter.doubts and self._warns:
            self._warns = False
            warnings.warn(
                f"Remate could not measure what the input pipeline's {counter.doubts[0]} stage "
                "holds during a step, and goes by the largest batch so far. Pass reserve= to "
                "limit_memory with the bytes that it may hold beyond that.",
                RuntimeWarning,
                stacklevel=2,
            )
        return flow.held + max(0, flow.working - flow.element) + self.epochs.queued() * batch
