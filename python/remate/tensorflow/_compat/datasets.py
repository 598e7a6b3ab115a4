"""The private interfaces to `tf.data` pipelines, and to the iterator that `fit` makes of one."""

import contextlib
import copy
import itertools
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from remate.tensorflow._compat import interfaces_of_this_release

with interfaces_of_this_release():
    from tensorflow.python.framework import function_def_to_graph


class KerasEpochs:
    """Wraps the iterator over epochs that `fit` makes of its data, and holds it weakly."""

    _OWNER = "_remate_pipeline"

    def __init__(self, epochs: Any, owner: object) -> None:
        vars(epochs)[self._OWNER] = owner
        self._epochs: Any = weakref.proxy(epochs)
        dataset = epochs._distributed_dataset
        self.is_distributed = isinstance(dataset, tf.distribute.DistributedDataset)
        self.replicas = len(dataset._strategy.extended.worker_devices) if self.is_distributed else 1
        self.has_other_workers = self.replicas < epochs._distribute_strategy.num_replicas_in_sync
        adapter = epochs.data_adapter
        self._yields_tensors = _has_tensors(getattr(adapter, "_first_batches", ()))
        if getattr(adapter, "enqueuer", None) is not None:
            standardize = adapter._standardize_batch

            def look_at(batch: Any) -> Any:
                self._yields_tensors |= _has_tensors(batch)
                return standardize(batch)

            adapter._standardize_batch = look_at

    @classmethod
    def owner_of(cls, epochs: Any) -> Any:
        return vars(epochs).get(cls._OWNER)

    @property
    def source(self) -> Any:
        """The dataset, before a strategy splits its batches."""
        dataset = self._epochs._distributed_dataset
        if not self.is_distributed:
            return dataset
        if hasattr(dataset, "_original_dataset"):
            return dataset._original_dataset
        return (getattr(dataset, "_datasets", None) or dataset._cloned_datasets)[0]

    def change(self, transform: Callable[[Any], Any]) -> None:
        """Draw from `transform(dataset)`. The caller's own dataset stays as it is."""
        dataset = self._epochs._distributed_dataset
        if self.is_distributed:
            dataset = copy.copy(dataset)
            key = "_datasets" if hasattr(dataset, "_datasets") else "_cloned_datasets"
            setattr(dataset, key, list(map(transform, getattr(dataset, key))))
        else:
            dataset = transform(dataset)
        self._epochs._distributed_dataset = dataset

    def extra_pass(self) -> Iterator[Any]:
        """Yields an epoch's batches, apart from the pass that Keras makes."""
        steps = self._epochs.steps_per_epoch or 0
        return itertools.islice(self._epochs._distributed_dataset, steps if steps > 0 else None)

    def queued(self) -> int:
        """How many batches of tensors Keras keeps in Python. Arrays are outside the allocator."""
        adapter = self._epochs.data_adapter
        if not self._yields_tensors:
            return 0
        if hasattr(adapter, "_first_batches"):
            return len(adapter._first_batches)
        return int(adapter.py_dataset.max_queue_size + adapter.py_dataset.workers + 1)

    def release(self) -> None:
        """Free the buffers of a pass that was cut short. Keras starts the next one afresh."""
        with contextlib.suppress(ReferenceError):
            self._epochs._current_iterator = self._epochs._epoch_iterator = None


def _has_tensors(batch: Any) -> bool:
    return any(map(tf.is_tensor, tf.nest.flatten(batch)))


@dataclass(frozen=True)
class Stage:
    """One transformation of a `tf.data` pipeline."""

    kind: str
    inputs: list["Stage"]
    specs: list[Any]
    """The specs of one element's tensors."""
    settings: dict[str, Any]
    function: Any = None
    """The graph of the function that the stage maps over its elements, if any."""
    length: int | None = None

    @property
    def is_opaque(self) -> bool:
        """Whether the stage may contain other stages that Remate cannot inspect."""
        unseen = ("AutoShard", "GroupByWindow", "Load", "Remote", "Variant")
        return self.kind in unseen or self.kind.startswith("computed ")

    @property
    def may_tune_prefetch(self) -> bool:
        return self.is_opaque or (self.kind == "Prefetch" and self.settings["buffer_size"] < 0)

    def walk(self) -> Iterator["Stage"]:
        yield self
        is_nested = self.kind in ("FlatMap", "Interleave", "ParallelInterleave")
        for source in [*self.inputs, *([stage_in(self.function)] if is_nested else [])]:
            yield from source.walk()


_SETTINGS = (
    *("batch_size", "batch_sizes", "block_length", "buffer_output_elements", "buffer_size"),
    *("cycle_length", "filename", "num_parallel_calls", "prefetch_input_elements", "size"),
)


def stage_kind(name: str) -> str:
    """Turns the name of a dataset's class or op, such as "BatchDatasetV2", into "Batch"."""
    return re.sub(r"^_|^Legacy|Dataset|V\d$", "", name)


def _stage(name: str, inputs: list[Stage], specs: Any, given: dict[str, Any], **rest: Any) -> Stage:
    kind = stage_kind(name)
    values = {key: tf.get_static_value(each) for key, each in given.items() if each is not None}
    # A setting computed at run time has no static value, which makes the stage opaque.
    if any(value is None for value in values.values()):
        return Stage(f"computed {kind}", inputs, specs, {}, **rest)
    settings = {key: np.asarray(value).tolist() for key, value in values.items()}
    return Stage(kind, inputs, specs, settings, **rest)


def stage_of(dataset: Any) -> Stage:
    if isinstance(dataset, tf.compat.v1.data.Dataset) and hasattr(dataset, "_dataset"):
        return stage_of(dataset._dataset)
    mapped = getattr(dataset, "_map_func", None)
    length = int(dataset.cardinality())
    return _stage(
        type(dataset).__name__,
        list(map(stage_of, dataset._inputs())),
        list(map(tf.TensorSpec, dataset._flat_shapes, dataset._flat_types)),
        {key: getattr(dataset, f"_{key}", None) for key in _SETTINGS},
        function=mapped.function.graph if mapped else None,
        length=length if length >= 0 else None,
    )


def op_kinds(dataset: Any) -> Iterator[str]:
    """Yields the class name of each stage, and the kind of each op in the stages' functions."""
    yield type(dataset).__name__
    for wrapper in dataset._functions():
        graph = wrapper.function.graph.as_graph_def()
        for nodes in (graph.node, *(each.node_def for each in graph.library.function)):
            yield from (node.op for node in nodes)
    for source in dataset._inputs():
        yield from op_kinds(source)


def stage_in(function: Any) -> Stage:
    """The pipeline that the function of a `flat_map` or an `interleave` returns."""
    return _stage_behind(function.outputs[0].op)


def _stage_behind(op: Any) -> Stage:
    if op.type == "Identity":
        return _stage_behind(op.inputs[0].op)
    attributes = op.node_def.attr
    sources = [each.op for each in op.inputs if each.dtype == tf.variant]
    if "Dataset" not in op.type:
        return Stage("Argument" if op.type == "Placeholder" else "Variant", [], [], {})
    specs = [tf.TensorSpec((), tf.string)]  # a file's reader declares none
    if "output_shapes" in attributes:
        types = next(key for key in ("output_types", "Toutput_types") if key in attributes)
        shapes = map(tf.TensorShape, attributes["output_shapes"].list.shape)
        specs = list(map(tf.TensorSpec, shapes, attributes[types].list.type))
    # Variable-length inputs come before the settings, so names are matched from the end.
    names = [argument.name for argument in op.op_def.input_arg]
    given = dict(zip(reversed(names), reversed(list(op.inputs)), strict=False))
    if op.type == "PaddedBatchDatasetV2":
        given = {"batch_size": op.inputs[1]}
    function = None
    if "f" in attributes:
        sources = sources[:1]
        function = op.graph._get_function(attributes["f"].func.name)
        function = function_def_to_graph.function_def_to_graph(function.cached_definition)
    settings = {key: given[key] for key in _SETTINGS if key in given}
    return _stage(op.type, list(map(_stage_behind, sources)), specs, settings, function=function)


def _rewritten(dataset: Any) -> Any:
    """Disables prefetch's tuner by a graph rewrite, which briefly copies an in-memory dataset."""
    rewrite = "disable_prefetch_legacy_autotune"
    return tf.raw_ops.OptimizeDatasetV2(
        input_dataset=dataset._variant_tensor,
        optimizations_enabled=[rewrite],
        optimizations_disabled=tf.constant([], tf.string),
        optimizations_default=tf.constant([], tf.string),
        optimization_configs=[f"{rewrite}:autotune:true"],
        **dataset._flat_structure,
    )


def without_tuned_prefetch(dataset: Any) -> Any:
    """Returns the dataset without `prefetch(AUTOTUNE)`'s own tuner, which no option turns off.

    Only stateless stages are rebuilt, so shuffles and caches keep their state.
    """
    stage = stage_of(dataset)
    if not any(each.may_tune_prefetch for each in stage.walk()):
        variant = dataset._variant_tensor
    elif stage.kind in ("Map", "Options", "Prefetch") and hasattr(dataset, "_input_dataset"):
        source = without_tuned_prefetch(dataset._input_dataset)
        if stage.kind == "Map":
            function = dataset._map_func.function
            variant = tf.raw_ops.MapDataset(
                input_dataset=source._variant_tensor,
                other_arguments=function.captured_inputs,
                f=function,
                use_inter_op_parallelism=dataset._use_inter_op_parallelism,
                preserve_cardinality=dataset._preserve_cardinality,
                **dataset._flat_structure,
            )
        elif stage.kind == "Options":
            variant = source.with_options(dataset.options())._variant_tensor
        else:
            variant = source.prefetch(max(0, stage.settings["buffer_size"]))._variant_tensor
    else:
        variant = _rewritten(dataset)
    result = tf.data.experimental.from_variant(variant, dataset.element_spec)
    result._remate_original = dataset  # keeps the callbacks, seeds and cache alive
    return result
